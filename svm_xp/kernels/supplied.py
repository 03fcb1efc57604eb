"""Kernels that the caller supplies, as a matrix or as a function."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp

from svm_xp.backends import Array, Backend, DType, HostArray, to_host
from svm_xp.kernels.formulas import Embedding, Kernel
from svm_xp.kernels.points import IndexPoints, spans


class SuppliedKernel(Kernel):
    """Nothing is known of the entries' range or rounding, so they stay in full precision."""

    may_use_float32 = False

    def __init__(self, backend: Backend, *, training: bool) -> None:
        self.backend, self.training = backend, training

    def embed(self, X: Any, rows: HostArray, dtype: DType) -> Embedding:
        points = IndexPoints(X, rows, dtype)
        size = np.ones(len(rows))
        if self.training:  # The diagonal bounds the other entries of a positive definite kernel.
            for part in spans(len(rows), 128):
                block = to_host(self.entries(points.span(part), points.span(part)))
                size[part] = np.sqrt(np.abs(block.diagonal()))
        return Embedding(points, size, size)


class PrecomputedKernel(SuppliedKernel):
    """Left points are rows of a matrix of kernel values, and right points are its columns."""

    entry_nanoseconds = 4.0

    def fill(self, left: IndexPoints, right: IndexPoints, out: Array) -> None:
        backend = self.backend
        entries = backend.pick(left.source, backend.array(left.rows[:, None]), backend.array(right.rows[None, :]))
        out[...] = backend.array(entries, out.dtype)


class CallableKernel(SuppliedKernel):
    """`function(A, B)` on tiles, in the library of the caller's arrays, by one thread at a time."""

    entry_nanoseconds = 10.0

    def __init__(self, backend: Backend, home: Backend, function: Callable[..., Any], *, training: bool):
        super().__init__(backend, training=training)
        self.home, self.function, self.lock = home, function, threading.Lock()

    def fill(self, left: IndexPoints, right: IndexPoints, out: Array) -> None:
        with self.lock:
            entries = self.function(self._own_rows(left), self._own_rows(right))
        if hasattr(entries, "toarray"):
            entries = entries.toarray()
        if isinstance(entries, list | tuple | np.matrix) or not hasattr(entries, "device"):
            entries = np.asarray(entries, dtype=np.float64)
        if tuple(entries.shape) != tuple(out.shape):
            raise ValueError(
                f"kernel={self.function!r} returned shape {tuple(entries.shape)} for {len(left)} and "
                f"{len(right)} rows. It must return a value for each pair: shape {tuple(out.shape)}."
            )
        out[...] = self.backend.array(entries, out.dtype)

    def _own_rows(self, points: IndexPoints) -> Any:
        source = points.source
        if isinstance(source, list):
            return [source[row] for row in points.rows]
        if sp.issparse(source):
            return self.home.sparse_matrix(source[points.rows])
        return self.home.array(self.backend.take(source, points.rows))
