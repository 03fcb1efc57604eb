"""What every Gram operator offers: blocks, a product, and an exact product."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from svm_xp.backends import Array, Backend, HostArray, fusable, to_host
from svm_xp.backends.portable.smo import LazyBlocks
from svm_xp.gram.blocks import build_blocks
from svm_xp.gram.index_map import IndexMap, sum_by_row
from svm_xp.gram.plan import BLOCK_SHARE, Plan, bytes_of_row
from svm_xp.gram.source import Source
from svm_xp.kernels.formulas import Embedding
from svm_xp.kernels.points import Points
from svm_xp.kernels.rounding import NEGLIGIBLE_ENTRY, Rounding
from svm_xp.runtime.budget import Budget
from svm_xp.runtime.spans import spans

GOLDEN_RATIO = (1 + 5**0.5) / 2


class Terms(NamedTuple):
    """For each problem `p`, the sum of `weights[p, k] * K[rows[p, k]]`. The rows need not be the operator's own."""

    rows: HostArray
    weights: HostArray
    points_of: Callable[[HostArray], Points]

    def of(self, problems: HostArray) -> "Terms":
        return Terms(self.rows[problems], self.weights[problems], self.points_of)


@fusable
def at_positions(backend: Backend, views: HostArray, table: Array, positions: Array) -> Array:
    """For each problem, what a table with a row for each view has at its positions."""
    return backend.pick(table, backend.array(views)[:, None], backend.array(positions))


@fusable
def row_dots(backend: Backend, rows: HostArray, left: Array, right: Array) -> Array:
    """Of `left[rows]` and `right`, row by row."""
    return backend.xp.vecdot(backend.take(left, rows), right)


def mixed_order(count: int) -> HostArray:
    """Summed class by class, weights of one sign would pile up and round away digits. This order mixes evenly."""
    return np.argsort(np.arange(count) * GOLDEN_RATIO % 1)


