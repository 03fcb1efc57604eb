"""Three ways to serve a Gram matrix, and the choice between them."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from svm_xp.backends import Array, Backend, HostArray
from svm_xp.kernels.formulas import Kernel, LinearKernel
from svm_xp.kernels.gram import Gram, Layouts, sum_by_row
from svm_xp.kernels.points import spans
from svm_xp.kernels.row_cache import Plan, RowCache

MIN_BUDGET_BYTES = 32 * 2**20  # One block of 1,024 variables in float64, and room to work on it.
T = {"whole": 500, "qdiv": 12, "eager": 3.0, "qmin": 64, "qmax": 2048}


class Budget:
    """The memory for kernel values. The machine is asked only once a fit needs more than a little."""

    def __init__(self, backend: Backend, limit_bytes: float | None) -> None:
        self._backend, self._limit_bytes = backend, limit_bytes

    def allow(self, wanted_bytes: float, share: float = 1.0) -> int:
        """As much of `wanted_bytes` as fits in a `share` of the budget."""
        if wanted_bytes <= share * MIN_BUDGET_BYTES:
            return int(wanted_bytes)
        return int(min(wanted_bytes, share * self._total_bytes))

    @cached_property
    def _total_bytes(self) -> float:
        # A power of two, so that small changes in free memory leave a fit the same to the bit.
        spare = 2 ** max(1, self._backend.spare_bytes()).bit_length() // 2
        limit = spare if self._limit_bytes is None else min(self._limit_bytes, 4 * spare)
        return max(limit, MIN_BUDGET_BYTES)


def holds_whole(kernel: Kernel, n_variables: int, budget: Budget) -> bool:
    """Whether a problem is so small that rounds would cost more than all of its entries."""
    backend = kernel.backend
    limit = T["whole"] if kernel.stacks else backend.max_working_set
    wanted = 8 * n_variables**2
    return n_variables <= limit and budget.allow(wanted, 1 / 2) == wanted


def make_gram(
    kernel: Kernel, X: Any, rows: HostArray, layouts: Layouts, budget: Budget, *, fast: bool
) -> Gram:
    if holds_whole(kernel, layouts.rows.shape[1], budget):
        return WholeGram(kernel, X, rows, layouts, fast=fast)
    if isinstance(kernel, LinearKernel) and layouts.width > 10 * kernel.frame.width:
        return LinearGram(kernel, X, rows, layouts, budget, fast=False)
    return CachedGram(kernel, X, rows, layouts, budget, fast=fast)


class WholeGram(Gram):
    """Every entry of every layout, for problems that are their own working set."""

    def __init__(self, kernel: Kernel, X: Any, rows: HostArray, layouts: Layouts, *, fast: bool) -> None:
        # Float32 must save more than the check that it calls for.
        nanoseconds = layouts.rows.size * layouts.width * kernel.entry_nanoseconds
        super().__init__(kernel, X, rows, layouts, fast=fast and nanoseconds > 2e6)
        self.working_set_size = self.n_variables

    def block(self, layouts: HostArray, positions: Array) -> Array:
        first, count = int(layouts[0]), len(layouts)
        if count == 1 or (layouts[1:] - layouts[:-1] == 1).all():
            return self._matrices[first : first + count, ...]
        return self.backend.take(self._matrices, layouts)

    def product(self, layouts: HostArray, positions: HostArray, changes: HostArray) -> Array:
        backend, xp = self.backend, self.backend.xp
        changes = backend.array(changes[:, None, :], self.points.dtype)

        def multiply(part: slice) -> Array:
            return (changes[part, ...] @ self.block(layouts[part], None))[:, 0, :]

        parts = spans(len(layouts), backend.tile_entries // self.n_variables**2)
        return xp.astype(xp.concat(backend.map(multiply, parts)), backend.real, copy=False)

    @cached_property
    def _matrices(self) -> Array:
        """A segment's own block is computed once for all layouts, and a cross block is mirrored."""
        backend, layouts, width = self.backend, self.layouts, self.layouts.width
        rows = backend.array(layouts.segment_rows)
        own = self.kernel.blocks(self.points, rows, rows)
        if layouts.segments.shape[1] == 1:
            return own
        out = backend.empty((len(layouts.segments), 2 * width, 2 * width), own.dtype)

        def assemble(part: slice) -> None:
            first, second = layouts.segments[part].T
            cross = own
            if layouts.copies == 1:
                cross = self.kernel.blocks(self.points, backend.take(rows, first), backend.take(rows, second))
            out[part, :width, :width], out[part, :width, width:] = backend.take(own, first), cross
            out[part, width:, :width], out[part, width:, width:] = cross.mT, backend.take(own, second)

        backend.map(assemble, spans(out.shape[0], backend.tile_entries // self.n_variables**2))
        return out

    def _forget_entries(self) -> None:
        vars(self).pop("_matrices", None)


class StripGram(Gram):
    """For problems too large to hold: a product is a task for each strip of each segment."""

    def __init__(
        self, kernel: Kernel, X: Any, rows: HostArray, layouts: Layouts, budget: Budget, *, fast: bool
    ) -> None:
        super().__init__(kernel, X, rows, layouts, fast=fast)
        self.budget = budget
        backend = self.backend
        # A block's entries are spent for one round only, so it is kept to a share of the rows.
        size = min(
            max(self.n_variables // layouts.copies // T["qdiv"], T["qmin"]),
            backend.max_working_set,
            T["qmax"],
        )
        affordable = int(
            (budget.allow(8 * backend.n_threads * size**2, 1 / 2) / 8 / backend.n_threads) ** 0.5
        )
        self.working_set_size = min(size, affordable, self.n_variables - 1) // 8 * 8
        lengths = np.diff(layouts.starts).tolist()
        threads = -(-backend.n_threads // len(lengths))
        self._strips = [spans(n, backend.tile_entries // 256, min(threads, 1 + n // 512)) for n in lengths]

    @abstractmethod
    def _prepare(self, segment: int, rows: HostArray, weights: HostArray) -> Callable[[int, Any], Array]:
        """A function of a strip's number and points that gives `weights @ K[rows, strip]`."""

    def product(self, layouts: HostArray, positions: HostArray, changes: HostArray) -> Array:
        backend, xp, copies = self.backend, self.backend.xp, self.layouts.copies
        rows = self.layouts.rows[layouts[:, None], positions]
        segments = self.layouts.segments[layouts, ::copies]
        order = np.argsort(segments, axis=None, kind="stable")
        bounds = np.searchsorted(segments.ravel()[order], np.arange(len(self._strips) + 1))
        sums = backend.zeros((segments.size, self.layouts.width))  # A row for each part, by segment.

        def run(multiply: Callable[[int, Any], Array], segment: int, number: int, strip: slice) -> None:
            points = self.points.span(slice(*self.layouts.starts[segment : segment + 2].tolist())).span(strip)
            sums[int(bounds[segment]) : int(bounds[segment + 1]), strip] = multiply(number, points)

        tasks = []
        for segment in np.flatnonzero(np.diff(bounds)):
            problems = order[bounds[segment] : bounds[segment + 1]] // segments.shape[1]
            changed, weights = sum_by_row(rows[problems], changes[problems])
            if changed.size:
                multiply = self._prepare(segment, changed, weights)
                tasks += [
                    partial(run, multiply, segment, *strip) for strip in enumerate(self._strips[segment])
                ]
        backend.map(lambda task: task(), tasks)
        if sums.shape[0] * copies > 1:
            sums = backend.take(sums, np.argsort(order).repeat(copies))
        return xp.reshape(sums, (len(layouts), self.n_variables))


class LinearGram(StripGram):
    """The linear kernel on few features: `X @ (X[changed].T @ changes)` needs no entries."""

    def _prepare(self, segment: int, rows: HostArray, weights: HostArray) -> Callable[[int, Any], Array]:
        vectors = self.points.take(rows).combine(self.backend.array(weights))
        return lambda _, strip: strip.project(vectors)


class CachedGram(StripGram):
    """Rows of entries, cached by segment, since a class pair needs a row against two classes only."""

    @cached_property
    def _caches(self) -> list[RowCache]:
        n_rows = len(self.points)
        row_bytes = n_rows * (self.backend.host_real.itemsize if self.is_precise else 4)
        block_bytes = 8 * self.working_set_size**2
        capacity = max(0, self.budget.allow(n_rows * row_bytes + block_bytes) - block_bytes) // row_bytes
        eager = self.kernel.entry_nanoseconds > T["eager"]
        return [
            RowCache(self.backend, n_rows, capacity, strips, self.points.dtype, eager=eager)
            for strips in self._strips
        ]

    def _forget_entries(self) -> None:
        vars(self).pop("_caches", None)

    def _prepare(self, segment: int, rows: HostArray, weights: HostArray) -> Callable[[int, Any], Array]:
        backend, cache, dtype = self.backend, self._caches[segment], self.points.dtype
        plan: Plan = cache.plan(rows)
        slots, hit_weights = backend.array(plan.slots), backend.array(weights.take(plan.hits, axis=1), dtype)
        height = backend.tile_entries // self._strips[segment][0].stop
        tiles = [
            (rows[run[part]], backend.array(weights.take(run[part], axis=1), dtype), first, part)
            for run, first in plan.misses
            for part in spans(len(run), height)
        ]

        def multiply(number: int, strip: Any) -> Array:
            table, out = cache.tables[number], backend.zeros((len(weights), len(strip)))
            if plan.hits.size:
                backend.add_weighted_rows(hit_weights, table, slots, out)
            for tile_rows, tile_weights, first, part in tiles:
                if first is None:
                    tile = backend.empty((len(tile_rows), len(strip)), dtype)
                else:
                    tile = table[first + part.start : first + part.stop, :]
                self.kernel.fill(self.points.take(tile_rows), strip, tile)
                backend.add_weighted_rows(tile_weights, tile, None, out)
            return out

        return multiply
