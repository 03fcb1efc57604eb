"""A matrix whose rows are dealt out among the workers."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from svm_xp.backends import HostArray, backend_of
from svm_xp.cluster.workers import Future, Workers

LEAST_SHARD_ROWS = 500  # Fewer would not fill a worker's share of a working set.
CSR_BYTES = 12  # For each non-zero.


class Chunk(NamedTuple):
    """What the client learns of one of the caller's chunks."""

    shape: tuple[int, int]
    n_nonzeros: int
    n_bytes: int  # If it is dense.
    is_on_gpu: bool
    token: str


class ClusterRows:
    """Row `r` is row `place[r]` of shard `owner[r]`. The shards are NumPy arrays, or CSR ones if that saves traffic."""

    def __init__(self, workers: Workers, chunks: Sequence[Future], check: Callable[[Any], Any]) -> None:
        """`check` makes one of the caller's chunks such a matrix, or refuses it."""
        matrices = [workers.submit(None, _checked, check, chunk) for chunk in chunks]
        found = workers.gather([workers.submit(None, _facts, *both) for both in zip(chunks, matrices, strict=True)])
        matrices, facts = [m for m, own in zip(matrices, found, strict=True) if own], [own for own in found if own]
        if not facts:
            raise ValueError("X is empty: it has 0 samples, and at least 1 is required.")
        if len(widths := {own.shape[1] for own in facts}) > 1:
            raise ValueError(f"The chunks of X have {sorted(widths)} features. Give each the same columns.")
        lengths = [own.shape[0] for own in facts]
        self.workers, self.shape = workers, (sum(lengths), *widths)
        self.n_nonzeros, self.is_on_gpu = sum(own.n_nonzeros for own in facts), any(own.is_on_gpu for own in facts)
        self.is_sparse = not all(own.n_bytes for own in facts)  # As the caller gave it.
        self._as_csr = self.is_sparse or 2 * CSR_BYTES * self.n_nonzeros < sum(own.n_bytes for own in facts)
        self.numbers_per_row = max(1, self.n_nonzeros // self.shape[0]) if self._as_csr else self.shape[1]
        self.addresses = workers.addresses()[: max(1, self.shape[0] // LEAST_SHARD_ROWS)]

        # Until they are dealt out, the chunks stand in for the shards.
        self._homes: list[str | None] = [None] * len(facts)
        self.shards = [workers.submit(None, _unchanged, m, own.token) for m, own in zip(matrices, facts, strict=True)]
        self.owner = np.arange(len(facts)).repeat(lengths)
        self.place = np.concatenate([np.arange(length) for length in lengths])
        self.deal(np.random.default_rng(0).permutation(self.shape[0]))

    def deal(self, lots: HostArray) -> None:
        """Deal the rows out anew. Those with the same number in `lots` stay together."""
        owner, place, shards = lots % len(self.addresses), np.empty_like(lots), []
        for number, address in enumerate(self.addresses):
            rows = np.flatnonzero(owner == number)
            order, pieces = self.pieces(rows if rows.size else np.zeros(1, int))
            place[rows[order[: rows.size]]] = np.arange(rows.size)
            shards.append(self.workers.submit(address, stacked, pieces))
        self.owner, self.place, self.shards, self._homes = owner, place, shards, list(self.addresses)

    def __getitem__(self, rows: HostArray) -> Any:
        """These rows on the client, dense or sparse as the caller gave them."""
        order, pieces = self.pieces(rows if rows.size else np.zeros(1, int))
        matrix = stacked(self.workers.gather(pieces))[np.argsort(order)[: rows.size]]
        return matrix.toarray() if self._as_csr and not self.is_sparse else matrix

    def pieces(self, rows: HostArray) -> tuple[HostArray, list[Future]]:
        """Matrices on the workers, which one below the other are `X[rows[order]]`. Return that order too."""
        return np.argsort(self.owner[rows], kind="stable"), self.map(_taken, rows, self._as_csr)

    def map(self, function: Callable[..., Any], rows: HostArray, *arguments: Any) -> list[Future]:
        """`function(shard, places, *arguments)` on each shard that has some of these rows."""
        owners = self.owner[rows]
        order = np.argsort(owners, kind="stable")
        numbers, starts = np.unique(owners[order], return_index=True)
        return [
            self.workers.submit(self._homes[number], function, self.shards[number], places, *arguments)
            for number, places in zip(numbers, np.split(self.place[rows[order]], starts[1:]), strict=True)
        ]

    def used_columns(self) -> HostArray:
        found = self.workers.gather(self.map(_used_columns, np.arange(self.shape[0])))
        return np.unique(np.concatenate(found))


def stacked(matrices: Sequence[Any]) -> Any:
    return sp.vstack(matrices, format="csr") if sp.issparse(matrices[0]) else np.concatenate(matrices)


def _checked(check: Callable[[Any], Any], chunk: Any) -> Any:
    return check(chunk) if chunk.shape[0] else None


def _facts(chunk: Any, matrix: Any) -> Chunk | None:
    if matrix is None:
        return None
    n_nonzeros, n_bytes = (matrix.nnz, 0) if sp.issparse(matrix) else (np.count_nonzero(matrix), matrix.nbytes)
    return Chunk(matrix.shape, int(n_nonzeros), n_bytes, backend_of(chunk).has_own_memory, _token(matrix))


def _token(matrix: Any) -> str:
    """Of some hundred rows, which tells if their order has changed."""
    sample = matrix[:: 1 + matrix.shape[0] // 256]
    return import_module("dask.base").tokenize(sample if sp.issparse(sample) else np.ascontiguousarray(sample))


def _unchanged(matrix: Any, token: str) -> Any:
    if matrix is None or _token(matrix) != token:
        raise RuntimeError(
            "A worker was lost, and X came out differently when Dask computed it again, so it no longer matches y. "
            "Seed what is random in X, or save it and read it back, and fit again."
        )
    return matrix


def _taken(shard: Any, places: HostArray, as_csr: bool) -> Any:
    return sp.csr_array(shard[places], dtype=np.float64) if as_csr else shard[places]


def _used_columns(shard: Any, _: HostArray) -> HostArray:
    return np.unique(shard.indices)
