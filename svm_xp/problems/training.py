"""Fit a path of formulations under several weightings. A plain fit has one of each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from svm_xp.backends import HostArray
from svm_xp.problems.calibration import Calibrator
from svm_xp.problems.formulations import Formulation
from svm_xp.problems.machines import Machines
from svm_xp.problems.model import Model
from svm_xp.problems.trainer import Trainer


def fit_path(
    trainer: Trainer,
    path: Sequence[Formulation],
    tol: float,
    calibration_rng: Callable[[], np.random.RandomState | None],
    earlier: Model | None = None,
) -> Iterator[list[Model]]:
    """For each formulation, a model for each of the trainer's weightings.

    Each formulation starts from the solution of the one before, and the first from `earlier`.
    Everything is solved before this returns; only the models are built as they are asked for.
    """
    weightings = trainer.merged_weightings
    first_starts = None
    if earlier is not None:
        table = np.zeros((len(earlier.dual_coef), len(trainer.data.labels)))
        table[:, earlier.support] = earlier.dual_coef
        first_starts = [trainer.set.merge(table)] * len(weightings)

    def new_entry(weights: HostArray) -> tuple[Machines, Calibrator | None]:
        rng = calibration_rng()
        return trainer.new_machines(), None if rng is None else Calibrator(trainer, weights, rng)

    grid = [[new_entry(weights) for weights in weightings] for _ in path]
    for wave, gram in trainer.waves():
        for step, (formulation, stage) in enumerate(zip(path, grid, strict=True)):
            starts = first_starts
            if step:
                bounds = path[step - 1].bound, formulation.bound
                last = zip(grid[step - 1], weightings, strict=True)
                starts = [_follow_bounds(machines.beta, weights, *bounds) for (machines, _), weights in last]
            for solved in trainer.solve(wave, gram, formulation, weightings, starts, tol):
                for weighting in set(solved.weightings.tolist()):
                    stage[weighting][0].store(solved, weighting)
            for machines, calibrator in stage:
                if calibrator is not None:  # Afterwards, so that the model is the same to the bit without.
                    calibrator.add_wave(wave, gram, formulation, machines, tol)

    def models(formulation: Formulation, stage: list[tuple[Machines, Calibrator | None]]) -> Iterator[Model]:
        for (machines, calibrator), weights in zip(stage, trainer.weightings, strict=True):
            model = trainer.model(machines, formulation, weights)
            yield model if calibrator is None else replace(model, calibration=calibrator.finish())

    return (list(models(formulation, stage)) for formulation, stage in zip(path, grid, strict=True))


def _follow_bounds(beta: HostArray, weights: HostArray, old: float, new: float) -> HostArray:
    """A coefficient at its bound is an error, and most likely still is one at the next C."""
    return np.where(np.abs(beta) >= old * weights, np.sign(beta) * new * weights, beta)
