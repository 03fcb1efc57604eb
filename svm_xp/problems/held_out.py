"""The kernel's part of the decision values on held-out rows, for a whole path of fits in one product."""

from collections.abc import Sequence

import numpy as np

from svm_xp.backends import HostArray, to_host
from svm_xp.kernels import LinearKernel
from svm_xp.problems.trainer import Trainer
from svm_xp.problems.training import Fit


def held_out_sums(trainer: Trainer, rows: HostArray, fits: Sequence[Fit]) -> Sequence[HostArray | None]:
    """`(rows, machines)` for each fit, or None where its own prediction is quicker: by weight vectors, or by pairs."""
    data, kernel, backend = trainer.data, trainer.kernel, trainer.data.backend
    beta = np.concatenate([fit.machines.beta for fit in fits])
    support = np.flatnonzero(beta.any(axis=0))
    if data.scheme.is_pairwise or isinstance(kernel, LinearKernel) or not (support.size and rows.size):
        return [None] * len(fits)
    targets, sources = (kernel.embed(data.X, own, backend.real).points for own in (rows, trainer.set.rows[support]))
    sums = to_host(kernel.sums(targets, sources, backend.array(beta[:, support]))).reshape(len(fits), -1, len(rows))
    return [own.T / fit.machines.divisor for own, fit in zip(sums, fits, strict=True)]
