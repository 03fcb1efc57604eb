"""A linear model is a weight vector for each machine, and predicts by one product with them."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from svm_xp.backends import Array, Backend, HostArray, to_host
from svm_xp.backends.sparse_rows import keep_columns
from svm_xp.kernels import LinearKernel
from svm_xp.problems.model import Model


def with_weight_vectors(model: Model, kernel: LinearKernel, X: Any) -> Model:
    """Sum the vectors about the kernel's origin, where they keep their digits, and move the intercept."""
    centring, shape = kernel.centring, (len(model.intercept), X.shape[1])
    if not model.support.size:
        return replace(model, coef=sp.csr_array(shape) if sp.issparse(X) else np.zeros(shape))
    vectors = centring.shifted(X, model.support)
    if not sp.issparse(X):
        coef = model.machine_coefficients() @ (vectors.toarray() if centring.sparse else to_host(vectors))
        return replace(model, coef=coef, intercept=model.intercept - coef @ centring.origin)
    columns = np.unique(vectors.indices)
    compact = model.machine_coefficients() @ keep_columns(vectors, columns)
    coef = sp.csr_array((compact.data, columns[compact.indices], compact.indptr), shape).sorted_indices()
    at_origin = keep_columns(coef, centring.origin_columns) @ np.append(centring.origin, 0)
    return replace(model, coef=coef, intercept=model.intercept - at_origin)


class WeightVectors:
    """`coef`, dense or sparse, ready to multiply rows of either form."""

    def __init__(self, coef: Any, backend: Backend) -> None:
        self.coef, self.backend = coef, backend
        if sp.issparse(coef):
            self._columns = np.unique(coef.indices)
            self._transposed = sp.csr_array(keep_columns(coef, self._columns).T)
        else:
            self._transposed = backend.array(coef.T)

    def times(self, X: Any, rows: HostArray) -> Array:
        backend = self.backend
        if sp.issparse(self.coef):
            tile = X[rows] if sp.issparse(X) else sp.csr_array(to_host(backend.take(X, rows)).astype(np.float64))
            return backend.array((keep_columns(tile, self._columns) @ self._transposed).toarray())
        if sp.issparse(X):
            return backend.array(X[rows] @ self.coef.T)
        return backend.array(backend.take(X, rows), backend.real) @ self._transposed
