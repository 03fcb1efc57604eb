"""The kernel's part of the decision values on held-out rows, for a whole path of fits in one product."""

from collections.abc import Sequence

import numpy as np

from svm_xp.backends import HostArray
from svm_xp.kernels import LinearKernel
from svm_xp.problems.trainer import Trainer
from svm_xp.problems.training import Fit


def held_out_sums(trainer: Trainer, folds: Sequence[tuple[HostArray, Sequence[Fit]]]) -> list[list[HostArray]] | None:
    """`(rows, machines)` for each fit, given each fold's rows and fits. None if they predict quicker themselves.

    That is by weight vectors, or by pairs.
    """
    data, kernel, backend = trainer.data, trainer.kernel, trainer.data.backend
    betas = [np.concatenate([fit.machines.beta for fit in fits]) for _, fits in folds]
    supports = [np.flatnonzero(beta.any(axis=0)) for beta in betas]
    sides = [side for (rows, _), own in zip(folds, supports, strict=True) for side in (rows, trainer.set.rows[own])]
    if data.scheme.is_pairwise or isinstance(kernel, LinearKernel) or not all(side.size for side in sides):
        return None
    needed = np.unique(np.concatenate(sides))
    points = kernel.embed(data.X, needed, backend.real).points
    chosen = (points.take(np.searchsorted(needed, side)) for side in sides)
    sums = backend.read(
        *(
            kernel.sums(next(chosen), next(chosen), backend.array(b[:, own]))
            for b, own in zip(betas, supports, strict=True)
        )
    )
    return [
        [own.T / fit.machines.divisor for own, fit in zip(table.reshape(len(fits), -1, len(rows)), fits, strict=True)]
        for table, (rows, fits) in zip(sums, folds, strict=True)
    ]
