"""Fit a path of formulations under several weightings. A plain fit has one of each."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from svm_xp.backends import Array, HostArray
from svm_xp.kernels import LinearKernel
from svm_xp.kernels.points import spans
from svm_xp.problems.calibration import Calibrator
from svm_xp.problems.formulations import Formulation
from svm_xp.problems.machines import Machines
from svm_xp.problems.model import Model
from svm_xp.problems.trainer import Trainer


class Fit(NamedTuple):
    """One formulation under one weighting. A model copies its support vectors, so it is built on request."""

    trainer: Trainer
    formulation: Formulation
    weights: HostArray  # Of the caller's rows.
    machines: Machines
    calibrator: Calibrator | None

    def model(self) -> Model:
        model = self.trainer.model(self.machines, self.formulation, self.weights)
        return model if self.calibrator is None else replace(model, calibration=self.calibrator.finish())


def fit_path(
    trainer: Trainer,
    path: Sequence[Formulation],
    tol: float,
    calibration_rng: Callable[[], np.random.RandomState | None],
    earlier: Model | None = None,
) -> list[list[Fit]]:
    """For each formulation, a fit for each of the trainer's weightings.

    Each formulation starts from the solution of the one before, and the first from `earlier`.
    """
    weightings = trainer.merged_weightings
    first_starts = None
    if earlier is not None:
        table = np.zeros((len(earlier.dual_coef), len(trainer.data.labels)))
        table[:, earlier.support] = earlier.dual_coef
        first_starts = [trainer.set.merge(table)] * len(weightings)

    def new_fit(formulation: Formulation, weights: HostArray, merged: HostArray) -> Fit:
        rng = calibration_rng()
        calibrator = None if rng is None else Calibrator(trainer, merged, rng)
        return Fit(trainer, formulation, weights, trainer.new_machines(), calibrator)

    grid = [[new_fit(step, *both) for both in zip(trainer.weightings, weightings, strict=True)] for step in path]
    for wave, gram in trainer.waves():
        if len(path) > 1:
            gram.expect_all()
        for step, (formulation, fits) in enumerate(zip(path, grid, strict=True)):
            starts = first_starts
            if step:
                bounds = path[step - 1].bound, formulation.bound
                last = zip(grid[step - 1], weightings, strict=True)
                starts = [_follow_bounds(fit.machines.beta, weights, *bounds) for fit, weights in last]
            for solved in trainer.solve(wave, gram, formulation, weightings, starts, tol):
                for weighting in set(solved.weightings.tolist()):
                    fits[weighting].machines.store(solved, weighting)
            for fit in fits:
                if fit.calibrator is not None:  # Afterwards, so that the model is the same to the bit without.
                    fit.calibrator.add_wave(wave, gram, formulation, fit.machines, tol)
    return grid


def joint_sums(fits: Sequence[Fit], rows: HostArray) -> Sequence[Array | None]:
    """Each fit's decision values on some of the caller's rows, less the intercepts, from one pass over the kernel.

    None where a model's own prediction is quicker: it has weight vectors, or packs its class pairs.
    """
    trainer = fits[0].trainer
    data, kernel, backend = trainer.data, trainer.kernel, trainer.data.backend
    if data.scheme.is_pairwise or isinstance(kernel, LinearKernel):
        return [None] * len(fits)
    coefficients = np.concatenate([fit.machines.beta / fit.machines.divisor[:, None] for fit in fits])
    support = np.flatnonzero(coefficients.any(axis=0))
    if not (support.size and rows.size):
        return [None] * len(fits)
    left, right = (kernel.embed(data.X, chosen, backend.real).points for chosen in (rows, trainer.set.rows[support]))
    sums = kernel.product(left, right, backend.array(coefficients[:, support].T))
    return [sums[:, part] for part in spans(len(coefficients), data.scheme.n_slots)]


def _follow_bounds(beta: HostArray, weights: HostArray, old: float, new: float) -> HostArray:
    """A coefficient at its bound is an error, and most likely still is one at the next C."""
    return np.where(np.abs(beta) >= old * weights, np.sign(beta) * new * weights, beta)
