"""The Gram operator for entries that are slower to compute than to read back."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from svm_xp.backends import Array, HostArray
from svm_xp.gram.index_map import IndexMap
from svm_xp.gram.plan import Plan
from svm_xp.gram.row_cache import RowCache
from svm_xp.gram.source import Source
from svm_xp.gram.streamed import StreamedGram, Update
from svm_xp.kernels.formulas import Embedding
from svm_xp.kernels.points import Points
from svm_xp.runtime.budget import Budget
from svm_xp.runtime.spans import spans

TILE_ROWS = 256  # A column tile is as wide as makes a whole tile with this many changed rows.


class CachedGram(StreamedGram):
    """Rows are cached by class range, since a class pair needs a row against two classes only."""

    def __init__(self, source: Source, embedding: Embedding, index: IndexMap, budget: Budget, plan: Plan) -> None:
        super().__init__(source, embedding, index, budget, plan)
        self.held_bytes = plan.cache_rows * self.row_bytes

    @property
    def requested_share(self) -> float:
        """Of the rows, against the first class range."""
        return float(self._caches[0].seen.mean())

    def free_memory(self) -> None:
        vars(self).pop("_caches", None)

    @cached_property
    def _caches(self) -> list[RowCache]:
        backend, lengths = self.backend, np.diff(self.index.starts).tolist()
        threads = -(-backend.n_own_threads // len(lengths))
        tilings = [spans(n, backend.tile_entries // TILE_ROWS, min(threads, 1 + n // 512)) for n in lengths]
        n_sources = self.plan.n_sources or len(self.points)
        return [RowCache(backend, n_sources, self.plan, tiling, self.points.dtype) for tiling in tilings]

    def _multiply(self, updates: list[Update], points_of: Callable[[HostArray], Points], outs: list[Array]) -> None:
        backend, dtype, tasks = self.backend, self.points.dtype, []
        for (class_range, rows, weights), out in zip(updates, outs, strict=True):
            cache, targets = self._caches[class_range], self._range_points(class_range)
            hits, slots, misses = cache.look_up(rows)
            cached = backend.array(slots), backend.array(weights.take(hits, axis=1), dtype)
            missing = [
                (rows[run[part]], backend.array(weights.take(run[part], axis=1), dtype), first_slot, part)
                for run, first_slot in misses
                for part in spans(len(run), backend.tile_entries // cache.columns[0].stop)
            ]
            for columns, table in zip(cache.columns, cache.tables, strict=True):
                tasks.append((targets.span(columns), table, cached, missing, out[:, columns]))

        def multiply_column_tile(task: tuple) -> None:
            targets, table, (slots, cached_weights), missing, out = task
            sums = backend.zeros(out.shape)
            backend.add_weighted_rows(cached_weights, table, slots, sums)  # First, before new rows take their slots.
            for rows, weights, first_slot, part in missing:
                backend.stop_if_abandoned()
                if first_slot is None:
                    tile = backend.empty((len(rows), len(targets)), dtype)
                else:
                    tile = table[first_slot + part.start : first_slot + part.stop, :]
                self.kernel.fill(points_of(rows), targets, tile)
                backend.add_weighted_rows(weights, tile, None, sums)
            out[...] = sums

        backend.map(multiply_column_tile, tasks)
