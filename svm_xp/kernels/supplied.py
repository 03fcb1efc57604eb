"""Kernels that the caller supplies, as a matrix or as a function."""

import itertools
import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from svm_xp.backends import Array, Backend, DType, HostArray, is_device_array, to_host
from svm_xp.kernels.formulas import Embedding, Kernel
from svm_xp.kernels.points import IndexPoints
from svm_xp.runtime import threads
from svm_xp.runtime.spans import spans

# `K[i, j] - K[j, i]` as a share of the largest entry. The first is float64's rounding, and is ignored. Up to the
# second, as from float32, the solver treats it as an error of the entries. Beyond, the matrix is no kernel.
NEGLIGIBLE_ASYMMETRY, MAX_ASYMMETRY = 1e-14, 1e-4
THIN_PART = slice(None, None, 16)
LEAST_PART = 128  # Rows. On fewer, a call's own overhead may count.


class PrecomputedKernel(Kernel):
    """Left points are rows of a matrix of kernel values, and right points are its columns."""

    may_use_float32 = False  # Nothing is known of the entries' range.

    def __init__(self, backend: Backend, matrix: Array = None, name: str = "X", *, is_symmetric: bool = False) -> None:
        """`matrix` is the square one of a fit. Unless it is known to be symmetric, that is checked."""
        self.backend, self._size, self.entry_nanoseconds = backend, None, 4 * backend.costs.scan
        if matrix is None:
            return
        self._size = np.sqrt(np.abs(to_host(backend.xp.linalg.diagonal(matrix)).astype(np.float64)))
        asymmetry, largest = (0.0, 0.0) if is_symmetric else checked_asymmetry(matrix, backend, name)
        if asymmetry > NEGLIGIBLE_ASYMMETRY:
            self.entry_error, self._size = asymmetry, np.full_like(self._size, math.sqrt(largest))

    def embed(self, X: Any, rows: HostArray, dtype: DType) -> Embedding:
        # The diagonal bounds the other entries of a positive definite kernel.
        size = np.ones(len(rows)) if self._size is None else self._size[rows]
        return Embedding(IndexPoints(X, rows, dtype), size, size)

    def fill(self, left: IndexPoints, right: IndexPoints, out: Array) -> None:
        self.backend.submatrix_into(left.source, left.rows, right.rows, out)


