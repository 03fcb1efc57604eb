"""NumPy with the compiled primitives."""

import math
from functools import cached_property
from importlib import import_module
from typing import Any

import numpy as np

from svm_xp.backends import costs
from svm_xp.backends.cpu import CpuBackend
from svm_xp.backends.formula import Distance
from svm_xp.backends.portable.backend import Array, HostArray
from svm_xp.backends.portable.smo import Blocks, LazyBlocks, curvature_floors
from svm_xp.backends.sparse_rows import SparseRows


class CompiledCpuBackend(CpuBackend):
    costs = costs.NUMBA
    fused_shape = 64, 512  # Beyond, BLAS is quicker, or a panel of targets outgrows the CPU's caches.

    @cached_property
    def loops(self) -> Any:
        """Numba takes a while to import, so that waits for the first use."""
        return import_module("svm_xp.backends.numba.loops")

    def products_above(self, left: Array, right: Array, least: Array, most: int) -> Array | None:
        places = np.empty(most, np.int64)
        count = self.loops.list_products_above(left, right, least[:, 0].copy(), places)
        return places[:count] if count >= 0 else None

    @property
    def bit_nanoseconds(self) -> float:  # type: ignore[override]
        return self.loops.BIT_NANOSECONDS

    @property
    def integer_lanes(self) -> int:
        return self.loops.LANES

    def integer_products_into(
        self, left: Array, left_terms: Array, right: Array, right_terms: Array, out: Array
    ) -> None:
        is_tiny = min(out.shape) < self.loops.COLUMNS
        multiply = super().integer_products_into if is_tiny else self.loops.integer_products_into
        multiply(left, left_terms, right, right_terms, out)

    def bit_products_into(
        self, left: Array, left_offsets: Array, right: Array, right_offsets: Array, out: Array
    ) -> None:
        self.loops.bit_products_into(left, left_offsets, right, right_offsets, out)

    def apply(self, name: str, tile: Array) -> None:
        if name == "exp":
            self.loops.exp_in_place(tile.reshape(-1, copy=False))
        else:
            super().apply(name, tile)

    def power(self, tile: Array, degree: int) -> None:
        self.loops.power_in_place(tile.reshape(-1, copy=False), degree)

    def tanimoto(self, tile: Array, left_offsets: Array, right_offsets: Array) -> None:
        for block in np.ndindex(tile.shape[:-2]):
            offsets = np.ascontiguousarray(left_offsets[block]), np.ascontiguousarray(right_offsets[block])
            self.loops.tanimoto_in_place(tile[block], *offsets)

    def submatrix_into(self, matrix: Array, rows: HostArray, columns: HostArray, out: Array) -> None:
        if matrix.dtype != out.dtype or not matrix.flags.c_contiguous:  # Each other form would be compiled anew.
            return super().submatrix_into(matrix, rows, columns, out)
        rows, columns = (np.ascontiguousarray(side, np.int64) for side in (rows, columns))
        self.loops.submatrix_into(matrix, rows, columns, columns.argsort(), out)

    def add_weighted_rows(self, weights: Array, table: Array, rows: Array, out: Array) -> None:
        rows = np.arange(len(table)) if rows is None else rows
        self.loops.add_weighted_rows(np.ascontiguousarray(weights), table, rows, out)

    def distances_into(self, left: Array, right: Array, distance: Distance, out: Array) -> None:
        sides = np.ascontiguousarray(left), np.ascontiguousarray(right)
        self.loops.distances_into(*sides, distance is Distance.SQUARED, distance is Distance.CHI2, out)

    def sparse_product_into(self, left: SparseRows, right: SparseRows, out: Array) -> None:
        self._compare_sparse(left, right, out, is_overlap=False)

    def sparse_overlap_into(self, left: SparseRows, right: SparseRows, out: Array) -> None:
        self._compare_sparse(left, right, out, is_overlap=True)

    def _compare_sparse(self, left: SparseRows, right: SparseRows, out: Array, *, is_overlap: bool) -> None:
        parts = [(m.data, m.indices, m.indptr, offsets, rows) for m, offsets, rows, _ in (left, right)]
        self.loops.sparse_product_into(*parts, max(left.matrix.shape[1], right.matrix.shape[1]), is_overlap, out)

    def fused_sums(self, targets: Any, sources: Any, weights: Array, degree: int | None, negligible: float) -> Array:
        (left, n_columns), (right, _) = self._as_rows(sources), self._as_rows(targets)
        far = -2 * math.log(negligible) if negligible and degree is None else math.inf
        out = np.zeros((len(weights), len(right.rows)))
        weights = np.ascontiguousarray(weights, left.values.dtype)
        self.loops.add_kernel_sums(left, weights, right, n_columns, -1 if degree is None else degree, far, out)
        return out

    def _as_rows(self, side: Any) -> tuple[Any, int]:
        if isinstance(side, SparseRows):
            matrix, rows = side.matrix, np.ascontiguousarray(side.rows)
            return self.loops.Rows(matrix.data, matrix.indices, matrix.indptr, 0, side.offsets, rows), matrix.shape[1]
        height, stride = side.shape
        layout = np.arange(stride - 2, dtype=np.int32), np.zeros(0, np.int64), stride
        return self.loops.Rows(side.reshape(-1), *layout, side[:, -2].copy(), np.arange(height)), stride - 2

    def smo(self, blocks: Blocks) -> tuple[Array, Array]:
        gram, gradient, beta, *rest = blocks
        beta, steps = beta.copy(), np.zeros(len(beta), np.int64)
        size, dtype, lazy = beta.shape[1], gradient.dtype, None
        if isinstance(gram, LazyBlocks):
            points, n_columns = self._as_rows(gram.points)
            room = np.zeros((n_columns + 2) * size, dtype), np.empty(size, np.int64), np.empty(size, dtype)
            lazy = self.loops.LazyRows(points, n_columns, -1 if gram.degree is None else gram.degree, *room)
            gram = np.empty((1, size, size), dtype)
        eps, tiny = map(dtype.type, curvature_floors(np, dtype))
        self.loops.smo(gram, lazy, gradient.copy(), beta, *rest, eps, tiny, steps)
        return beta, steps
