"""Rows of data in the form in which a kernel compares them.

Dense and sparse points hold coordinates `z` and an offset `u` for each row, and offer two
comparisons: `z_i @ z_j + u_i + u_j`, and a `Distance`.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp

from svm_xp.backends import Array, Backend, DType, HostArray, SparseRows, to_host
from svm_xp.backends.formula import Distance
from svm_xp.backends.sparse_rows import row_sums
from svm_xp.kernels.rounding import FLOAT32_EPS
from svm_xp.kernels.samples import take_samples
from svm_xp.runtime.spans import spans

# BLAS halves the work of `A @ A.T`, which from here on repays adding the offsets apart.
SYMMETRIC_FROM_FEATURES = 128
TERMS_PER_ROUNDING = 32  # A sum of so many equal terms errs by about one more eps.


@dataclass(frozen=True, slots=True)
class DensePoints:
    """Each row is `[z, u, 1]`. With one side as `[z, 1, u]`, a matrix product adds the offsets."""

    backend: Backend
    array: Array  # (rows, features + 2), or a stack of such
    reach: float  # At least the largest |z|^2.

    def __len__(self) -> int:
        return self.array.shape[-2]

    @property
    def dtype(self) -> DType:
        return self.array.dtype

    @property
    def eps(self) -> float:
        """The relative error of a product, if the points are not in full precision."""
        return FLOAT32_EPS * self.backend.product_error(self.width)

    @property
    def coordinates(self) -> Array:
        return self.array[..., :-2]

    @property
    def offsets(self) -> Array:
        return self.array[..., -2]

    @property
    def width(self) -> int:
        return self.array.shape[-1]

    @property
    def packed(self) -> Array:
        """The form that `Backend.fused_sums` and a `Gatherer` take."""
        return self.array

    def dense_coordinates(self) -> Array:
        return self.coordinates

    def rough(self) -> "DensePoints":
        xp = self.backend.xp
        return DensePoints(self.backend, xp.astype(self.array, xp.float32, copy=False), self.reach)

    def take(self, rows: Array) -> "DensePoints":
        return DensePoints(self.backend, self.backend.take(self.array, rows), self.reach)

    def span(self, part: slice) -> "DensePoints":
        return DensePoints(self.backend, self.array[part, :], self.reach)

    def products_into(self, other: "DensePoints", out: Array) -> None:
        if other is self and self.width > SYMMETRIC_FROM_FEATURES and not self.backend.gatherer:
            coordinates, offsets = self.coordinates, self.offsets
            self.backend.matmul_into(coordinates, coordinates.mT, out)
            out += offsets[..., None]
            out += offsets[..., None, :]
        elif len(self) <= len(other):
            self.backend.product_into(self.swapped(), other.array, out)
        else:
            self.backend.product_into(self.array, other.swapped(), out)

    def distances_into(self, other: "DensePoints", distance: Distance, out: Array) -> None:
        left, right = self.coordinates, other.coordinates
        for block in np.ndindex(out.shape[:-2]):
            self.backend.distances_into(left[*block, ...], right[*block, ...], distance, out[*block, ...])

    def squared_distances(self, rows: Array, other: "DensePoints", other_rows: Array) -> Array:
        """Between `rows` and `other_rows`, pair by pair. Rows count on through a stack."""
        xp, take, flat = self.backend.xp, self.backend.take, (-1, self.width)
        differences = take(xp.reshape(self.array, flat), rows) - take(xp.reshape(other.array, flat), other_rows)
        return xp.vecdot(differences[:, :-2], differences[:, :-2])

    def combine(self, weights: Array) -> Array:
        """`weights @ z`."""
        return weights @ self.coordinates

    def project(self, vectors: Array) -> Array:
        """`vectors @ z.T`."""
        return vectors @ self.coordinates.T

    def swapped(self) -> Array:
        """The rows as `[z, 1, u]`."""
        swapped = self.backend.xp.asarray(self.array, copy=True)
        swapped[..., -2], swapped[..., -1] = self.array[..., -1], self.array[..., -2]
        return swapped


@dataclass(frozen=True, slots=True)
class SparsePoints:
    backend: Backend
    sparse: SparseRows
    dtype: DType
    reach: float

    eps = FLOAT32_EPS

    def __len__(self) -> int:
        return len(self.sparse.rows)

    @property
    def offsets(self) -> Array:
        return self.backend.array(self.sparse.own_offsets(), self.dtype)

    @property
    def width(self) -> int:
        return 1 + self.sparse.matrix.nnz // self.sparse.matrix.shape[0]

    @property
    def packed(self) -> SparseRows:
        return self.sparse

    def dense_coordinates(self) -> Array:
        return self.backend.densify(self.sparse.own_matrix(), self.dtype)

    def rough(self) -> "SparsePoints":
        return self  # The sparse product costs about as much in either precision.

    def take(self, rows: Array) -> "SparsePoints":
        return self.span(to_host(rows))

    def span(self, part: slice | HostArray) -> "SparsePoints":
        return SparsePoints(self.backend, self.sparse._replace(rows=self.sparse.rows[part]), self.dtype, self.reach)

    def products_into(self, other: "SparsePoints", out: Array) -> None:
        self.backend.sparse_product_into(self.sparse, other.sparse, out)

    def distances_into(self, other: "SparsePoints", distance: Distance, out: Array) -> None:
        """A few rows at a time, made dense in the columns that both sides use."""
        backend = self.backend
        left, right = self.sparse.own_matrix(), other.sparse.own_matrix()
        by_column = right.tocsc()
        # Not SciPy's `abs`, which would first add up the entries that share a centring's spare column.
        left_powers, right_powers = (
            sp.csr_array((np.abs(side.data) ** distance.power, side.indices, side.indptr), side.shape)
            for side in (left, right)
        )
        for rows in spans(len(self), 64):
            few = left[rows]
            columns = np.unique(few.indices)
            columns = columns[by_column.indptr[columns] < by_column.indptr[columns + 1]]
            elsewhere = np.ones(right.shape[1], right.dtype)
            elsewhere[columns] = 0
            out[rows, :] = backend.array(right_powers @ elsewhere, out.dtype)
            out[rows, :] += backend.array((left_powers[rows] @ elsewhere)[:, None], out.dtype)
            part = backend.empty((few.shape[0], len(other)), out.dtype)
            for some in spans(columns.size, backend.tile_entries // max(64, len(other))):
                dense = [backend.densify(side[:, columns[some]], out.dtype) for side in (few, by_column)]
                backend.distances_into(dense[0], dense[1], distance, part)
                out[rows, :] += part

    def squared_distances(self, rows: Array, other: "SparsePoints", other_rows: Array) -> Array:
        own = self.take(rows).sparse.own_matrix()
        differences = own - other.take(other_rows).sparse.own_matrix()
        # Entries that share a centring's spare column, the last, have been added up before being squared.
        last = np.where(own.indices == own.shape[1] - 1, own.data, 0).astype(np.float64)
        amends = row_sums(own, last**2) - row_sums(own, last) ** 2
        return self.backend.array(row_sums(differences, differences.data**2) + amends, self.dtype)

    def combine(self, weights: Array) -> HostArray:
        return to_host(weights) @ self.sparse.own_matrix()

    def project(self, vectors: HostArray) -> Array:
        return self.backend.array((self.sparse.own_matrix() @ vectors.T).T)


@dataclass(frozen=True)
class IndexPoints:
    """Rows of the caller's own data, for a kernel that the caller supplies."""

    source: Any
    rows: HostArray
    dtype: DType

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def samples(self) -> Any:
        return take_samples(self.source, self.rows)

    def take(self, rows: Array) -> "IndexPoints":
        return self.span(to_host(rows))

    def span(self, part: slice | HostArray) -> "IndexPoints":
        return IndexPoints(self.source, self.rows[part], self.dtype)


def summing_noise(points: DensePoints | SparsePoints) -> HostArray:
    """A factor for each point's noise, where the terms of a comparison can all be equal, and so all round one way."""
    if isinstance(points, SparsePoints):
        n_terms = np.diff(points.sparse.matrix.indptr)[points.sparse.rows]
    else:
        n_terms = np.full(len(points), points.width)
    return np.sqrt(1 + n_terms / TERMS_PER_ROUNDING)


Points: TypeAlias = Any  # A class above, `RoundedPoints` or `BitPoints`. Both sides of a comparison have the same one.