class Gram(ABC):
    """It serves a batch of problems. Calls name a problem by its view, and a variable by its position in that."""

    held_bytes = 0  # Of the budget.
    reads_changes = True  # Whether `product` needs its positions and changes on the host.
    trip_nanoseconds, n_shards = 0.0, 1  # If the rows are on a cluster: the way there and back, and their parts.

    def __init__(self, source: Source, embedding: Embedding, index: IndexMap, budget: Budget, plan: Plan) -> None:
        self.source, self.embedding, self.index, self.budget, self.plan = source, embedding, index, budget, plan
        self.kernel, self.backend, self.points = source.kernel, source.kernel.backend, embedding.points
        self.n_variables, self.is_whole = index.n_variables, plan.set_size >= index.n_variables
        self.is_precise = bool(self.points.dtype == self.backend.real)
        skips = source.skippable_share > 0 and plan.operator == "streamed" and not self.is_precise
        entry_eps = max(self.backend.eps if self.is_precise else self.points.eps, self.kernel.entry_error)
        self.rounding = Rounding(entry_eps, self.backend.eps, NEGLIGIBLE_ENTRY * skips)
        self.row_bytes = bytes_of_row(self.kernel, self.points)
        sample = np.sort(embedding.noise[:: 1 + len(self.points) // 64])
        self.typical_noise = float(sample[len(sample) // 2])
        self._device_rows = self.backend.array(index.rows)
        # By view and position: a scale for each row, such that an entry errs by about `eps * noise[i] * noise[j]`.
        self.noise = self.backend.array(embedding.noise[index.rows])

    @property
    def budget_by_the_rows(self) -> Budget:
        """The memory where the rows are."""
        return self.budget

    @property
    def tiles_of_blocks(self) -> int:
        """The memory for the blocks that are solved at once."""
        tile_bytes = 8 * self.backend.tile_entries
        return max(1, self.budget.allow(self.backend.tiles_of_blocks * tile_bytes, BLOCK_SHARE) // tile_bytes)

    def blocks(self, views: HostArray, positions: Array) -> Array:
        """The square matrix of each working set: `(sets, size, size)`."""
        rows = at_positions(self.backend, views, self._device_rows, positions)
        return build_blocks(self.kernel, self.points, rows, rows)

    def lazy_blocks(self, views: HostArray, positions: Array) -> Array | LazyBlocks:
        """`blocks`, or just their points if SMO can compute the rows that it needs as quickly."""
        return self.blocks(views, positions)

    @abstractmethod
    def product(self, views: HostArray, positions: Array, changes: Array) -> Array:
        """`K[:, positions[p]] @ changes[p]` for each problem: `(problems, n_variables)`."""

    def exact_products(
        self, views: HostArray, beta: HostArray, chosen: HostArray, negligible: float = 0.0
    ) -> tuple[HostArray, HostArray, Array]:
        """`K @ beta` in full precision, at least where `chosen`, a mask of `beta`. Entries under `negligible` may be 0.

        Return problems, positions and sums.
        """
        return self.exact_sums(views, Terms(self.index.rows[views], beta, self.precise_points), chosen, negligible)

    def exact_sums(
        self, views: HostArray, terms: Terms, chosen: HostArray, negligible: float
    ) -> tuple[HostArray, HostArray, Array]:
        """`exact_products` for any terms, whose points are in full precision."""
        involved = chosen.any(axis=1)

        def of_view(view: int) -> HostArray:
            problems = np.flatnonzero(involved & (views == view))  # They share the kernel's entries.
            positions = np.flatnonzero(chosen[problems].any(axis=0))
            sums = self._exact_sums_at(self.index.rows[view, positions], terms.of(problems), negligible)
            return np.stack(np.broadcast_arrays(problems[:, None], positions, sums)).reshape(3, -1)

        problems, positions, sums = np.hstack(self.backend.map(of_view, np.unique(views[involved]).tolist()))
        return problems.astype(np.int64), positions.astype(np.int64), self.backend.array(sums)

    def _exact_sums_at(self, rows: HostArray, terms: Terms, negligible: float) -> HostArray:
        targets, target_of = np.unique(rows, return_inverse=True)
        sources, weights = sum_by_row(terms.rows, terms.weights)
        if not sources.size:
            return np.zeros((len(weights), len(rows)))
        # Skipping needs the sources by place. It is allowed a larger error than that order can cause.
        order = np.arange(len(sources)) if negligible > 100 * self.backend.eps else mixed_order(len(sources))
        vectors, weights = terms.points_of(sources[order]), self.backend.array(weights[:, order])
        # Precise points are copies, so only a few tiles' worth is made at a time.
        parts = spans(len(targets), 4 * self.backend.tile_entries // max(1, self.kernel.stacked_width))
        sums = [self.kernel.sums(self.precise_points(targets[part]), vectors, weights, negligible) for part in parts]
        return np.concatenate(self.backend.read(*sums), axis=1)[:, target_of]

    def points_at(self, positions: Array) -> Points:
        """In the only view."""
        return self.points.take(self._device_rows[0, :][positions])

    def rows(self, points: Points) -> Array:
        """The kernel of some points with each variable of the only view."""
        return self.backend.xp.take(self.kernel.entries(points, self.points), self._device_rows[0, :], axis=1)

    def coordinates(self, view: int, positions: Array) -> Array:
        """Where the variables' rows are in space."""
        rows = at_positions(self.backend, np.array([view]), self._device_rows, positions[None, :])
        return self.points.take(rows[0, :]).dense_coordinates()

    def interactions(self, view: int, positions: Array, changes: Array) -> Array:
        """`changes[s] @ K[positions[s], positions[t]] @ changes[t]` for each two working sets of one problem."""
        positions, changes = self.backend.read(positions, changes)
        rows, weights = sum_by_row(self.index.rows[view][positions], changes)
        if not rows.size:
            return np.zeros((len(changes), len(changes)))
        points = self.points.take(rows)
        return (
            to_host(self.kernel.sums(points, points, self.backend.array(weights), self.rounding.negligible)) @ weights.T
        )

    def precise_points(self, rows: HostArray) -> Points:
        if self.is_precise:
            return self.points.take(rows)
        return self.source.take(rows).embed(self.backend.real).points

    def free_memory(self) -> None:  # noqa: B027
        """Drop any stored entries, at the end of this operator's use."""
