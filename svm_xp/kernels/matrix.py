"""The Gram operator for a whole matrix in memory: the caller's, or one that dear entries come to repay."""

import numpy as np

from svm_xp.backends import Array, HostArray
from svm_xp.kernels.blocks import build_blocks
from svm_xp.kernels.formulas import Kernel
from svm_xp.kernels.gram import sum_by_row
from svm_xp.kernels.points import IndexPoints, Points, spans
from svm_xp.kernels.strips import CachedGram
from svm_xp.kernels.supplied import PrecomputedKernel

# Symmetry makes the matrix cost half its rows. It is computed once this share of them has changed,
# if this share still violates: rounds would then compute most rows, and their blocks as well.
CHANGED_SHARE, VIOLATING_SHARE = 0.1, 0.5
PICKING_NANOSECONDS = 20.0  # From this cost of an entry on, picking it out beats computing half a block.
MAX_WORKING_SET = 1000  # Blocks now cost far more than products.


class MatrixGram(CachedGram):
    """It serves one segment, and caches rows until it has the matrix."""

    def _set_up(self) -> None:
        super()._set_up()
        self._stored: IndexPoints | None = None
        if isinstance(self.kernel, PrecomputedKernel):
            self._adopt(self.points)

    def expect_violators(self, count: int) -> None:
        n_rows = len(self.points)
        if self._stored is not None or self._capacity < n_rows or count < VIOLATING_SHARE * n_rows:
            return
        if CHANGED_SHARE <= self._caches[0].seen.mean() < 1 - VIOLATING_SHARE:
            vars(self).pop("_caches", None)
            rows = self.backend.array(np.arange(n_rows)[None])
            matrix = build_blocks(self.kernel, self.points, rows, rows)[0, ...]
            self._adopt(IndexPoints(matrix, np.arange(n_rows), matrix.dtype))

    def _adopt(self, stored: IndexPoints) -> None:
        self._stored, self.working_set_size = stored, min(self.working_set_size, MAX_WORKING_SET)

    def _served(self) -> tuple[Kernel, Points]:
        if self._stored is None or self.kernel.entry_nanoseconds < PICKING_NANOSECONDS:
            return super()._served()
        return PrecomputedKernel(self.backend), self._stored

    def product(self, layouts: HostArray, positions: HostArray, changes: HostArray) -> Array:
        backend, rows = self.backend, self.layouts.rows[0]
        if self._stored is None:
            return super().product(layouts, positions, changes)
        matrix, places = self._stored.source, self._stored.rows[rows]
        changed, weights = sum_by_row(places[positions], changes)

        shape, n_parts = (len(layouts), matrix.shape[1]), backend.n_threads

        def multiply(number: int) -> Array:
            out, own_rows, own_weights = backend.zeros(shape), changed[number::n_parts], weights[:, number::n_parts]
            for some in spans(len(own_rows), backend.tile_entries // shape[1]):
                some_weights = backend.array(own_weights[:, some], matrix.dtype)
                backend.add_weighted_rows(some_weights, matrix, backend.array(own_rows[some].copy()), out)
            return out

        total = sum(backend.map(multiply, range(n_parts)))
        return backend.xp.take(total, backend.array(places), axis=1)
