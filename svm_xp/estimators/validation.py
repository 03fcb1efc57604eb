"""Check the caller's data, and bring it to a form that the layers below take. Nothing is modified."""

import math
from collections.abc import Callable, Mapping, Set
from typing import Any, TypeVar

import array_api_compat as compat
import numpy as np
import scipy.sparse as sp
from sklearn.utils import check_array, column_or_1d

from svm_xp.backends import Backend, HostArray, backend_of, is_device_array, to_host
from svm_xp.cluster.workers import computed
from svm_xp.kernels.samples import count_samples, not_finite

Result = TypeVar("Result")


def checked_features(X: Any, backend: Backend, estimator: Any, kernel: Any) -> Any:
    """A real matrix on `backend` in its own dtype, or a canonical CSR array. For a callable kernel, `X` itself.

    Its values are left for `check_finite`.
    """
    if callable(kernel):
        if isinstance(X, str | bytes | Mapping | Set) or getattr(X, "shape", hasattr(X, "__len__")) in ((), False):
            raise ValueError(
                f"X is a {type(X).__name__}. It must be a sequence of samples, such as a list or an array."
            )
        if not count_samples(X):
            raise ValueError("X is empty: it has 0 samples, and at least 1 is required.")
        return X
    X = _sparse_on_host(X)
    if sp.issparse(X):
        if kernel == "precomputed":
            raise TypeError("Sparse precomputed kernels are not supported. Pass X.toarray().")
        return _canonical_csr(X, estimator)
    if is_device_array(X):
        if X.ndim != 2 or 0 in X.shape or backend_of(X).xp.isdtype(X.dtype, "complex floating"):
            raise ValueError(
                f"X has shape {tuple(X.shape)} and dtype {X.dtype}. It must be a real 2D array with at least "
                "1 sample and 1 feature. Reshape your data with reshape(-1, 1) if it has a single feature."
            )
    elif not (type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind in "biuf" and X.itemsize <= 8):
        if np.ma.is_masked(X):
            raise ValueError("X has masked (missing) values. Fill them, for example with SimpleImputer.")
        keep = isinstance(X, np.ndarray) and X.dtype.kind in "biuf" and X.itemsize <= 8
        X = np.asarray(X) if isinstance(X, np.matrix) else X
        if isinstance(X, list | tuple) and X and is_device_array(X[0]):
            X = on_host(X)
        X = check_array(X, dtype=None if keep else np.float64, ensure_all_finite=False, estimator=estimator)
    return backend.array(X)


def _sparse_on_host(value: Any) -> Any:
    return value.get() if type(value).__module__.startswith("cupyx.scipy.sparse") else value


def _canonical_csr(X: Any, estimator: Any) -> Any:
    if X.ndim != 2 or 0 in X.shape or X.dtype.kind == "c":
        check_array(X, accept_sparse=True, estimator=estimator)  # It has the words for these.
    X = sp.csr_array(X)
    if not X.has_canonical_format:
        X = X.copy()  # It may share the caller's arrays.
        X.sum_duplicates()
    return X.astype(np.float64, copy=False)


def on_host(value: Any) -> Any:
    """`value` with the arrays of other libraries in NumPy, also inside lists, tuples and dicts."""
    if value is None or isinstance(value, str | float | int | np.generic):
        return value
    if type(value) in (list, tuple):
        return type(value)(map(on_host, value))
    if type(value) is dict:
        return {on_host(key): on_host(item) for key, item in value.items()}
    if not compat.is_array_api_obj(value):
        return value
    array = to_host(value) if is_device_array(value) else np.asanyarray(value)
    return array if array.ndim else array[()]


def host_array(values: Any) -> HostArray:
    return np.asarray(on_host(values))


def host_y(y: Any) -> HostArray:
    """`y` as a dense array. A frame whose columns hold different types of number gives numbers, not objects."""
    if type(y) is np.ndarray:
        return y
    y = _sparse_on_host(y)
    array = y.toarray() if sp.issparse(y) else host_array(y)
    if array.dtype == object and hasattr(y, "columns") and array.ndim == 2 and array.shape[1] > 1:
        inferred = np.array(array.tolist())
        return inferred if inferred.dtype.kind in "biuf" else array
    return array


