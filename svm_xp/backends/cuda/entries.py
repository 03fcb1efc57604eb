"""The GPU's `Gatherer`: one launch of the kernel for dense points, for sparse points or for a stored matrix."""

from collections.abc import Callable
from typing import Any

import cupy

from svm_xp.backends.cuda import dense_entries, sparse_entries, stored_entries
from svm_xp.backends.cuda.gathering import NO_TABLE, THREADS
from svm_xp.backends.formula import Chosen, Formula
from svm_xp.backends.sparse_rows import SparseRows


class CudaGatherer:
    def __init__(self, upload: Callable[[Any], Any]) -> None:
        self.upload = upload

    def entries_into(self, formula: Formula | None, sources: Chosen, targets: Chosen, out: Any) -> None:
        self._launch(formula, sources, targets, None, out)

    def sums(self, formula: Formula | None, sources: Chosen, targets: Chosen, weights: Any) -> Any:
        data, rows = targets
        n_rows = len(data.rows) if isinstance(data, SparseRows) else data.shape[formula is None]
        shape = len(weights), n_rows if rows is None else rows.shape[1]
        if not weights.size:
            return cupy.zeros(shape)
        self._launch(formula, sources, targets, cupy.ascontiguousarray(weights), out := cupy.empty(shape))
        return out

    def _launch(self, formula: Formula | None, sources: Chosen, targets: Chosen, weights: Any, out: Any) -> None:
        is_sum, n_targets, left, right = weights is not None, out.shape[-1], sources.data, targets.data
        n_sources, results = (weights.shape[1], (weights, out)) if is_sum else (out.shape[1], (out,))
        data: tuple[Any, ...]
        if formula is None:
            kernel, tile = stored_entries.kernels_for(left.dtype.type)[is_sum], (1, THREADS if is_sum else n_targets)
            data = left, left.shape[1]
        elif isinstance(left, SparseRows):
            kernel = sparse_entries.kernel_for(formula.function, formula.distance, left.on_device[0].dtype.type, is_sum)
            tile, results = (sparse_entries.SOURCES, sparse_entries.TARGETS), (results[0], out)
            data = *left.on_device, *right.on_device, formula.degree
        else:
            kernel = dense_entries.kernels_for(formula.function, formula.distance, left.dtype.type)[is_sum]
            tile = dense_entries.SOURCES, dense_entries.TARGETS
            data = cupy.ascontiguousarray(left), cupy.ascontiguousarray(right), left.shape[-1], formula.degree
        n_blocks = len(out) * (1 if is_sum else -(-n_sources // tile[0])) * -(-n_targets // max(tile[1], 1))
        kernel(n_blocks, THREADS, *data, *self._table(sources), n_sources, *self._table(targets), n_targets, *results)

    def _table(self, side: Chosen) -> tuple[Any, int]:
        """A table of rows and its stride, which is 0 if all the problems share one row of it."""
        table = side.rows
        if isinstance(side.data, SparseRows):
            own = self.upload(side.data.rows)
            table = own[None] if table is None else own[table]
        if table is None:
            return cupy.empty(0, "int64"), NO_TABLE
        return cupy.ascontiguousarray(table), table.shape[1] if len(table) > 1 else 0
