"""The steps from an estimator's parameters to solved problems. A fit and a search take the same ones."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from svm_xp.backends import Backend, HostArray, backend_of
from svm_xp.cluster.trainer import ClusterData, ClusterTrainer
from svm_xp.cluster.workers import client_for, computed
from svm_xp.estimators.dask_inputs import on_cluster
from svm_xp.estimators.gamma import resolve_gamma
from svm_xp.kernels import KernelSpec
from svm_xp.problems.model import Model
from svm_xp.problems.trainer import Data, Trainer, Watcher
from svm_xp.problems.training import Fit, fit_path
from svm_xp.runtime.budget import Budget
from svm_xp.solver import Limits
from svm_xp.solver.limits import NO_LIMIT

TINY_WORK = 2**17  # Rows times rows times features.


def is_tiny(estimator: Any, X: Any, n_others: int | None = None) -> bool:
    """Whether comparing X with so many rows, or with itself, would start no thread. Then none need be arranged."""
    is_plain = type(X) is np.ndarray and X.ndim == 2 and not callable(estimator.kernel)
    return is_plain and X.size * (n_others or len(X)) < TINY_WORK


@contextmanager
def checked(estimator: Any, X: Any, y: Any, sample_weight: Any) -> Iterator[tuple[Data, Limits]]:
    """Hold the estimator's device and threads, and check the data. The estimator learns its shape and classes."""
    home = backend_of(X)
    backend = estimator._backend(home)
    limits = _limits(estimator, backend)
    with backend.running(0 if is_tiny(estimator, X) else estimator.n_threads):
        yield estimator._checked_data(X, y, sample_weight, backend, home), limits


@contextmanager
def checked_where_it_is(estimator: Any, X: Any, y: Any, sample_weight: Any) -> Iterator[tuple[Data, Limits]]:
    """`checked`, but with a Dask client active, the rows of a Dask X stay on its cluster."""
    if (client := client_for(X)) is None:
        with checked(estimator, *computed(X, y, sample_weight)) as both:
            yield both
    else:
        limits = _limits(estimator, backend_of(None))
        with on_cluster(estimator, client, X, y, sample_weight, _cache_bytes(estimator)) as data:
            yield data, limits


def _cache_bytes(estimator: Any) -> float | None:
    return None if isinstance(estimator.cache_size, str) else float(estimator.cache_size) * 2**20


def _limits(estimator: Any, backend: Backend) -> Limits:
    return Limits(
        Budget.of(backend, _cache_bytes(estimator)),
        NO_LIMIT if estimator.max_iter == -1 else min(int(estimator.max_iter), NO_LIMIT),
        bool(estimator.shrinking),
        None if estimator.max_time is None else time.monotonic() + estimator.max_time,
    )


def on_rows(data: Data, rows: HostArray | None) -> Data:
    """The data with weight only on these rows, which may repeat, or on all of them."""
    return (
        data if rows is None else replace(data, weights=data.weights * np.bincount(rows, minlength=len(data.weights)))
    )


def kernel_spec(estimator: Any, data: Data) -> KernelSpec:
    gamma = resolve_gamma(estimator.gamma, estimator.kernel, data.X, data.weights, data.backend)
    return KernelSpec(estimator.kernel, gamma, int(estimator.degree), float(estimator.coef0))


def bounding_weights(estimator: Any, data: Data) -> HostArray:
    """Sample weights times class weights. Those that leave nothing to fit are refused."""
    return estimator._weighted(data).weights


def fit_grid(
    on_subsets: Sequence[tuple[Any, HostArray | None]],
    settings: Sequence[dict[str, Any]],
    data: Data,
    spec: KernelSpec,
    limits: Limits,
    watcher: Watcher | None = None,
    earlier: Model | None = None,
) -> list[list[Fit]]:
    """For each setting, such as a value of C, a fit of each estimator on its rows. They differ only in their seeds."""
    weightings, folds = [], []
    for estimator, rows in on_subsets:
        weightings.append(bounding_weights(estimator, on_rows(data, rows)))
        folds.append(
            estimator._calibration_folds(data, np.arange(len(data.weights)) if rows is None else rows, weightings[-1])
        )
    path = [replace(estimator._formulation(), **setting) for setting in settings]
    kind = ClusterTrainer if isinstance(data, ClusterData) else Trainer
    trainer = kind(data, spec, path[0], limits, np.array(weightings), watcher)
    return fit_path(trainer, path, estimator.tol, folds, earlier)


def for_scorers(estimator: Any, model: Model | None = None, known_sums: HostArray | None = None) -> Any:
    """A copy, fitted with `model`, whose results are on the host: scikit-learn's metrics need that."""
    twin = object.__new__(type(estimator))
    twin.__dict__ = {**vars(estimator), "_results_on_host": True, "_known_sums": known_sums}
    twin._adopt(model or estimator._model, backend_of(None))
    return twin
