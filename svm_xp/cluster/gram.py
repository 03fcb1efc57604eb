"""The Gram operator as the client sees it: blocks come from rows at hand, and products from the workers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from svm_xp.backends import Array, DType, HostArray
from svm_xp.cluster import shard
from svm_xp.cluster.rows import ClusterRows
from svm_xp.cluster.shard import Parcel, Setup, Shard, finder
from svm_xp.cluster.workers import Future
from svm_xp.gram import Gram, IndexMap, Plan, Source
from svm_xp.gram.factory import in_full_precision, inner_gram, restricted
from svm_xp.gram.index_map import listed
from svm_xp.gram.plan import make_plan
from svm_xp.kernels.formulas import Embedding
from svm_xp.kernels.points import Points
from svm_xp.runtime.budget import Budget
from svm_xp.runtime.spans import spans

# A parcel is small enough for any worker's memory, and its product soon ends after Ctrl-C.
PARCEL_ROWS, PARCEL_NUMBERS = 2**14, 2**22
# Dask's scheduler keeps each task's arguments, so more numbers than this go from worker to worker.
MAX_NUMBERS_IN_TASK = 2**17
MIN_POOLS_PER_PROBLEM = 8  # The client solves a pool alone, so it must be a small part of the problem.


class RemotePoints:
    """Points on the workers. Those of the present working sets are at hand."""

    reach = 0.0  # It only chooses between operators, and each worker chooses its own.

    def __init__(self, source: Source, dtype: DType, eps: float = 0.0) -> None:
        self.source, self.dtype, self.eps, self.at_hand = source, dtype, eps, np.zeros(0, int)

    def __len__(self) -> int:
        return len(self.source.rows)

    def receive(self, rows: HostArray, X: Any) -> None:
        """Keep these rows at hand, in place of the last. `take` then gives their points, and `data_of` their X."""
        points = self.source.kernel.embed(X, np.arange(len(rows)), self.dtype).points
        self.at_hand, self.take, self.data_of = rows, finder(rows, points.take), finder(rows, X.__getitem__)


class Layout(NamedTuple):
    """How the variables are shared out. Padded to one length and put in a row, the shards' variables are *slots*."""

    position_of_slot: HostArray  # (views, slots), or -1 for padding.
    slot_of_position: HostArray  # (views, variables)

    @classmethod
    def of(cls, index: IndexMap, own_rows: list[HostArray], own_indices: list[IndexMap]) -> "Layout":
        by_shard = []
        for rows, own in zip(own_rows, own_indices, strict=True):
            offsets = (rows[own.range_rows] - index.starts[:-1, None])[index.ranges]
            positions = offsets + index.width * np.arange(index.ranges.shape[1])[:, None]
            by_shard.append(np.where(own.real, positions.reshape(own.real.shape), -1))
        position_of_slot, slot_of_position = np.hstack(by_shard), np.empty_like(index.rows)
        views, slots = np.nonzero(position_of_slot >= 0)
        slot_of_position[views, position_of_slot[views, slots]] = slots
        # The client's own padding repeats the first row of its class range.
        first = slot_of_position[:, :: index.width].repeat(index.width, axis=1)
        return cls(position_of_slot, np.where(index.real, slot_of_position, first))


