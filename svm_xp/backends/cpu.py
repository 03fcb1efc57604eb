"""NumPy on threads, with and without the Numba primitives."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from importlib import import_module
from typing import Any

import numpy as np

from svm_xp.backends import blas, threads
from svm_xp.backends.array_steps import Blocks, curvature_floors
from svm_xp.backends.portable import Array, AssigningBackend, DType, Item, Result, to_host
from svm_xp.backends.sparse_rows import SparseRows


class CpuBackend(AssigningBackend):
    max_block = 4096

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


class CompiledCpuBackend(CpuBackend):
    has_sparse_product = True

    @cached_property
    def loops(self) -> Any:
        """Numba takes a while to import, so that waits for the first use."""
        return import_module("svm_xp.backends.numba_loops")

    def step_seconds(self, size: int) -> float:
        return 1e-7 + 5e-10 * size

    def apply(self, name: str, tile: Array) -> None:
        if name == "exp":
            self.loops.exp_in_place(tile.reshape(-1, copy=False))
        else:
            super().apply(name, tile)

    def power(self, tile: Array, degree: int) -> None:
        self.loops.power_in_place(tile.reshape(-1, copy=False), degree)

    def add_weighted_rows(self, weights: Array, table: Array, rows: Array, out: Array) -> None:
        rows = np.arange(len(table)) if rows is None else rows
        self.loops.add_weighted_rows(np.ascontiguousarray(weights), table, rows, out)

    def distances_into(self, left: Array, right: Array, power: int, out: Array) -> None:
        self.loops.distances_into(np.ascontiguousarray(left), np.ascontiguousarray(right), power == 2, out)

    def sparse_product_into(self, left: SparseRows, right: SparseRows, out: Array) -> None:
        parts = [(m.data, m.indices, m.indptr, offsets, rows) for m, offsets, rows in (left, right)]
        self.loops.sparse_product_into(*parts, max(left.matrix.shape[1], right.matrix.shape[1]), out)

    def pair_steps(self, blocks: Blocks) -> tuple[Array, Array]:
        gram, gradient, beta, *rest = blocks
        beta, steps = beta.copy(), np.zeros(len(beta), np.int64)
        eps, tiny = map(gram.dtype.type, curvature_floors(np, gram.dtype))
        self.loops.pair_steps(gram, gradient.copy(), beta, *rest, eps, tiny, steps)
        return beta, steps
