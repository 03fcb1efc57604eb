"""The Gram operator for problems so small that each is its own working set."""

from itertools import pairwise

import numpy as np

from svm_xp.backends import Array, HostArray
from svm_xp.gram.blocks import LEAST_TILE_SIDE, build_blocks
from svm_xp.gram.index_map import IndexMap
from svm_xp.gram.operator import Gram
from svm_xp.gram.plan import Plan
from svm_xp.gram.source import Source
from svm_xp.kernels.formulas import Embedding
from svm_xp.runtime.budget import Budget
from svm_xp.runtime.spans import spans


class WholeGram(Gram):
    """It holds each class range's own block, which all views share, and each view's cross block.

    A view is one range, or that range twice (regression), or the ranges of a pair of classes.
    """

    reads_changes = False
    # A view and its block, which the next problem may need too: those on one view, such as folds, come in a row.
    _last_joined: tuple[int, Array] = -1, None

    def __init__(self, source: Source, embedding: Embedding, index: IndexMap, budget: Budget, plan: Plan) -> None:
        super().__init__(source, embedding, index, budget, plan)
        if len(index.range_rows) == 1 and index.width <= LEAST_TILE_SIDE:  # One tile, whose points need no copy.
            self._own_blocks = self.kernel.entries(self.points, self.points)[None, ...]
        else:
            rows = self.backend.array(index.range_rows)
            self._own_blocks = build_blocks(self.kernel, self.points, rows, rows)
        self._cross_blocks = self._own_blocks
        if index.ranges.shape[1] > index.copies:
            left, right = (self.backend.array(index.range_rows[side]) for side in index.ranges.T)
            self._cross_blocks = build_blocks(self.kernel, self.points, left, right)

    def free_memory(self) -> None:
        self._own_blocks, self._cross_blocks, self._last_joined = None, None, (-1, None)

    def blocks(self, views: HostArray, positions: Array) -> Array:
        if self.index.width == self.n_variables:  # One range.
            return self._pick(self._own_blocks, views)
        if (views != views[0]).any():
            return self._joined(views)
        view, block = self._last_joined
        if view != views[0]:
            self._last_joined = view, block = int(views[0]), self._joined(views[:1])
        return self._pick(block, 0 * views)

    def product(self, views: HostArray, positions: Array, changes: Array) -> Array:
        backend, xp, width = self.backend, self.backend.xp, self.index.width
        changes = backend.array(changes[:, None, :], self.points.dtype)
        if width == self.n_variables:
            return xp.astype(changes[:, 0, :] @ self._own_blocks[0, ...], backend.real, copy=False)
        if self.index.copies == 2:
            product = (changes[:, 0, :width] + changes[:, 0, width:]) @ self._own_blocks[0, ...]
            return xp.astype(xp.concat([product, product], axis=1), backend.real, copy=False)

        # Split by view if that makes fewer parts than splitting by tile. A view's block is then read only once.
        edges = [0, *(np.flatnonzero(np.diff(views)) + 1).tolist(), len(views)]
        parts = spans(len(views), backend.tile_entries // self.n_variables**2)
        by_view = len(edges) <= len(parts)

        def multiply(part: slice) -> Array:
            first, second, cross = self._quarters(views[part][:1] if by_view else views[part])
            own = xp.reshape(changes[part, ...], (first.shape[0], -1, 2 * width))
            left, right = own[..., :width], own[..., width:]
            product = xp.concat([left @ first + right @ cross.mT, left @ cross + right @ second], axis=2)
            return xp.reshape(product, (-1, 2 * width))

        products = backend.map(multiply, [slice(*pair) for pair in pairwise(edges)] if by_view else parts)
        return xp.astype(xp.concat(products), backend.real, copy=False)

    def _joined(self, views: HostArray) -> Array:
        width, (first, second, cross) = self.index.width, self._quarters(views)
        out = self.backend.empty((len(views), 2 * width, 2 * width), first.dtype)
        out[:, :width, :width], out[:, :width, width:] = first, cross
        out[:, width:, :width], out[:, width:, width:] = cross.mT, second
        return out

    def _quarters(self, views: HostArray) -> tuple[Array, Array, Array]:
        first, second = (self._pick(self._own_blocks, side) for side in self.index.ranges[views].T)
        return first, second, self._pick(self._cross_blocks, views)

    def _pick(self, blocks: Array, chosen: HostArray) -> Array:
        """`blocks[chosen]`, without a copy where they are in a row."""
        first, count = int(chosen[0]), len(chosen)
        in_a_row = count == 1 or chosen.tolist() == list(range(first, first + count))
        return blocks[first : first + count, ...] if in_a_row else self.backend.take(blocks, chosen)
