"""The coordinates in which a kernel sees its data: an origin, and a dense or sparse form."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from svm_xp.backends import Array, Backend, DType, HostArray, fusable, to_host
from svm_xp.backends.sparse_rows import keep_columns, row_sums
from svm_xp.kernels.points import DensePoints, Points, SparsePoints
from svm_xp.kernels.rounded import ROUNDING_ERROR, RoundedPoints, empty_rounded, round_into
from svm_xp.kernels.rounding import FLOAT32_EPS
from svm_xp.kernels.samples import check_finite
from svm_xp.runtime.spans import spans

SAMPLE_ROWS = 127  # Enough to place an origin and to judge sparsity.
LEAST_SAMPLE_ROWS = 15
# Below this many rows, converting dense data to a sparse form costs more than it saves.
MIN_ROWS_TO_SPARSIFY = 1000


class Offset(NamedTuple):
    """A point's offset is `slope * norm + constant`."""

    slope: float
    constant: float


class Centring:
    """Fitted to some rows of one data set, it turns rows of any like data into points.

    Where the kernel allows, the origin is the median of a sample. Data far from zero then loses
    no digits, an outlier cannot drag the origin away, and a column of mostly zeros keeps them.
    """

    power = 2  # A point's norm is `sum(z ** power)`.

    def __init__(self, backend: Backend, X: Any, rows: HostArray, *, centred: bool, sparsify: bool):
        self.backend = backend
        self.columns: HostArray | None = None
        self.n_features = X.shape[1]
        if sp.issparse(X):
            sample = sample_of(backend, X, rows)
            self.sparse, self.width = True, sample.nnz / sample.shape[0]
            used, counts = np.unique(sample.indices, return_counts=True)
            self.origin_columns = used[(2 * counts >= sample.shape[0]) & centred]
            common = keep_columns(sample, self.origin_columns).toarray()[:, :-1]
            self.origin = _median(common)
            if X.shape[1] > X.nnz:  # Lookups by column must not outgrow the data.
                self.columns = np.unique(X.indices)
        else:
            # Sorting all of a few wide rows would take a fifth of their fit.
            sample = sample_of(backend, X, rows, min(max(LEAST_SAMPLE_ROWS, len(rows) // 8), SAMPLE_ROWS))
            self.origin = _median(sample) if centred else np.zeros(X.shape[1])
            self.origin_columns, self.sparse, self.width = np.arange(X.shape[1]), False, X.shape[1]
            # Only compiled loops gain from zeros.
            if sparsify and backend.fused_shape[0] > 0 and len(rows) >= MIN_ROWS_TO_SPARSIFY:
                n_nonzeros = np.count_nonzero(sample != self.origin) / sample.shape[0]
                if backend.costs.of_entry(n_nonzeros, sparse=True) < 0.9 * backend.costs.of_entry(X.shape[1]):
                    self.sparse, self.width = True, n_nonzeros
            self._device_origin = backend.array(self.origin[None])

    @property
    def entry_nanoseconds(self) -> float:
        return self.backend.costs.of_entry(self.width, sparse=self.sparse)

    def shifted(self, X: Any, rows: HostArray) -> Any:
        """A new matrix of `X[rows]` minus the origin, in this centring's form and full precision."""
        if not self.sparse:
            return _shifted(self.backend, self._dense_rows(X, rows), self._device_origin)
        matrix, moved = self._sparse_rows(X, rows), np.flatnonzero(self.origin)
        if not moved.size:
            return matrix
        entries = np.tile(self.origin[moved], len(rows)), np.tile(self.origin_columns[moved], len(rows))
        return matrix - sp.csr_array((*entries, np.arange(len(rows) + 1) * moved.size), shape=matrix.shape)

    def embed(self, X: Any, rows: HostArray, scale: float, offset: Offset, dtype: DType) -> tuple[Points, HostArray]:
        """Points `z = scale * (x - origin)`, and their norms. Rows that are not finite are refused."""
        if self.sparse:
            points, norms = self._embed_sparse(self.shifted(X, rows), scale, offset, dtype)
        elif dtype == self.backend.xp.int16:
            points, norms = self._embed_rounded(X, rows, scale, offset)
        else:
            points, norms = self._embed_dense(X, rows, scale, offset, dtype)
        if not np.isfinite(points.reach):  # Or else a norm has overflowed.
            check_finite(X)
        return points, norms

    def _embed_dense(
        self, X: Any, rows: HostArray, scale: float, offset: Offset, dtype: DType
    ) -> tuple[Points, HostArray]:
        backend = self.backend
        array = backend.empty((len(rows), X.shape[1] + 2), dtype)

        def embed_part(part: slice) -> HostArray:
            out = array[part, :-2], array[part, -2], array[part, -1]
            own_rows = self._dense_rows(X, rows[part])
            return to_host(_pack(backend, own_rows, self._device_origin, scale, offset, out, power=self.power))

        parts = spans(len(rows), backend.tile_entries // 8 // X.shape[1])
        norms = np.concatenate(backend.map(embed_part, parts), dtype=np.float64)
        return DensePoints(backend, array, float(norms.max())), norms

    def _embed_rounded(self, X: Any, rows: HostArray, scale: float, offset: Offset) -> tuple[Points, HostArray]:
        """Offsets are those of the rounded points, so that the errors of two close ones cancel."""
        backend, (integers, terms) = self.backend, empty_rounded(len(rows), X.shape[1])

        def embed_part(part: slice) -> HostArray:
            steps, norms = round_into(self.shifted(X, rows[part]), scale, backend.integer_lanes, integers[part])
            terms[part, 0], terms[part, 1] = steps, offset.slope * norms + offset.constant
            return norms

        norms = np.concatenate(backend.map(embed_part, spans(len(rows), backend.tile_entries // 16 // X.shape[1])))
        eps = ROUNDING_ERROR * float(np.max(terms[:, 0] / np.sqrt(norms), where=norms > 0, initial=FLOAT32_EPS))
        return RoundedPoints(backend, integers, terms, float(norms.max()), eps), norms

    def _dense_rows(self, X: Any, rows: HostArray) -> Array:
        return self.backend.array(X[rows].toarray()) if sp.issparse(X) else self.backend.take(X, rows)

    def _sparse_rows(self, X: Any, rows: HostArray) -> Any:
        if sp.issparse(X):
            return X[rows].astype(np.float64, copy=False)
        backend, parts = self.backend, spans(len(rows), 2**18 // X.shape[1])
        return sp.vstack(backend.map(lambda part: _compress(to_host(backend.take(X, rows[part]))), parts), format="csr")

    def _embed_sparse(self, matrix: Any, scale: float, offset: Offset, dtype: DType) -> tuple[Points, HostArray]:
        host_dtype = np.float32 if dtype == self.backend.xp.float32 else np.float64
        matrix.data *= scale
        norms = row_sums(matrix, matrix.data**self.power)
        if self.columns is not None:
            matrix = keep_columns(matrix, self.columns)
        matrix.data = matrix.data.astype(host_dtype, copy=False)
        # One layout of indices, so that the loops compile once.
        matrix.indices, matrix.indptr = matrix.indices.astype(np.int32), matrix.indptr.astype(np.int64)
        sparse = self.backend.sparse_rows(matrix, (offset.slope * norms + offset.constant).astype(host_dtype))
        return SparsePoints(self.backend, sparse, dtype, float(norms.max())), norms


def sample_of(backend: Backend, X: Any, rows: HostArray, most: int = SAMPLE_ROWS) -> Any:
    """A few of `X[rows]` on the host, dense or sparse as X is."""
    sampled = rows[:: -(-len(rows) // most)]
    return X[sampled] if sp.issparse(X) else to_host(backend.take(X, sampled))


@fusable
def _shifted(backend: Backend, own_rows: Array, origin: Array) -> Array:
    shifted = backend.array(own_rows, backend.real)
    shifted -= origin
    return shifted


@fusable
def _pack(
    backend: Backend, own_rows: Array, origin: Array, scale: float, offset: Offset, out: Any, *, power: int
) -> Array:
    """Write the three parts of `DensePoints` into `out`, and return each norm."""
    xp, coordinates = backend.xp, _shifted(backend, own_rows, origin)
    coordinates *= scale
    norms = xp.vecdot(coordinates, coordinates) if power == 2 else xp.sum(coordinates, axis=1)
    out[0][...] = xp.astype(coordinates, out[0].dtype, copy=False)
    out[1][...] = xp.astype(offset.slope * norms + offset.constant, out[1].dtype, copy=False)
    out[2][...] = 1.0
    return norms


def _median(sample: HostArray) -> HostArray:
    """A middle value of each column. Being one of the data, it is subtracted exactly."""
    return np.sort(sample, axis=0)[len(sample) // 2].astype(np.float64)


def _compress(dense: HostArray) -> Any:
    """CSR from dense, several times as fast as SciPy's own conversion."""
    places = np.flatnonzero(dense != 0)
    starts = np.searchsorted(places, np.arange(len(dense) + 1) * dense.shape[1])
    values = dense.reshape(-1)[places].astype(np.float64, copy=False)
    return sp.csr_array((values, places.astype(np.int32) % dense.shape[1], starts.astype(np.int32)), dense.shape)
