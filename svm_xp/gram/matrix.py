"""The Gram operator for a whole matrix in memory, whose rows are summed where they lie."""

import numpy as np

from svm_xp.backends import Array, HostArray
from svm_xp.gram.blocks import build_blocks
from svm_xp.gram.index_map import IndexMap, sum_by_row
from svm_xp.gram.operator import Gram
from svm_xp.gram.plan import Plan
from svm_xp.gram.source import Source
from svm_xp.kernels.formulas import Embedding
from svm_xp.kernels.points import IndexPoints
from svm_xp.kernels.supplied import PrecomputedKernel
from svm_xp.runtime.budget import Budget
from svm_xp.runtime.spans import spans


class MatrixGram(Gram):
    """It serves one class range, from the caller's precomputed matrix or else from one that it computes."""

    def __init__(self, source: Source, embedding: Embedding, index: IndexMap, budget: Budget, plan: Plan) -> None:
        super().__init__(source, embedding, index, budget, plan)
        self._reader, self._stored = PrecomputedKernel(self.backend), self.points
        if not isinstance(self.kernel, PrecomputedKernel):
            rows = self.backend.array(np.arange(len(self.points))[None])
            matrix = build_blocks(self.kernel, self.points, rows, rows)[0, ...]
            self._stored = IndexPoints(matrix, np.arange(len(self.points)), matrix.dtype)
            self.held_bytes = len(self.points) * self.row_bytes

    def free_memory(self) -> None:
        del self._stored

    def blocks(self, views: HostArray, positions: Array) -> Array:
        rows = self.backend.take(self._device_rows[0, :], positions)
        return build_blocks(self._reader, self._stored, rows, rows)

    def product(self, views: HostArray, positions: HostArray, changes: HostArray) -> Array:
        backend, matrix, places = self.backend, self._stored.source, self._stored.rows[self.index.rows[0]]
        changed, weights = sum_by_row(places[positions], changes)

        def multiply(part: slice) -> Array:
            out = backend.zeros((len(views), matrix.shape[1]))
            rows = backend.array(np.ascontiguousarray(changed[part]))
            backend.add_weighted_rows(backend.array(weights[:, part], matrix.dtype), matrix, rows, out)
            return out

        parts = spans(len(changed), len(changed), backend.n_threads) if len(changed) else [slice(0, 0)]
        return backend.xp.take(sum(backend.map(multiply, parts)), backend.array(places), axis=1)