class CallableKernel(Kernel):
    """`function(A, B)` on tiles of the caller's own samples, by one thread at a time."""

    may_use_float32 = False

    def __init__(self, backend: Backend, function: Callable[..., Any], *, training: bool):
        self.backend, self.function, self.training, self.lock = backend, function, training, threading.Lock()
        self.name, self.entry_nanoseconds = f"The matrix from kernel={function!r}", 17 * backend.costs.entry[0]

    def embed(self, X: Any, rows: HostArray, dtype: DType) -> Embedding:
        points, size = IndexPoints(X, rows, dtype), np.ones(len(rows))
        if self.training:
            for part in _mixed_parts(len(rows), LEAST_PART):
                own = points.take(part)
                block = self.entries(own, own)
                checked_asymmetry(block, self.backend, self.name)
                size[part] = np.sqrt(np.abs(to_host(block).diagonal()))
        return Embedding(points, size, size)

    def fill(self, left: IndexPoints, right: IndexPoints, out: Array) -> None:
        with self.lock, threads.lent_to_blas():
            entries = self.function(left.samples, right.samples)
        entries = entries.toarray() if hasattr(entries, "toarray") else entries
        entries = entries if is_device_array(entries) else np.asarray(entries, dtype=np.float64)
        if tuple(entries.shape) != tuple(out.shape):
            raise ValueError(
                f"kernel={self.function!r} returned shape {tuple(entries.shape)} for {len(left)} and "
                f"{len(right)} rows. It must return a value for each pair: shape {tuple(out.shape)}."
            )
        out[...] = self.backend.array(entries, out.dtype)
        if not to_host(self.backend.finite_flags(out)).all():
            values = to_host(out)
            i, j = np.argwhere(~np.isfinite(values))[0]
            raise ValueError(
                f"kernel={self.function!r} returned {'NaN' if np.isnan(values[i, j]) else 'infinity'} for row "
                f"{left.rows[i]} of X and {f'row {right.rows[j]}' if self.training else 'a support vector'}, which "
                "is not finite. Make it return a finite number for every pair, or drop such rows."
            )

    def tabulate(self, X: Any, rows: HostArray, expired: Callable[[], bool]) -> tuple[Kernel, Array, HostArray] | None:
        """A kernel that reads the Gram matrix, that matrix, and each row's place in it. None if time runs out.

        No value is asked for twice. Half are mirrored, if the function proves symmetric on the diagonal's tiles and on
        one more pair.
        """
        backend = self.backend
        # Even a small matrix is cut in four each way, which lets symmetry save a third of its values.
        parts = _mixed_parts(len(rows), min(max(-(-len(rows) // 4), LEAST_PART), math.isqrt(backend.tile_entries)))
        if len(parts) > 1:  # The first two parts meet both ways, so one of them is made thin.
            parts[:1] = parts[0][THIN_PART], np.delete(parts[0], THIN_PART)
        points = [IndexPoints(X, rows[part], backend.real) for part in parts]
        edges = np.cumulative_sum([len(part) for part in parts], include_initial=True).tolist()
        place = [slice(*pair) for pair in itertools.pairwise(edges)]
        matrix, is_symmetric = backend.empty((len(rows), len(rows)), backend.real), True
        for i, j in sorted(itertools.combinations_with_replacement(range(len(parts)), 2), key=lambda t: t[1] - t[0]):
            if expired():
                return None
            tile = self.entries(points[i], points[j])
            is_tested = i == j or (i, j) == (0, 1) or not is_symmetric
            opposite = self.entries(points[j], points[i]) if is_tested and i != j else tile
            matrix[place[j], place[i]] = opposite if is_tested else tile.T
            matrix[place[i], place[j]] = tile
            if is_tested and is_symmetric:
                difference, largest = _compare(tile, opposite.T, backend)
                is_symmetric = difference <= NEGLIGIBLE_ASYMMETRY * largest
        reader = PrecomputedKernel(backend, matrix, self.name, is_symmetric=is_symmetric)
        return reader, matrix, np.argsort(np.concatenate(parts))


def checked_asymmetry(matrix: Array, backend: Backend, name: str) -> tuple[float, float]:
    """The largest `K[i, j] - K[j, i]` as a share of the largest entry, and that entry."""

    def compare_rows(rows: slice) -> HostArray:
        pairs = ((matrix[rows, columns], matrix[columns, rows].T) for columns in parts if columns.start <= rows.start)
        return np.max([_compare(*pair, backend) for pair in pairs], axis=0)

    parts = spans(matrix.shape[0], math.isqrt(backend.tile_entries) // 4)
    difference, largest = np.max(backend.map(compare_rows, parts[::-1]), axis=0).tolist()
    if difference > MAX_ASYMMETRY * largest:
        raise ValueError(
            f"{name} is not symmetric: K[i, j] and K[j, i] differ by up to {difference:.3g}, among values up to "
            f"{largest:.3g}. A kernel must be symmetric, and each value must depend on its two samples alone. "
            "Use (K + K.T) / 2."
        )
    return difference / (largest or 1), largest


def _compare(tile: Array, other: Array, backend: Backend) -> tuple[float, float]:
    """The largest difference between two tiles, and the largest entry of the first."""
    xp, tile = backend.xp, backend.array(tile, backend.real)
    difference = tile - backend.array(other, backend.real)
    return tuple(to_host(xp.stack([xp.max(xp.abs(difference)), xp.max(xp.abs(tile))])).tolist())


def _mixed_parts(n_rows: int, longest: int) -> list[HostArray]:
    """Each is a sample of all the rows, so that a test within parts also covers pairs from far apart."""
    count = -(-n_rows // longest)
    return [np.arange(first, n_rows, count) for first in range(count)]
