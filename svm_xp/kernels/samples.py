"""Count, cut and check the caller's own samples, whatever holds them."""

from typing import Any

import array_api_compat as compat
import numpy as np
import scipy.sparse as sp
from sklearn.utils import _safe_indexing

from svm_xp.backends import Backend, HostArray, backend_of, is_device_array, to_host
from svm_xp.runtime.spans import spans


def count_samples(X: Any) -> int:
    return int(X.shape[0]) if hasattr(X, "shape") else len(X)


def take_samples(X: Any, rows: HostArray) -> Any:
    """`X[rows]` in the same kind of container, with the same dtype, index and objects."""
    if sp.issparse(X):
        return X.tocsr()[rows].asformat(X.format)
    if is_device_array(X):
        home = backend_of(X)
        return home.xp.take(X, home.array(rows), axis=0)
    if hasattr(X, "tocsr"):  # CuPy's sparse matrices.
        return backend_of(X).sparse_matrix(X.get().tocsr()[rows]).asformat(X.format)
    if hasattr(X, "shape") or hasattr(X, "take"):
        return _safe_indexing(X, rows)
    samples = [X[row] for row in rows.tolist()]
    return tuple(samples) if isinstance(X, tuple) else samples


def moved_samples(X: Any, home: Backend) -> Any:
    """`X` in the library and on the device of `home`, if it is an array from elsewhere."""
    if backend_of(X) is home:
        return X
    if hasattr(X, "tocsr"):
        return home.sparse_matrix((X if sp.issparse(X) else X.get()).tocsr()).asformat(X.format)
    return home.array(X, getattr(home.xp, to_host(X).dtype.name, None)) if compat.is_array_api_obj(X) else X


def check_finite(X: Any) -> None:
    """For a matrix of any array library, or a SciPy one."""
    X = X.data[:, None] if sp.issparse(X) else X
    backend = backend_of(X)

    def check(part: slice) -> None:
        if not to_host(backend.finite_flags(X[part, :])).all():
            raise not_finite("X", to_host(X[part, :]))

    if X.dtype != backend.xp.bool:
        backend.map(check, spans(X.shape[0], backend.tile_entries // X.shape[1]))


def not_finite(name: str, values: HostArray) -> ValueError:
    if np.isnan(values).any():
        return ValueError(f"Input {name} contains NaN. Drop those samples, or fill them with SimpleImputer.")
    return ValueError(f"Input {name} contains infinity. Drop those samples, or replace it by a finite value.")
