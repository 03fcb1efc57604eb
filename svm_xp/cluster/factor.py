"""A thin factor of the Gram matrix, for the interior-point method. Each worker holds the columns of its own rows."""

from operator import getitem
from typing import Any

import numpy as np
from scipy.linalg import solve_triangular

from svm_xp.backends import HostArray, backend_of, to_host
from svm_xp.cluster.gram import ClusterGram
from svm_xp.cluster.shard import Shard
from svm_xp.cluster.workers import Future
from svm_xp.gram.low_rank import ROUNDING, Factor, diagonal_of, factor_of, is_own_factor, pivoted_cholesky

MAX_PASSES = 8


class ClusterFactor(Factor):
    """Variable `v` is column `place[v]` of table `owner[v]`."""

    def __init__(self, gram: ClusterGram, tables: list[Future], n_rows: int, owner: HostArray) -> None:
        self.gram, self.tables, self.owner, self.shape = gram, tables, owner, (n_rows, len(owner))
        self.members = [np.flatnonzero(owner == number) for number in range(len(tables))]
        self.place = np.empty_like(owner)
        self.place[np.concatenate(self.members)] = np.concatenate([np.arange(len(own)) for own in self.members])

    def take(self, variables: HostArray) -> Factor:
        owner = self.owner[variables]
        tables = self._each("take", [self.place[variables[owner == number]] for number in range(len(self.tables))])
        return ClusterFactor(self.gram, tables, self.shape[0], owner)

    def with_rows(self, rows: HostArray) -> Factor:
        tables = self._each("with_rows", [rows[:, own] for own in self.members])
        return ClusterFactor(self.gram, tables, self.shape[0] + len(rows), self.owner)

    def columns(self, variables: HostArray) -> HostArray:
        owner = self.owner[variables]
        parts = self._results("columns", [self.place[variables[owner == n]] for n in range(len(self.tables))])
        return np.hstack(parts)[:, np.argsort(np.argsort(owner, kind="stable"))]

    def diagonal(self) -> HostArray:
        return self._joined(self._results("diagonal"))

    def totals(self, values: HostArray) -> HostArray:
        return np.sum(self._results("totals", [values[own] for own in self.members]), axis=0)

    def values(self, weights: HostArray) -> HostArray:
        return self._joined(self._results("values", [weights] * len(self.tables)))

    def weighted_square(self, weights: HostArray) -> HostArray:
        return np.sum(self._results("weighted_square", [weights[own] for own in self.members]), axis=0)

    def _each(self, method: str, *arguments: list[Any]) -> list[Future]:
        return self.gram.each(_call, self.tables, [method] * len(self.tables), *arguments)

    def _results(self, method: str, *arguments: list[Any]) -> Any:
        return self.gram.workers.gather(self._each(method, *arguments))

    def _joined(self, parts: list[HostArray]) -> HostArray:
        joined = np.empty(self.shape[1])
        joined[np.concatenate(self.members)] = np.concatenate(parts)
        return joined


@factor_of.register
def _factor_of(gram: ClusterGram, rows: HostArray, max_rank: int, max_error: float) -> Factor | None:
    """Factor a sample, and extend that to all rows (Nyström's method). The worst explained then join the sample."""
    is_own = np.array([np.isin(rows, own) for own in gram.own_rows])
    places = [np.searchsorted(own, rows[marked]) for own, marked in zip(gram.own_rows, is_own, strict=True)]
    sample = rows[:: max(1, len(rows) // max_rank)]
    for _ in range(MAX_PASSES):
        pivots, triangle = pivoted_cholesky(gram.kernel, gram.precise_points(sample), max_error / 2)
        if len(pivots) > max_rank:
            return None
        shared = gram.source.X[gram.source.rows[sample[pivots]]], triangle, max_rank
        found = gram.each(_extended, gram.shards, places, shared=shared)
        tables, reports = (gram.each(getitem, found, shared=[number]) for number in range(2))
        n_rows, by_shard = zip(*gram.workers.gather(reports), strict=True)
        if (errors := np.concatenate(by_shard)).max() <= max_error:
            return ClusterFactor(gram, tables, max(n_rows), is_own.argmax(axis=0))
        worst = np.concatenate([rows[marked] for marked in is_own])[np.argsort(-errors)[:max_rank]]
        sample = np.union1d(sample[pivots], worst)
    return None


# The workers' tasks


def _extended(shard: Shard, rows: HostArray, pivots: Any, triangle: HostArray, max_rank: int) -> tuple[Any, Any]:
    """The table for these rows. Then its height, and by how much more than rounding it misses each diagonal entry."""
    with shard.running() as gram:
        kernel, points = gram.kernel, gram.precise_points(rows if rows.size else np.zeros(1, int))
        diagonal = to_host(diagonal_of(kernel, points))
        if is_own_factor(kernel, points, max_rank):
            table = to_host(points.coordinates).T
        elif len(triangle):
            entries = to_host(kernel.entries(shard.embed(pivots, exact=True), points))
            table = solve_triangular(triangle, entries, lower=True)
        else:
            table = np.zeros((1, len(points)))
        errors = np.abs(diagonal - np.vecdot(table.T, table.T)) - 2 * ROUNDING * kernel.backend.eps * diagonal.max()
        return table[:, : rows.size], (len(table), errors[: rows.size])


def _call(table: HostArray, method: str, *arguments: Any) -> Any:
    result = getattr(Factor(backend_of(None), table), method)(*arguments)
    return result.table if isinstance(result, Factor) else result
