"""The kernel's part of the decision values on held-out rows, for a whole path of fits in one product."""

from collections.abc import Sequence

import numpy as np

from svm_xp.backends import Array, HostArray
from svm_xp.kernels import LinearKernel
from svm_xp.problems.trainer import Trainer
from svm_xp.problems.training import Fit

MAX_SUMS = 2**22  # Held at once.


def held_out_sums(trainer: Trainer, folds: Sequence[tuple[HostArray, Sequence[Fit]]]) -> list[list[HostArray]] | None:
    """`(rows, machines)` for each fit, given each fold's rows and fits. None if they are better off predicting."""
    data, kernel, backend, scheme = trainer.data, trainer.kernel, trainer.data.backend, trainer.data.scheme
    betas = [np.concatenate([fit.machines.beta for fit in fits]) for _, fits in folds]
    supports = [np.flatnonzero(beta.any(axis=0)) for beta in betas]
    sides = [side for (rows, _), own in zip(folds, supports, strict=True) for side in (rows, trainer.set.rows[own])]
    n_sums = sum(len(rows) * len(fits) for rows, fits in folds) * scheme.n_machines
    if isinstance(kernel, LinearKernel) or n_sums > MAX_SUMS or not all(side.size for side in sides):
        return None
    needed = np.unique(np.concatenate(sides))
    points = kernel.embed(data.X, needed, backend.real).points
    chosen = (points.take(np.searchsorted(needed, side)) for side in sides)

    def sums_of_fold(beta: HostArray, support: HostArray) -> Array:
        operands = next(chosen), next(chosen), backend.array(beta[:, support])
        if not scheme.is_pairwise:
            return kernel.sums(*operands)
        edges = np.searchsorted(trainer.set.labels[0, support], np.arange(scheme.n_classes + 1))
        return kernel.tiled_sums(*operands, edges.tolist())

    results = []
    for table, (rows, fits) in zip(backend.read(*map(sums_of_fold, betas, supports)), folds, strict=True):
        by_fit = (
            table.reshape(-1, len(fits), scheme.n_slots, len(rows)).swapaxes(0, 1).reshape(len(fits), -1, len(rows))
        )
        if scheme.is_pairwise:
            by_fit = by_fit[:, scheme.halves[0]] + by_fit[:, scheme.halves[1]]
        results.append([own.T / fit.machines.divisor for own, fit in zip(by_fit, fits, strict=True)])
    return results
