"""Rows of zeros and ones, packed 64 to a word. Their products are counts of bits, which are exact and quick."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from svm_xp.backends import Backend, DType, HostArray
from svm_xp.kernels.rounding import FLOAT32_EPS
from svm_xp.runtime.spans import spans


@dataclass(frozen=True, slots=True)
class BitPoints:
    backend: Backend
    words: HostArray  # (rows, words)
    offsets: HostArray

    eps = FLOAT32_EPS

    def __len__(self) -> int:
        return len(self.words)

    @property
    def dtype(self) -> DType:
        return self.offsets.dtype

    def take(self, rows: HostArray) -> "BitPoints":
        return replace(self, words=self.words.take(rows, axis=0), offsets=self.offsets.take(rows))

    def span(self, part: slice) -> "BitPoints":
        return replace(self, words=self.words[part], offsets=self.offsets[part])

    def products_into(self, other: "BitPoints", out: HostArray) -> None:
        self.backend.bit_products_into(self.words, self.offsets, other.words, other.offsets, out)

    def unpacked(self, n_features: int) -> HostArray:
        return np.unpackbits(self.words.view(np.uint8), axis=1, count=n_features)


def as_booleans(matrix: Any) -> HostArray | None:
    """A dense or sparse matrix as a dense one of booleans. None unless all its values are 0 or 1."""
    values = matrix.data if sp.issparse(matrix) else matrix
    is_set = values != 0
    if not np.array_equal(is_set, values == 1):
        return None
    return matrix.astype(bool).toarray() if sp.issparse(matrix) else is_set


def packed_words(backend: Backend, X: Any, rows: HostArray) -> HostArray | None:
    """The words of `X[rows]`, or None unless all its values are 0 or 1."""
    words = np.zeros((len(rows), -(-X.shape[1] // 64)), np.uint64)

    def pack(part: slice) -> bool:
        booleans = as_booleans(X[rows[part]] if sp.issparse(X) else backend.take(X, rows[part]))
        if booleans is not None:
            words.view(np.uint8)[part, : -(-X.shape[1] // 8)] = np.packbits(booleans, axis=1)
        return booleans is not None

    entries = backend.tile_entries * (4 if sp.issparse(X) else 1 / 8)  # Of booleans, or of X's own numbers.
    return words if all(backend.map(pack, spans(len(rows), int(entries // X.shape[1])))) else None
