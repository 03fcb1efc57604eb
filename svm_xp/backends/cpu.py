"""NumPy on threads."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
from scipy.spatial.distance import cdist

from svm_xp.backends.formula import Distance
from svm_xp.backends.portable.backend import CACHED_ENTRIES, Array, AssigningBackend, DType, Item, Result, to_host
from svm_xp.backends.sparse_rows import SparseRows
from svm_xp.runtime import blas, threads
from svm_xp.runtime.spans import spans


class CpuBackend(AssigningBackend):
    bit_nanoseconds = 0.015

    def __init__(self) -> None:
        super().__init__(np, "cpu")

    @contextmanager
    def running(self, n_threads: int | None) -> Iterator[None]:
        with np.errstate(all="ignore"), nullcontext() if n_threads == 0 else threads.team_of(n_threads):
            yield

    @property
    def n_threads(self) -> int:
        return threads.current_team.get().size

    @property
    def n_own_threads(self) -> int:
        return -(-self.n_threads // threads.current_team.get().jobs_at_once)

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return threads.current_team.get().map(function, items)

    def map_jobs(self, function: Callable[[Item], Result], items: Sequence[Item], at_once: int) -> list[Result]:
        return threads.current_team.get().map_jobs(function, items, at_once)

    def stop_if_abandoned(self) -> None:
        threads.stop_if_abandoned()

    def fair_share(self) -> float:
        # A call on a share of the cores is likely to have neighbours on the rest.
        n_calls = max(threads.n_cores() / self.n_threads, len(blas.PROCESS_LIMIT.holders), 1)
        return super().fair_share() / n_calls

    def array(self, values: Array, dtype: DType = None) -> Array:
        return np.asarray(to_host(values), dtype=dtype)

    def take(self, array: Array, rows: Array) -> Array:
        # `take` is faster than indexing, but would first copy a strided array whole.
        return array.take(rows, axis=0) if array.flags.c_contiguous else array[rows]

    def pick(self, matrix: Array, rows: Array, columns: Array) -> Array:
        # One flat index is two to three times as fast as a pair.
        return matrix.take(rows * matrix.shape[1] + columns) if matrix.flags.c_contiguous else matrix[rows, columns]

    def put(self, matrix: Array, rows: Array, columns: Array, values: Array) -> Array:
        flat = matrix.reshape(-1)
        flat[rows * matrix.shape[1] + columns] = values
        return flat.reshape(matrix.shape)

    def top_k(self, scores: Array, k: int) -> Array:
        return scores.argpartition(-k, axis=1)[:, -k:]

    def distances_into(self, left: Array, right: Array, distance: Distance, out: Array) -> None:
        if distance is not Distance.CHI2:
            out[...] = cdist(left, right, distance.value)
            return
        for rows in spans(len(left), CACHED_ENTRIES // right.size):
            for columns in spans(len(right), CACHED_ENTRIES // right.shape[1]):
                out[rows, columns] = distance.terms(left[rows, None], right[columns], np).sum(axis=2)

    def sparse_product_into(self, left: SparseRows, right: SparseRows, out: Array) -> None:
        """A few rows against most of a matrix, as in predicting them, are quickest made dense."""
        matrix = right.matrix
        if len(left.rows) * matrix.shape[1] > 2 * self.tile_entries or 2 * len(right.rows) < matrix.shape[0]:
            return super().sparse_product_into(left, right, out)
        products = (matrix @ left.own_matrix().toarray().T)[right.rows]
        out[...] = products.T + left.own_offsets()[:, None] + right.own_offsets()
