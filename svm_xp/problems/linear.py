"""A linear model is a weight vector for each machine, and predicts by one product with them."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from svm_xp.backends import Array, Backend, HostArray, to_host
from svm_xp.backends.sparse_rows import keep_columns
from svm_xp.kernels import LinearKernel
from svm_xp.problems.model import Model

# From this share of non-zeros, a dense table is several times as quick, for 7 times the memory or less.
DENSE_FROM_SHARE = 0.1


def with_weight_vectors(model: Model, kernel: LinearKernel, X: Any, rows: HostArray) -> Model:
    """Sum the vectors, `X[rows]`, about the kernel's origin, where they keep their digits, and move the intercept."""
    centring, shape = kernel.centring, (len(model.intercept), X.shape[1])
    if not model.support.size:
        return replace(model, coef=sp.csr_array(shape) if sp.issparse(X) else np.zeros(shape))
    vectors = centring.shifted(X, rows)
    if not sp.issparse(X):
        coefficients = model.machine_coefficients() if model.scheme.is_pairwise else model.dual_coef
        coef = coefficients @ (vectors.toarray() if centring.sparse else to_host(vectors))
        return replace(model, coef=coef, intercept=model.intercept - coef @ centring.origin)
    columns = np.unique(vectors.indices)
    compact = model.machine_coefficients() @ keep_columns(vectors, columns)
    compact.sort_indices()
    origin = sp.csr_array((centring.origin, centring.origin_columns, [0, len(centring.origin)]), (1, shape[1]))
    coef = sp.csr_array((compact.data, columns[compact.indices], compact.indptr), shape)
    return replace(model, coef=coef, intercept=model.intercept - compact @ keep_columns(origin, columns).toarray()[0])


class WeightVectors:
    """`coef`, dense or sparse, ready to multiply rows of either form."""

    def __init__(self, coef: Any, backend: Backend) -> None:
        self.backend, self._columns = backend, None
        if sp.issparse(coef) and coef.nnz < DENSE_FROM_SHARE * coef.shape[0] * coef.shape[1]:
            self._columns = np.unique(coef.indices)
            self._on_host = sp.csr_array(keep_columns(coef, self._columns).T)
        else:
            self._on_host = coef.T.toarray(order="C") if sp.issparse(coef) else np.ascontiguousarray(coef.T)

    @cached_property
    def _on_device(self) -> Array:
        return self.backend.array(self._on_host)

    def times(self, X: Any, rows: HostArray) -> Array:
        backend = self.backend
        if self._columns is not None:
            tile = X[rows] if sp.issparse(X) else sp.csr_array(to_host(backend.take(X, rows)).astype(np.float64))
            return backend.array((keep_columns(tile, self._columns) @ self._on_host).toarray())
        if sp.issparse(X):
            return backend.array(X[rows] @ self._on_host)
        return backend.array(backend.take(X, rows), backend.real) @ self._on_device
