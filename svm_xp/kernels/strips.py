"""The Gram operators for problems too large to hold. A product is a task for each strip of rows."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property

import numpy as np

from svm_xp.backends import Array, HostArray
from svm_xp.kernels.gram import Gram, Layouts, sum_by_row
from svm_xp.kernels.points import Points, spans
from svm_xp.kernels.row_cache import RowCache
from svm_xp.kernels.whole import WholeGram, fits_whole

# Fewer rows make a slow matrix product. So does a width of 2,048, whose rows collide in the CPU's cache.
MIN_WORKING_SET, MAX_WORKING_SET = 256, 2016
TILE_ROWS = 256  # A strip is as wide as makes a tile with this many changed rows.
# From this cost of an entry on, every row is worth its memory at the first request.
ALWAYS_CACHE_NANOSECONDS = 3.0

Multiply = Callable[[int, Points], Array]


class StripGram(Gram):
    def _set_up(self) -> None:
        backend = self.backend
        # A block serves one round only, so it is kept to a share of the variables that falls with
        # the cost of an entry. Those of a restricted problem are nearly all in play.
        share = 1 if self.is_restricted else 1 / (6 * self.kernel.entry_nanoseconds**0.25)
        size = min(max(int(share * self.n_variables), MIN_WORKING_SET), MAX_WORKING_SET, backend.max_block)
        affordable = int((self.budget.allow(8 * size**2, 1 / 4) / 8) ** 0.5)
        self.working_set_size = min(affordable, self.n_variables - 1) // 8 * 8

        lengths, longest = np.diff(self.layouts.starts).tolist(), backend.tile_entries // TILE_ROWS
        threads = -(-backend.n_own_threads // len(lengths))
        self._strips = [spans(length, longest, min(threads, 1 + length // 512)) for length in lengths]
        self._strip_points = [
            [self.points.span(slice(start + strip.start, start + strip.stop)) for strip in strips]
            for start, strips in zip(self.layouts.starts.tolist(), self._strips, strict=False)
        ]

    @abstractmethod
    def _prepare(self, segment: int, rows: HostArray, weights: HostArray) -> Multiply:
        """A function of a strip's number and points that gives `weights @ K[rows, strip]`."""

    def product(self, layouts: HostArray, positions: HostArray, changes: HostArray) -> Array:
        backend, copies = self.backend, self.layouts.copies
        rows = self.layouts.rows_at(layouts, positions)
        # Each problem has a part in each of its segments. The parts are summed segment by segment.
        segments = self.layouts.segments[layouts, ::copies]
        order = np.argsort(segments, axis=None, kind="stable")
        bounds = np.searchsorted(segments.ravel()[order], np.arange(len(self._strips) + 1))
        sums = backend.zeros((segments.size, self.layouts.width))

        tasks = []
        for segment in np.flatnonzero(np.diff(bounds)).tolist():
            parts = slice(int(bounds[segment]), int(bounds[segment + 1]))
            problems = order[parts] // segments.shape[1]
            changed, weights = sum_by_row(rows[problems], changes[problems])
            if changed.size:
                multiply = self._prepare(segment, changed, weights)
                tasks += [(multiply, parts, segment, number) for number in range(len(self._strips[segment]))]

        def run(task: tuple[Multiply, slice, int, int]) -> None:
            multiply, parts, segment, number = task
            sums[parts, self._strips[segment][number]] = multiply(number, self._strip_points[segment][number])

        backend.map(run, tasks)
        if sums.shape[0] * copies > 1:
            sums = backend.take(sums, np.argsort(order).repeat(copies))
        return backend.xp.reshape(sums, (len(layouts), self.n_variables))

    def restricted(self, positions: HostArray) -> Gram:
        rows, budget = self.layouts.rows[0, positions], self.budget.less(self._held_bytes)
        operator = WholeGram if fits_whole(self.kernel, len(rows), budget) else type(self)
        layouts = Layouts(np.array([0, len(rows)]), np.zeros((1, 1), int))
        return operator(self.source.take(rows), self.embedding.take(rows), layouts, budget, is_restricted=True)

    @property
    def _held_bytes(self) -> int:
        return 0


class LinearGram(StripGram):
    """The linear kernel on few features: `X @ (X[changed].T @ changes)` needs no entries."""

    def _prepare(self, segment: int, rows: HostArray, weights: HostArray) -> Multiply:
        vectors = self.points.take(rows).combine(self.backend.array(weights))
        return lambda _, strip: strip.project(vectors)


class CachedGram(StripGram):
    """Rows of entries, cached by segment, since a class pair needs a row against two classes only.

    Most rows change once, to a bound. So a cheap row is cached only if it is expected to change
    again, or on its second request.
    """

    def _set_up(self) -> None:
        super()._set_up()
        vars(self).pop("_caches", None)
        always = self.is_restricted or self.kernel.entry_nanoseconds > ALWAYS_CACHE_NANOSECONDS
        self._expected = np.full(len(self.points), always)
        row_bytes = len(self.points) * (self.backend.host_real.itemsize if self.is_precise else 4)
        # The rest of the budget is for blocks, and for a restricted problem.
        capacity = self.budget.allow(len(self.points) * row_bytes, 3 / 4) // row_bytes
        self._capacity = capacity if 2 * capacity >= self.working_set_size else 0  # Fewer are never hit.
        self._cache_bytes = self._capacity * row_bytes

    def expect(self, layouts: HostArray, positions: HostArray, likely: HostArray) -> None:
        self._expected[self.layouts.rows_at(layouts, positions)[likely]] = True

    def expect_all(self) -> None:
        self._expected[:] = True

    @property
    def _held_bytes(self) -> int:
        return self._cache_bytes

    @cached_property
    def _caches(self) -> list[RowCache]:
        shape = len(self.points), self._capacity
        return [RowCache(self.backend, *shape, strips, self.points.dtype) for strips in self._strips]

    def _prepare(self, segment: int, rows: HostArray, weights: HostArray) -> Multiply:
        backend, cache, dtype = self.backend, self._caches[segment], self.points.dtype
        hits, slots, misses = cache.plan(rows, self._expected[rows])
        slots, hit_weights = backend.array(slots), backend.array(weights.take(hits, axis=1), dtype)
        tiles = [
            (rows[run[part]], backend.array(weights.take(run[part], axis=1), dtype), first, part)
            for run, first in misses
            for part in spans(len(run), backend.tile_entries // self._strips[segment][0].stop)
        ]

        def multiply(number: int, strip: Points) -> Array:
            table, out = cache.tables[number], backend.zeros((len(weights), len(strip)))
            if hits.size:
                backend.add_weighted_rows(hit_weights, table, slots, out)
            for tile_rows, tile_weights, first, part in tiles:
                backend.stop_if_abandoned()
                if first is None:
                    tile = backend.empty((len(tile_rows), len(strip)), dtype)
                else:
                    tile = table[first + part.start : first + part.stop, :]
                self.kernel.fill(self.points.take(tile_rows), strip, tile)
                backend.add_weighted_rows(tile_weights, tile, None, out)
            return out

        return multiply
