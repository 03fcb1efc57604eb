"""A thin factor `V` of a Gram matrix, `K = V @ V.T`, where one exists."""

import numpy as np
from scipy.linalg import lapack

from svm_xp.backends import Array, HostArray, to_host
from svm_xp.gram.operator import Gram
from svm_xp.kernels.formulas import Kernel, LinearKernel
from svm_xp.kernels.points import DensePoints, Points
from svm_xp.runtime.spans import spans

ROUNDING = 64  # In units of eps: so much of a diagonal entry may stay unexplained.


def low_rank_factor(gram: Gram, rows: HostArray, max_rank: int, max_error: float) -> Array | None:
    """A `(rows, rank)` factor whose entries are right to `max_error`, or None if it is too wide."""
    distinct, places = np.unique(rows, return_inverse=True)
    if len(distinct) > 4 * max_rank:  # Most matrices have full rank, and a sample shows it cheaply.
        sample = gram.precise_points(distinct[:: len(distinct) // (2 * max_rank)])
        block = to_host(gram.kernel.entries(sample, sample)).astype(np.float64)
        rounding = ROUNDING * gram.backend.eps * np.abs(block.diagonal()).max()
        if lapack.dpstrf(block.T, tol=max_error + rounding, overwrite_a=True)[2] > max_rank:
            return None
    factor = _factor(gram.kernel, gram.precise_points(distinct), max_rank, max_error)
    return None if factor is None else gram.backend.take(factor, places)


def _factor(kernel: Kernel, points: Points, max_rank: int, max_error: float) -> Array | None:
    """Cholesky's method, pivoting on the row that is worst explained so far."""
    backend, xp = kernel.backend, kernel.backend.xp
    if isinstance(kernel, LinearKernel) and isinstance(points, DensePoints) and kernel.centring.width <= max_rank:
        return points.coordinates
    blocks = (kernel.entries(points.span(part), points.span(part)) for part in spans(len(points), 128))
    diagonal = xp.concat([xp.linalg.diagonal(block) for block in blocks])
    unexplained = diagonal - ROUNDING * backend.eps * xp.abs(diagonal)
    columns = backend.zeros((min(max_rank, len(points)) + 1, len(points)))
    for rank in range(columns.shape[0]):
        pivot = int(to_host(xp.argmax(unexplained)))
        if not float(to_host(unexplained[pivot])) > max_error:
            return columns[: max(rank, 1), :].T
        column = kernel.entries(points.span(slice(pivot, pivot + 1)), points)[0, :]
        column -= columns[:rank, pivot] @ columns[:rank, :]
        columns[rank, :] = column / xp.sqrt(column[pivot])
        unexplained -= columns[rank, :] ** 2
    return None
