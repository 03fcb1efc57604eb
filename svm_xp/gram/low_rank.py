"""A thin factor `V` of a Gram matrix, `K = V @ V.T`, where one exists."""

from functools import singledispatch

import numpy as np
from scipy.linalg import lapack

from svm_xp.backends import Array, Backend, HostArray, to_host
from svm_xp.gram.operator import Gram
from svm_xp.kernels.formulas import Kernel, LinearKernel
from svm_xp.kernels.points import DensePoints, Points
from svm_xp.runtime.spans import spans

ROUNDING = 64  # In units of eps: so much of a diagonal entry may stay unexplained.


class Factor:
    """`V.T` as a `table` with a column for each variable, and all that the interior-point method asks of it."""

    def __init__(self, backend: Backend, table: Array) -> None:
        self.backend, self.table, self.shape = backend, table, table.shape

    def take(self, variables: HostArray) -> "Factor":
        return Factor(self.backend, self.backend.take(self.table.T, variables).T)

    def with_rows(self, rows: HostArray) -> "Factor":
        return Factor(self.backend, self.backend.xp.concat([self.table, self.backend.array(rows)]))

    def columns(self, variables: Array) -> HostArray:
        return to_host(self.backend.take(self.table.T, variables)).T

    def diagonal(self) -> Array:
        """Of `table.T @ table`."""
        return self.backend.xp.vecdot(self.table.T, self.table.T)

    def totals(self, values: Array) -> Array:
        return self.table @ values

    def values(self, weights: Array) -> Array:
        return weights @ self.table

    def weighted_square(self, weights: Array) -> HostArray:
        """`(table * weights) @ table.T`."""
        backend, (n_rows, n_variables) = self.backend, self.shape

        def of_part(part: slice) -> Array:
            scaled = self.table[:, part] * backend.xp.sqrt(weights[part])
            return scaled @ scaled.T

        parts = spans(n_variables, max(256, backend.tile_entries // 8 // n_rows), backend.n_threads)
        return to_host(sum(backend.map(of_part, parts), backend.zeros((n_rows, n_rows))))


def low_rank_factor(gram: Gram, rows: HostArray, max_rank: int, max_error: float) -> Factor | None:
    """A factor for these rows whose entries are right to `max_error`, or None if it is too wide."""
    distinct, places = np.unique(rows, return_inverse=True)
    if len(distinct) > 4 * max_rank:  # Most matrices have full rank, and a sample shows it cheaply.
        sample = gram.precise_points(distinct[:: len(distinct) // (2 * max_rank)])
        if len(pivoted_cholesky(gram.kernel, sample, max_error)[0]) > max_rank:
            return None
    factor = factor_of(gram, distinct, max_rank, max_error)
    return None if factor is None else factor.take(places)


def pivoted_cholesky(kernel: Kernel, points: Points, max_error: float) -> tuple[HostArray, HostArray]:
    """For a few points: the pivots, and their own factor in the lower triangle of a matrix."""
    block = to_host(kernel.entries(points, points)).astype(np.float64)
    rounding = ROUNDING * kernel.backend.eps * np.abs(block.diagonal()).max()
    triangle, pivots, rank, _ = lapack.dpstrf(block.T, tol=max_error + rounding, lower=True, overwrite_a=True)
    return pivots[:rank] - 1, triangle[:rank, :rank]


def is_own_factor(kernel: Kernel, points: Points, max_rank: int) -> bool:
    return isinstance(kernel, LinearKernel) and isinstance(points, DensePoints) and kernel.centring.width <= max_rank


def diagonal_of(kernel: Kernel, points: Points) -> Array:
    blocks = (kernel.entries(points.span(part), points.span(part)) for part in spans(len(points), 128))
    return kernel.backend.xp.concat([kernel.backend.xp.linalg.diagonal(block) for block in blocks])


@singledispatch
def factor_of(gram: Gram, rows: HostArray, max_rank: int, max_error: float) -> Factor | None:
    """Cholesky's method, pivoting on the row that is worst explained so far. `cluster` registers its own form."""
    kernel, backend, xp, points = gram.kernel, gram.backend, gram.backend.xp, gram.precise_points(rows)
    if is_own_factor(kernel, points, max_rank):
        return Factor(backend, points.coordinates.T)
    diagonal = diagonal_of(kernel, points)
    unexplained = diagonal - ROUNDING * backend.eps * xp.abs(diagonal)
    columns = backend.zeros((min(max_rank, len(points)) + 1, len(points)))
    for rank in range(columns.shape[0]):
        pivot = int(to_host(xp.argmax(unexplained)))
        if not float(to_host(unexplained[pivot])) > max_error:
            return Factor(backend, columns[: max(rank, 1), :])
        column = kernel.entries(points.span(slice(pivot, pivot + 1)), points)[0, :]
        column -= columns[:rank, pivot] @ columns[:rank, :]
        columns[rank, :] = column / xp.sqrt(column[pivot])
        unexplained -= columns[rank, :] ** 2
    return None
