"""Fit a sequence of settings (a path, as of rising C) under several weightings of the rows, such as folds.

A plain fit has one of each.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from svm_xp.backends import HostArray
from svm_xp.problems.calibration import Calibrator, Folds
from svm_xp.problems.formulations import Formulation
from svm_xp.problems.machines import Machines
from svm_xp.problems.model import Model
from svm_xp.problems.trainer import Trainer


class Fit(NamedTuple):
    """One formulation under one weighting. A model copies its support vectors, so it is built on request."""

    trainer: Trainer
    formulation: Formulation
    weights: HostArray  # For each column of y, of the caller's rows.
    machines: Machines
    calibrator: Calibrator | None

    def model(self, *, with_vectors: bool = True) -> Model:
        model = self.trainer.model(self.machines, self.formulation, self.weights, with_vectors=with_vectors)
        return model if self.calibrator is None else replace(model, calibration=self.calibrator.finish())


def fit_path(
    trainer: Trainer,
    path: Sequence[Formulation],
    tol: float,
    folds: Sequence[Sequence[Folds] | None],
    earlier: Model | None = None,
) -> list[list[Fit]]:
    """For each formulation, a fit for each of the trainer's weightings.

    Each formulation starts from the solution of the one before, and the first from `earlier`.
    A weighting that has `folds`, for each column of y, is calibrated on them.
    """
    weightings = trainer.merged_weightings
    starts = None
    if earlier is not None:
        table = np.zeros((len(earlier.dual_coef), len(trainer.data.labels)))
        table[:, earlier.support] = earlier.dual_coef
        starts = [trainer.set.merge(table)] * len(weightings)

    def new_fit(formulation: Formulation, weights: HostArray, own_folds: Sequence[Folds] | None) -> Fit:
        calibrator = Calibrator(trainer, weights, own_folds) if own_folds else None
        return Fit(trainer, formulation, weights, trainer.new_machines(), calibrator)

    grid = [[new_fit(step, *both) for both in zip(trainer.weightings, folds, strict=True)] for step in path]
    for group in trainer.groups(len(path) * len(weightings)):
        for solved in trainer.solve(group, path, weightings, starts, tol):
            for weighting in set(solved.batch.weighting_of.tolist()):
                fit = grid[solved.step][weighting]
                fit.machines.store(solved, weighting)
                if fit.calibrator is not None:
                    fit.calibrator.note_model(solved, weighting)
        for fit in chain.from_iterable(grid):
            if fit.calibrator is not None:  # Afterwards, so that the model is the same to the bit without.
                fit.calibrator.add_group(group, fit.formulation, fit.machines, tol)
    return grid
