"""Three ways to serve a Gram matrix, and the choice between them."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from svm_xp.backends import Array, Backend, HostArray
from svm_xp.kernels.formulas import Embedding, Kernel, LinearKernel
from svm_xp.kernels.gram import Gram, Layouts, Source, overflow_error, sum_by_row
from svm_xp.kernels.blocks import build_blocks
from svm_xp.kernels.budget import Budget
from svm_xp.kernels.points import spans
from svm_xp.kernels.row_cache import Plan, RowCache

T = {"hint": 1, "whole": 1024, "wholeM": 500, "qdiv": 12, "eager": 3.0, "qmin": 64, "qmax": 2048, "subq": 1, "subwhole": 3000}


def holds_whole(kernel: Kernel, n_variables: int, n_layouts: int, budget: Budget) -> bool:
    """Whether problems are so small that rounds would cost more than all of their entries."""
    limit = (T["whole"] if n_layouts <= 3 else T["wholeM"]) if kernel.stacked_width else kernel.backend.max_working_set
    wanted = 8 * n_variables**2
    return n_variables <= limit and budget.allow(wanted, 1 / 2) == wanted


def make_gram(source: Source, layouts: Layouts, budget: Budget, *, whole: bool) -> Gram:
    """The cheapest operator, in float32 where that is safe and saves more than its check costs."""
    kernel, backend = source.kernel, source.kernel.backend
    operator = WholeGram if whole else _large_operator(kernel, layouts)
    is_small = whole and layouts.rows.size * layouts.width * kernel.entry_nanoseconds < 2e6
    precise = is_small or operator is LinearGram or not kernel.may_use_float32
    embedding = source.embed(backend.real if precise else backend.xp.float32)
    if not embedding.size.max() < np.finfo(backend.host_real).max ** 0.48:
        raise overflow_error()
    if not (precise or embedding.suits_float32()):
        embedding = source.embed(backend.real)
    return operator(source, embedding, layouts, budget)


def restrict(gram: Gram, positions: HostArray) -> Gram:
    """The operator for some of the variables of a Gram operator's only layout."""
    rows, budget = gram.layouts.rows[0, positions], gram.budget.less(gram.held_bytes)
    layouts = Layouts(np.array([0, len(rows)]), np.zeros((1, 1), int))
    whole = len(rows) <= T["subwhole"] and budget.allow(8 * len(rows) ** 2) == 8 * len(rows) ** 2
    operator = WholeGram if whole else type(gram)
    sub = operator(gram.source.take(rows), gram.embedding.take(rows), layouts, budget)
    if not whole:
        sub.working_set_size = min(gram.working_set_size, max(256, (len(rows) - 1) // T["subq"] // 8 * 8))
        sub.eager = True
    return sub


def _large_operator(kernel: Kernel, layouts: Layouts) -> type[Gram]:
    few_features = isinstance(kernel, LinearKernel) and layouts.width > 10 * kernel.frame.width
    return LinearGram if few_features else CachedGram


class WholeGram(Gram):
    """Every entry of every layout, for problems that are their own working set."""

    def __init__(self, source: Source, embedding: Embedding, layouts: Layouts, budget: Budget) -> None:
        super().__init__(source, embedding, layouts, budget)
        self.working_set_size = self.n_variables
        self._forget_entries()

    @property
    def held_bytes(self) -> int:
        return 8 * len(self.layouts.segment_rows) * self.layouts.width**2

    def block(self, layouts: HostArray, positions: Array) -> Array:
        if self.layouts.segments.shape[1] == 1:
            return self._pick(self._own_blocks, layouts)
        width, (first, second, cross) = self.layouts.width, self._quarters(layouts)
        out = self.backend.empty((len(layouts), 2 * width, 2 * width), first.dtype)
        out[:, :width, :width], out[:, :width, width:] = first, cross
        out[:, width:, :width], out[:, width:, width:] = cross.mT, second
        return out

    def product(self, layouts: HostArray, positions: HostArray, changes: HostArray) -> Array:
        backend, xp, width = self.backend, self.backend.xp, self.layouts.width
        changes = backend.array(changes[:, None, :], self.points.dtype)

        def multiply(part: slice) -> Array:
            if width == self.n_variables:
                return changes[part, ...] @ self._pick(self._own_blocks, layouts[part])
            first, second, cross = self._quarters(layouts[part])
            left, right = changes[part, :, :width], changes[part, :, width:]
            return xp.concat([left @ first + right @ cross.mT, left @ cross + right @ second], axis=2)

        products = backend.map(multiply, spans(len(layouts), backend.tile_entries // self.n_variables**2))
        return xp.astype(xp.concat(products)[:, 0, :], backend.real, copy=False)

    def _forget_entries(self) -> None:
        """A segment's own block is computed once for all layouts, and a cross block is mirrored."""
        if True:
            layouts, kernel = self.layouts, self.kernel
            rows = self.backend.array(layouts.segment_rows)
            self._own_blocks = self._cross_blocks = build_blocks(kernel, self.points, rows, rows)
            if layouts.segments.shape[1] > layouts.copies:
                sides = (self.backend.array(layouts.segment_rows[side]) for side in layouts.segments.T)
                self._cross_blocks = build_blocks(kernel, self.points, *sides)

    def _quarters(self, layouts: HostArray) -> tuple[Array, Array, Array]:
        first, second = (self._pick(self._own_blocks, side) for side in self.layouts.segments[layouts].T)
        return first, second, self._pick(self._cross_blocks, layouts)

    def _pick(self, blocks: Array, chosen: HostArray) -> Array:
        """`blocks[chosen]`, without a copy where they are in a row."""
        first, count = int(chosen[0]), len(chosen)
        in_a_row = count == 1 or (chosen[1:] - chosen[:-1] == 1).all()
        return blocks[first : first + count, ...] if in_a_row else self.backend.take(blocks, chosen)


class StripGram(Gram):
    """For problems too large to hold: a product is a task for each strip of each segment."""

    eager = False

    def __init__(self, source: Source, embedding: Embedding, layouts: Layouts, budget: Budget) -> None:
        super().__init__(source, embedding, layouts, budget)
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

    @property
    def held_bytes(self) -> int:
        return self._capacity * self._row_bytes

    @property
    def _row_bytes(self) -> int:
        return len(self.points) * (self.backend.host_real.itemsize if self.is_precise else 4)

    @property
    def _capacity(self) -> int:
        """Half of the budget, which leaves the rest for blocks and for a shrunken problem."""
        capacity = self.budget.allow(len(self.points) * self._row_bytes, 3 / 4) // self._row_bytes
        return capacity if 4 * capacity >= self.working_set_size else 0  # Too few would never be hit.

    @cached_property
    def _caches(self) -> list[RowCache]:
        n_rows, capacity = len(self.points), self._capacity
        return [
            RowCache(self.backend, n_rows, capacity, strips, self.points.dtype)
            for strips in self._strips
        ]

    def expect(self, layouts: HostArray, positions: HostArray, likely: HostArray) -> None:
        if T["hint"]:
            self._wanted[self.layouts.rows[layouts[:, None], positions][likely]] = True

    @cached_property
    def _wanted(self) -> HostArray:
        return np.full(len(self.points), self.eager or self.kernel.entry_nanoseconds > T["eager"])

    def _forget_entries(self) -> None:
        vars(self).pop("_caches", None)

    def _prepare(self, segment: int, rows: HostArray, weights: HostArray) -> Callable[[int, Any], Array]:
        backend, cache, dtype = self.backend, self._caches[segment], self.points.dtype
        plan: Plan = cache.plan(rows, self._wanted[rows])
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
