"""The cosine kernel, which is the linear one on rows of length 1."""

from itertools import pairwise
from typing import Any

import numpy as np

from svm_xp.backends import Array, Backend, DType, HostArray, fusable
from svm_xp.backends.sparse_rows import row_sums
from svm_xp.kernels.centring import Centring
from svm_xp.kernels.formulas import Embedding, ProductKernel
from svm_xp.kernels.points import Points, summing_noise


class Directions(Centring):
    """Each row is divided by its largest value first, so that no square overflows or vanishes."""

    def _dense_rows(self, X: Any, rows: HostArray) -> Array:
        return _unit_rows(self.backend, super()._dense_rows(X, rows))

    def _sparse_rows(self, X: Any, rows: HostArray) -> Any:
        matrix = super()._sparse_rows(X, rows)
        counts = np.diff(matrix.indptr)
        largest = np.maximum.reduceat(np.abs(matrix.data), matrix.indptr[:-1][counts > 0])
        matrix.data /= np.where(largest > 0, largest, 1).repeat(counts[counts > 0])
        matrix.data /= np.sqrt(np.maximum(row_sums(matrix, matrix.data**2), 1)).repeat(counts)
        return matrix


class CosineKernel(ProductKernel):
    """`x @ y / (|x| * |y|)`, and 0 if either is all zeros."""

    centring_type = Directions

    def embed(self, X: Any, rows: HostArray, dtype: DType) -> Embedding:
        points, size, _ = super().embed(X, rows, dtype)
        return Embedding(points, size, summing_noise(points))

    def quick_embedding(self, X: Any, rows: HostArray, *, may_round: bool) -> tuple[Embedding, DType] | None:
        """Only for a problem that is one block, and so may not round. `sums` is quickest in full precision."""
        return None if may_round else super().quick_embedding(X, rows, may_round=False)

    def streams_quickly(self, points: Points) -> bool:
        return True

    def own_sums(self, targets: Points, sources: Points, weights: Array, negligible: float) -> Array:
        return self.tiled_sums(targets, sources, weights)

    def tiled_sums(self, targets: Points, sources: Points, weights: Array, edges: list[int] | None = None) -> Array:
        """By way of the sources' weighted sums, unless those are too many to gain from or to hold."""
        backend, parts = self.backend, [slice(*pair) for pair in pairwise(edges or [0, len(sources)])]
        are_few = weights.shape[0] * len(parts) <= min(len(targets), len(sources))
        if (
            targets.dtype != backend.real
            or not are_few
            or weights.shape[0] * self.n_features > 4 * backend.tile_entries
        ):
            return super().tiled_sums(targets, sources, weights, edges)
        return backend.xp.concat([self.sums(targets, sources.span(part), weights[:, part]) for part in parts])


@fusable
def _unit_rows(backend: Backend, own_rows: Array) -> Array:
    xp, rows = backend.xp, backend.array(own_rows, backend.real)
    largest = xp.max(xp.abs(rows), axis=1, keepdims=True)
    rows /= xp.where(largest > 0, largest, 1.0)
    rows /= xp.where(largest > 0, xp.sqrt(xp.vecdot(rows, rows))[:, None], 1.0)
    return rows
