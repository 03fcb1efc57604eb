"""Dask arrays and frames as X: a fit where the rows are, and lazy predictions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial, wraps
from importlib import import_module
from operator import getitem
from typing import Any, TypeVar, cast

import numpy as np
import scipy.sparse as sp
from sklearn.utils.validation import check_is_fitted

from svm_xp.backends import backend_of
from svm_xp.backends.cuda.backend import cuda_device
from svm_xp.cluster.rows import ClusterRows
from svm_xp.cluster.shard import Resources
from svm_xp.cluster.trainer import ClusterData
from svm_xp.cluster.workers import Workers, computed, is_dask_collection, together, workers_of
from svm_xp.estimators import validation
from svm_xp.kernels.samples import check_finite, take_samples

Method = TypeVar("Method", bound=Callable[..., Any])


@contextmanager
def on_cluster(
    estimator: Any, client: Any, X: Any, y: Any, sample_weight: Any, cache_bytes: float | None
) -> Iterator[ClusterData]:
    """The checked data, with X on the workers and the rest here. Nothing stays on the workers afterwards."""
    if callable(estimator.kernel) or estimator.kernel == "precomputed":
        raise ValueError(
            f"kernel={estimator.kernel!r} cannot be fitted on a Dask cluster, where X must hold features for a "
            "built-in kernel. Choose one of those, or pass X.compute() to fit on this machine."
        )
    _check_dimensions(X)
    backend, future_type = backend_of(None), import_module("distributed").Future
    with workers_of(client) as workers, backend.running(estimator.n_threads):
        if estimator.device not in (None, "cpu"):
            workers.gather([workers.submit(own, cuda_device, estimator.device) for own in workers.addresses()])
        chunks, y, sample_weight = _under_way(workers, X, y, sample_weight)
        rows = ClusterRows(workers, chunks, partial(_checked_chunk, type(estimator).__name__))
        del chunks  # The shards are all that is needed now.
        y, sample_weight = (own.result() if isinstance(own, future_type) else own for own in (y, sample_weight))
        labels, targets, weights, scheme = estimator._learn_shapes(X._meta, rows, y, sample_weight)
        resources = Resources(
            estimator.device or ("cuda" if rows.is_on_gpu else "cpu"), estimator.n_threads, cache_bytes
        )
        yield ClusterData(rows, labels, targets, weights, scheme, backend, backend, resources)


def _under_way(workers: Workers, *values: Any) -> list[Any]:
    """Futures of the chunks of X, then the other values, with a future for each that is lazy."""
    X, *others = together(workers.client.persist, values)
    return [workers.compute(*_chunks_of(X)), *(workers.compute(v)[0] if is_dask_collection(v) else v for v in others)]


def _check_dimensions(X: Any) -> None:
    if X.ndim != 2:
        raise ValueError(
            f"X has {X.ndim} dimension(s), and must have 2. Reshape your data with X[:, None] or X.to_frame() if it "
            "has a single feature."
        )


def _chunks_of(X: Any) -> list[Any]:
    """Runs of whole rows. An array's steps are not fused, so that a `y` from the same source can share them."""
    if hasattr(X, "columns"):
        return X.to_delayed()
    return X.rechunk({1: -1}).to_delayed(optimize_graph=False)[:, 0].tolist()


def _checked_chunk(estimator_name: str, chunk: Any) -> Any:
    matrix = validation.checked_features(chunk, backend_of(None), estimator_name, None)
    check_finite(matrix)
    return matrix


def lazy_on_dask(method: Method) -> Method:
    """Make a method that predicts give a lazy Dask array for a Dask X, or a list of them where it gives a list."""

    @wraps(method)
    def predict(estimator: Any, X: Any) -> Any:
        if not is_dask_collection(X) or (X.ndim != 2 and callable(estimator.kernel)):
            return method(estimator, *computed(X))
        check_is_fitted(estimator)
        _check_dimensions(X)
        dask, array, chunks = import_module("dask"), import_module("dask.array"), _chunks_of(X)
        example = method(estimator, _example_row(estimator, X))  # It shows the result's form, and refuses a wrong X.
        empties = [own[:0] for own in example] if isinstance(example, list) else example[:0]
        model = dask.delayed(copy(estimator), traverse=False)  # A later fit does not change the result.
        results = [dask.delayed(_predict_chunk)(model, method.__name__, chunk, empties) for chunk in chunks]
        lengths = [np.nan] * len(chunks) if hasattr(X, "columns") else X.chunks[0]

        def joined(parts: list[Any], empty: Any) -> Any:
            shapes = [(length, *empty.shape[1:]) for length in lengths]
            return array.concatenate(
                [array.from_delayed(*both, meta=empty) for both in zip(parts, shapes, strict=True)]
            )

        if isinstance(example, list):
            return [joined([dask.delayed(getitem)(r, n) for r in results], own) for n, own in enumerate(empties)]
        return joined(results, empties)

    return cast(Method, predict)


def _example_row(estimator: Any, X: Any) -> Any:
    if callable(estimator.kernel) and estimator._model.support.size:
        return take_samples(estimator._model.support_vectors, np.zeros(1, int))
    if hasattr(X, "columns"):
        return type(X._meta)(np.zeros((1, len(X.columns))), columns=X.columns)
    row = np.zeros((1, estimator.n_features_in_ if np.isnan(X.shape[1]) else X.shape[1]))
    return row if sp.issparse(X._meta) else backend_of(X._meta).array(row)


def _predict_chunk(estimator: Any, method: str, chunk: Any, empty: Any) -> Any:
    return getattr(estimator, method)(chunk) if chunk.shape[0] else empty