class ClusterGram(Gram):
    trip_nanoseconds = 3e7  # Through Dask's scheduler.

    def __init__(
        self, setup: Setup, source: Source, index: IndexMap, budget: Budget, *, quick: bool, outer: Any = None
    ) -> None:
        """`source.X` is on the cluster. A shrunken problem has an `outer` operator."""
        X: ClusterRows = source.X
        self.setup, self.workers, owners = setup, X.workers, X.owner[source.rows]
        numbers = np.unique(owners).tolist()
        self.addresses = [X.addresses[number] for number in numbers]
        self.own_rows = [np.flatnonzero(owners == number) for number in numbers]
        starts = [np.searchsorted(rows, index.starts) for rows in self.own_rows]
        indices = [IndexMap(own, index.ranges, max(8, int(np.diff(starts).max()))) for own in starts]
        self.layout, self.n_slots = Layout.of(index, self.own_rows, indices), indices[0].n_variables  # Of each shard.

        backend, outer_bytes = source.kernel.backend, outer and outer.held_by_workers
        points = RemotePoints(source, backend.xp.float32 if quick else backend.real)
        plan = make_plan(source, points, index, budget, whole=False, outer_rows=len(outer.points) if outer else 0)
        # For so few rows, a product on the client takes less time than a trip does.
        self.most_rows_here = int(self.trip_nanoseconds / plan.set_size / source.kernel.entry_nanoseconds)
        has_pools = index.n_views == 1 and plan.max_sets == 1  # Several sets make rounds large already.
        pool_size = min(self.most_rows_here, index.n_variables // MIN_POOLS_PER_PROBLEM) * has_pools
        plan = Plan(
            "streamed",
            plan.set_size,
            plan.max_sets,
            max_size=plan.max_size,
            size_step=8 * len(numbers),
            n_sources=len(points),
        )
        self.pool_size = pool_size if pool_size > 2 * plan.set_size else 0  # See `pools`.
        places, shards = [X.place[source.rows[rows]] for rows in self.own_rows], [X.shards[n] for n in numbers]
        for is_quick in quick, False:  # Rows that one shard needs full precision for meet those of all the others.
            shared = setup, plan, is_quick, source.skippable_share, outer_bytes
            self.shards = self.each(Shard, shards, places, indices, shared=shared)
            summaries = self.workers.gather(self.each(shard.summary, self.shards))
            if len({own.eps is None for own in summaries}) == 1:
                break

        size, noise = np.empty((2, len(points)))
        for rows, own in zip(self.own_rows, summaries, strict=True):
            size[rows], noise[rows] = own.size, own.noise
        eps = max(own.eps or 0.0 for own in summaries)
        points = RemotePoints(source, backend.xp.float32 if eps else backend.real, eps)
        plan = replace(plan, cache_rows=max(own.cache_rows for own in summaries))
        super().__init__(source, Embedding(points, size, noise), index, budget, plan)
        self.held_by_workers = (outer_bytes or 0) + max(own.held_bytes for own in summaries)
        self.n_shards, self._least_budget = len(numbers), min(own.budget_bytes for own in summaries)

    @property
    def budget_by_the_rows(self) -> Budget:
        return Budget(lambda: self.n_shards * self._least_budget)

    def each(self, function: Callable[..., Any], *own: Sequence[Any], shared: Sequence[Any] = ()) -> list[Future]:
        """A task on each worker, with its item of each of `own`, and then the `shared` arguments."""
        tasks = zip(self.addresses, *own, strict=True)
        return [self.workers.submit(address, function, *items, *shared) for address, *items in tasks]

    def dealt(self, views: HostArray, values: HostArray) -> list[HostArray]:
        """Each shard's part of an array with a row for each problem. Padding is zero."""
        positions = self.layout.position_of_slot[views]
        return np.hsplit(np.where(positions < 0, 0, np.take_along_axis(values, positions, axis=1)), len(self.shards))

    def collected(self, views: HostArray, parts: list[Future]) -> HostArray:
        return np.take_along_axis(np.hstack(self.workers.gather(parts)), self.layout.slot_of_position[views], axis=1)

    def parcels(
        self, views: HostArray, positions: HostArray, weights: HostArray, *, at_hand: bool = False
    ) -> Iterator[tuple[Parcel, list[Any]]]:
        """The terms of a product, each parcel with the data of its rows or with futures of that."""
        rows, X = self.index.rows_at(views, positions), self.source.X
        distinct, width = np.unique(rows[weights != 0]), X.numbers_per_row
        for part in spans(len(distinct), min(PARCEL_ROWS, PARCEL_NUMBERS // width)):
            carried = distinct[part]
            columns, is_listed = listed((weights != 0) & (rows >= carried[0]) & (rows <= carried[-1]))
            own_rows, own_weights = (np.take_along_axis(array, columns, axis=1) for array in (rows, weights))
            if at_hand and len(carried) * width <= MAX_NUMBERS_IN_TASK:
                pieces = [self.points.data_of(carried)]
            else:
                order, pieces = X.pieces(self.source.rows[carried])
                carried = carried[order]
            yield Parcel(own_rows, own_weights * is_listed, carried), pieces

    def product(self, views: HostArray, positions: HostArray, changes: HostArray) -> Array:
        return self._sums(views, positions, changes, [None] * len(self.shards), 0.0)

    def exact_products(
        self, views: HostArray, beta: HostArray, chosen: HostArray, negligible: float = 0.0
    ) -> tuple[HostArray, HostArray, Array]:
        problems, positions = np.nonzero(chosen)
        slots = np.zeros((len(views), self.layout.position_of_slot.shape[1]), bool)
        slots[problems, self.layout.slot_of_position[views[problems], positions]] = True
        everywhere = np.broadcast_to(np.arange(self.n_variables), beta.shape)
        sums = self._sums(
            views, everywhere, beta * chosen.any(axis=1, keepdims=True), np.hsplit(slots, len(self.shards)), negligible
        )
        return problems, positions, sums[problems, positions]

    def _sums(
        self, views: HostArray, positions: HostArray, weights: HostArray, chosen: list[Any], negligible: float
    ) -> HostArray:
        totals: list[Future] = []
        for parcel, pieces in self.parcels(views, positions, weights):
            earlier = totals or [0.0] * len(self.shards)
            totals = self.each(
                shard.plus_product, self.shards, earlier, chosen, shared=(negligible, views, parcel, pieces)
            )
        return self.collected(views, totals) if totals else np.zeros((len(views), self.n_variables))

    def precise_points(self, rows: HostArray) -> Points:
        return fetched(self.source.take(rows)).embed(self.backend.real).points


def fetched(source: Source, X: Any = None) -> Source:
    """The same rows on the client, which may have their data `X` already."""
    return source._replace(X=source.X[source.rows] if X is None else X, rows=np.arange(len(source.rows)))


@in_full_precision.register
def _in_full_precision(gram: ClusterGram) -> Gram:
    if gram.is_precise:
        return gram
    gram.shards = []
    return ClusterGram(gram.setup, gram.source._replace(skippable_share=0.0), gram.index, gram.budget, quick=False)


@restricted.register
def _restricted(gram: ClusterGram, positions: HostArray) -> Gram:
    """On the client, if they are few."""
    rows = gram.index.rows[0, positions]
    source = gram.source.take(rows)
    if len(rows) <= max(gram.most_rows_here, gram.backend.costs.max_whole):
        source = fetched(source, gram.points.data_of(rows) if np.isin(rows, gram.points.at_hand).all() else None)
        return inner_gram(gram, source, source.embed(gram.points.dtype))
    index = IndexMap.identity(len(positions))
    return ClusterGram(gram.setup, source, index, gram.budget, quick=not gram.is_precise, outer=gram)
