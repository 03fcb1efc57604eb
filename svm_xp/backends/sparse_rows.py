"""Chosen rows of a sparse matrix, named by index so that choosing them copies nothing."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp


class SparseRows(NamedTuple):
    """Rows `rows` of a SciPy CSR `matrix`. `offsets` has one number for each row of the matrix.

    The matrix is on the host. A backend with a `Gatherer` has its three arrays and the offsets `on_device` too.
    """

    matrix: Any
    offsets: np.ndarray
    rows: np.ndarray
    on_device: tuple[Any, ...] = ()

    def own_matrix(self) -> Any:
        return self.matrix[self.rows]

    def own_offsets(self) -> np.ndarray:
        return self.offsets[self.rows]

    def shared_columns(self, other: "SparseRows", max_entries: int) -> Iterator[tuple[Any, Any]]:
        """Both sets of rows, in the columns that both use, in parts small enough to make dense."""
        left, right = self.own_matrix(), other.own_matrix()
        columns = np.intersect1d(left.indices, right.indices)
        left, right = left[:, columns].tocsc(), right[:, columns].tocsc()
        width = max(1, max_entries // max(left.shape[0], right.shape[0]))
        for start in range(0, columns.size, width):
            yield left[:, start : start + width], right[:, start : start + width]


def keep_columns(matrix: Any, columns: np.ndarray) -> Any:
    """Renumber a CSR matrix's sorted `columns` from 0, and put the entries of all others in one more.

    SciPy's own indexing and products take memory for every column, used or not.
    """
    places = np.searchsorted(columns, matrix.indices)
    places[np.append(columns, -1)[places] != matrix.indices] = columns.size
    return sp.csr_array((matrix.data, places, matrix.indptr), shape=(matrix.shape[0], columns.size + 1))


def row_sums(matrix: Any, values: np.ndarray) -> np.ndarray:
    """For each row of a CSR matrix, the sum of `values`, which has one for each entry."""
    return sp.csr_array((values, np.zeros_like(matrix.indices), matrix.indptr), (matrix.shape[0], 1)) @ np.ones(1)