def checked_y(y: Any, n_samples: int, estimator: Any) -> HostArray:
    """A vector, or a matrix of two or more columns."""
    if y is None:
        raise ValueError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")
    if np.ma.is_masked(y):
        raise ValueError("y has masked (missing) values. Drop those samples.")
    y, names = host_y(y), getattr(y, "columns", None)
    if y.ndim not in (1, 2) or y.shape[1:] == (0,):
        raise ValueError(f"y should be a 1d array, or a 2d one with a column for each target. Got shape {y.shape}.")
    if y.shape[1:] == (1,):
        y = column_or_1d(y, warn=True)
    if len(y) != n_samples:
        raise ValueError(f"X and y have inconsistent numbers of samples: X has {n_samples}, and y has {len(y)}.")
    if y.dtype.kind == "c":
        raise ValueError("Complex data not supported: y must be real.")
    if y.dtype.kind == "f" and not np.isfinite(y).all():
        for_each_column(lambda column: checked_numbers("y", column), np.atleast_2d(y.T), names=names)  # To say where.
    return y


def for_each_column(function: Callable[..., Result], *by_column: Any, names: Any = None) -> list[Result]:
    """Apply `function` to what belongs to each column of y. If there are several, its errors say which."""
    results: list[Result] = []
    try:
        for arguments in zip(*by_column, strict=True):
            results.append(function(*arguments))
    except ValueError as error:
        if len(by_column[0]) == 1:
            raise
        name = "" if names is None else f" ({list(names)[len(results)]!r})"
        raise ValueError(f"In column {len(results)}{name} of y: {error}") from error
    return results


def checked_numbers(name: str, values: HostArray) -> HostArray:
    try:
        numbers = values.astype(np.float64, casting="same_kind" if values.dtype.kind == "c" else "unsafe")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold real numbers, none of them missing: {error}") from error
    if not np.isfinite(numbers).all():
        raise not_finite(name, numbers)
    return numbers


def encoded_labels(y: HostArray) -> tuple[HostArray, HostArray]:
    """The sorted classes in y's own dtype, and each sample's class number."""
    try:
        classes, labels = np.unique(y, return_inverse=True)
        missing = y.dtype.kind in "OmM" and any(label is None or label != label for label in classes)
    except TypeError as error:
        raise ValueError(
            f"Unknown label type: y mixes types or has missing values ({error}). Give every sample a label of one type."
        ) from error
    if missing:
        raise ValueError("Input y contains NaN or None. Drop those samples, or give them a label.")
    if y.dtype.kind in "fO":
        fractions = [label for label in classes.tolist() if isinstance(label, float) and label % 1]
        if fractions:
            raise ValueError(
                f"Unknown label type: continuous. y holds {fractions[0]}, and a classifier needs discrete "
                "classes. Was regression (SVR) meant?"
            )
    return classes, labels


def checked_weights(sample_weight: Any, n_samples: int) -> HostArray:
    if sample_weight is None:
        return np.ones(n_samples)
    weights = checked_numbers("sample_weight", host_array(sample_weight))
    if weights.shape not in ((), (n_samples,)):
        raise ValueError(f"sample_weight has shape {weights.shape}. Give one for each sample: ({n_samples},).")
    if weights.min() < 0:
        raise ValueError(f"Negative values in sample_weight, such as {weights.min()}. Use 0 to leave a sample out.")
    if not weights.any():
        raise ValueError(
            "Invalid input - all samples have zero or negative weights. sample_weight must contain at least "
            "one non-zero number."
        )
    if not math.isfinite(weights.sum() * n_samples):
        raise ValueError(f"sample_weight reaches {weights.max()}, and its sum overflows. Scale it down.")
    return np.broadcast_to(weights, n_samples).copy()


def host_score(metric: Callable[..., Any], y: Any, predicted: Any, sample_weight: Any) -> float:
    """One of scikit-learn's metrics, which take device arrays only when configured to."""
    [y], [predicted], [sample_weight] = map(computed, (y, predicted, sample_weight))  # Their sources are persisted.
    return float(
        metric(
            host_y(y) if sp.issparse(_sparse_on_host(y)) else on_host(y),
            on_host(predicted),
            sample_weight=on_host(sample_weight),
        )
    )


def share_of_exact_rows(y: Any, predicted: HostArray, sample_weight: Any) -> float:
    """Accuracy for several columns: a row counts if all of them are right. `accuracy_score` takes only two labels."""
    y = host_y(y)
    if y.shape != predicted.shape:
        raise ValueError(f"y has shape {y.shape}. Give a label for each sample and each output: {predicted.shape}.")
    return float(np.average((y == predicted).all(axis=1), weights=checked_weights(sample_weight, len(y))))
