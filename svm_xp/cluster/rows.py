"""A matrix whose rows are dealt out among the workers."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from svm_xp.backends import HostArray, backend_of
from svm_xp.cluster.workers import Future, Workers

LEAST_SHARD_ROWS = 500  # Fewer would not fill a worker's share of a working set.


class Chunk(NamedTuple):
    """What the client learns of one of the caller's chunks."""

    shape: tuple[int, int]
    n_stored: int  # If it is sparse.
    is_sparse: bool
    is_on_gpu: bool
    token: str


class ClusterRows:
    """Row `r` is row `place[r]` of shard `owner[r]`. A shard is a NumPy array or a CSR one."""

    def __init__(self, workers: Workers, chunks: Sequence[Future], check: Callable[[Any], Any]) -> None:
        """`check` makes one of the caller's chunks such a matrix, or refuses it."""
        matrices = [workers.submit(None, _checked, check, chunk) for chunk in chunks]
        facts = workers.gather([workers.submit(None, _facts, *both) for both in zip(chunks, matrices, strict=True)])
        used = [(matrix, own) for matrix, own in zip(matrices, facts, strict=True) if own is not None]
        widths = {own.shape[1] for _, own in used}
        if len(widths) != 1:
            raise ValueError(
                f"The chunks of X have {sorted(widths)} features. Give each the same columns."
                if widths
                else "X is empty: it has 0 samples, and at least 1 is required."
            )
        edges = np.cumsum([0] + [own.shape[0] for _, own in used])
        self.workers, self.shape = workers, (int(edges[-1]), *widths)
        self.is_sparse, self.is_on_gpu = any(c.is_sparse for _, c in used), any(c.is_on_gpu for _, c in used)
        self.n_stored = sum(own.n_stored for _, own in used)
        self.addresses = workers.addresses()[: max(1, self.shape[0] // LEAST_SHARD_ROWS)]

        self.owner = np.random.default_rng(0).permutation(self.shape[0]) % len(self.addresses)
        self.place, self.shards = np.empty_like(self.owner), []
        for number, address in enumerate(self.addresses):
            own_rows = np.flatnonzero(self.owner == number)
            self.place[own_rows] = np.arange(len(own_rows))
            by_chunk = np.split(own_rows, np.searchsorted(own_rows, edges[1:-1]))
            pieces = [
                workers.submit(None, _piece, matrix, own.token, rows - start, self.is_sparse)
                for (matrix, own), rows, start in zip(used, by_chunk, edges, strict=False)
            ]
            self.shards.append(workers.submit(address, stacked, pieces))
        import_module("distributed").wait(self.shards)

    def __getitem__(self, rows: HostArray) -> Any:
        """These rows, on the client."""
        order, pieces = self.pieces(rows if rows.size else np.zeros(1, int))
        return stacked(self.workers.gather(pieces))[np.argsort(order)[: rows.size]]

    def pieces(self, rows: HostArray) -> tuple[HostArray, list[Future]]:
        """Matrices on the workers, which one below the other are `X[rows[order]]`. Return that order too."""
        order = np.argsort(self.owner[rows], kind="stable")
        return order, self.map(_taken, rows)

    def map(self, function: Callable[..., Any], rows: HostArray, *arguments: Any) -> list[Future]:
        """`function(shard, places, *arguments)` on each shard that has some of these rows."""
        owners = self.owner[rows]
        return [
            self.workers.submit(self.addresses[n], function, self.shards[n], self.place[rows[owners == n]], *arguments)
            for n in np.unique(owners).tolist()
        ]

    def used_columns(self) -> HostArray:
        found = self.workers.gather([self.workers.submit(None, _used_columns, shard) for shard in self.shards])
        return np.unique(np.concatenate(found))


def stacked(matrices: Sequence[Any]) -> Any:
    return sp.vstack(matrices, format="csr") if sp.issparse(matrices[0]) else np.concatenate(matrices)


def _checked(check: Callable[[Any], Any], chunk: Any) -> Any:
    return check(chunk) if chunk.shape[0] else None


def _facts(chunk: Any, matrix: Any) -> Chunk | None:
    if matrix is None:
        return None
    is_sparse = sp.issparse(matrix)
    return Chunk(
        matrix.shape, matrix.nnz if is_sparse else 0, is_sparse, backend_of(chunk).has_own_memory, _token(matrix)
    )


def _token(matrix: Any) -> str:
    """Of some hundred rows, which tells if their order has changed."""
    sample = matrix[:: 1 + matrix.shape[0] // 256]
    return import_module("dask.base").tokenize(sample if sp.issparse(sample) else np.ascontiguousarray(sample))


def _piece(matrix: Any, token: str, rows: HostArray, is_sparse: bool) -> Any:
    if matrix is None or _token(matrix) != token:
        raise RuntimeError(
            "A worker was lost, and X came out differently when Dask computed it again, so it no longer matches y. "
            "Seed what is random in X, or save it and read it back, and fit again."
        )
    return sp.csr_array(matrix[rows], dtype=np.float64) if is_sparse else matrix[rows]


def _taken(shard: Any, places: HostArray) -> Any:
    return shard[places]


def _used_columns(shard: Any) -> HostArray:
    return np.unique(shard.indices)
