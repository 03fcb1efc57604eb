"""LIBSVM's data files: a line for each sample, such as `1 3:0.5 7:-2`."""

import io
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import scipy.sparse as sp

from svm_xp.backends import HostArray
from svm_xp.storage.files import FilePath, reading_lines

# From this share of non-zeros, dense rows are quicker, for under three times the memory.
DENSE_FROM_SHARE = 0.25


def read_data(path: FilePath) -> tuple[Any, HostArray]:
    """`X` in CSR, whose column `j` is the file's index `j`, and `y`."""
    expected = "Each line must be a numeric label, then index:value pairs with rising indices, as in '1 3:0.5 7:-2'."
    with reading_lines(path, expected) as lines:
        X, y = parse_rows(lines)
    if not len(y):
        raise ValueError(f"{path} has no samples. {expected}")
    unusable = ~np.isfinite(y)
    unusable[np.searchsorted(X.indptr, np.flatnonzero(~np.isfinite(X.data)), "right") - 1] = True
    if unusable.any():
        raise ValueError(f"{path}: sample {unusable.argmax() + 1} holds nan or inf. Drop it, or give it a value.")
    return X, y


def parse_rows(lines: Iterable[str]) -> tuple[Any, HostArray]:
    from sklearn.datasets import load_svmlight_file  # It would slow down every `import svm_xp`.

    # LIBSVM takes an index of 0 like any other, so nothing is shifted or guessed here.
    X, y = load_svmlight_file(_AsFile(lines), zero_based=True)
    return sp.csr_array(X), y


class _AsFile(io.RawIOBase):
    """scikit-learn's reader takes a binary file, and only iterates over it."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.lines = lines

    def __iter__(self) -> Iterator[bytes]:
        return map(str.encode, self.lines)


def with_columns(X: Any, first: int, count: int) -> Any:
    """So many columns of a CSR array, which is zero beyond its end. The result is dense if that is quicker."""
    X = X[:, first : first + count]
    X.resize(X.shape[0], count)
    return X.toarray() if X.nnz >= DENSE_FROM_SHARE * X.shape[0] * count else X


def format_rows(X: Any, first_index: int) -> Iterator[str]:
    """Each row's `index:value` pairs, with all the digits that it takes to read the same numbers back."""
    X = sp.csr_array(X)
    for start, stop in zip(X.indptr[:-1], X.indptr[1:], strict=True):
        indices, values = X.indices[start:stop] + first_index, X.data[start:stop]
        yield " ".join([f"{index}:{value!r}" for index, value in zip(indices.tolist(), values.tolist(), strict=True)])
