"""The work of a search that one process does: fit and score some gammas on some folds."""

import copy
import inspect
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from sklearn import config_context, get_config
from sklearn.model_selection import ParameterGrid

from svm_xp.backends import HostArray, is_device_array
from svm_xp.estimators import fitting
from svm_xp.kernels import KernelSpec
from svm_xp.kernels.samples import take_samples
from svm_xp.problems.held_out import held_out_sums
from svm_xp.problems.model import Model
from svm_xp.problems.trainer import Data
from svm_xp.runtime.spans import spans
from svm_xp.solver import Limits

# Bounds the coefficients held at once, over all values of C and all folds of a batch.
MAX_COEFFICIENTS = 2**24
# These end the whole search. Any other error costs only its cell.
FATAL = CancelledError, MemoryError


class Part(NamedTuple):
    gamma: int  # A place on the grid's axis.
    folds: HostArray


class FoldBatch(NamedTuple):
    """Folds that are solved together, along the whole path of one gamma."""

    template: Any
    spec: KernelSpec | None  # None if working it out fails.
    gamma: int
    folds: list[int]
    places: list[dict[str, int]]


class Cell(NamedTuple):
    """One fit and its score."""

    place: dict[str, int]
    fold: int
    score: float
    fit_time: float
    score_time: float
    status: HostArray
    gap: HostArray
    fit_error: str = ""
    score_error: str = ""


class ProcessLock:
    """A lock that can be sent to another process, which gets a new one."""

    def __init__(self) -> None:
        self.lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessLock, ()


@dataclass(frozen=True, eq=False)
class Job:
    """A fold is a weighting in which the held-out rows have weight zero."""

    template: Any
    X: Any
    y: Any
    sample_weight: Any
    splits: list[tuple[HostArray, HostArray]]
    scorer: Callable[..., float]
    axes: dict[str, list[Any]]
    deadline: float | None  # On the clock of `time.time`.
    scoring: ProcessLock = field(default_factory=ProcessLock)

    def run(self, parts: list[Part], on_cell: Callable[[], Any] = lambda: None) -> list[Cell]:
        template, config = copy.copy(self.template), get_config()
        template.max_time = None if self.deadline is None else self.deadline - time.time()
        with fitting.checked(template, self.X, self.y, self.sample_weight) as (data, limits):
            batches = [batch for part in parts for batch in self._batches(template, data, part)]
            batches.sort(key=lambda batch: -getattr(batch.spec, "gamma", 0))  # The slowest first, to end together.
            at_once = min(len(batches), _room_for_batches(template, data, limits))
            limits = replace(limits, budget=limits.budget.split(at_once))

            def run_batch(batch: FoldBatch) -> list[Cell]:
                with config_context(**config | {"enable_metadata_routing": False}):
                    cells = self._run_or_split(batch, data, limits)
                for _ in cells:
                    on_cell()
                return cells

            return [cell for cells in data.backend.map_jobs(run_batch, batches, at_once) for cell in cells]

    @cached_property
    def _places(self) -> list[dict[str, int]]:
        """The path for one gamma. C is walked upwards, and epsilon to and fro, so that every step is short."""
        order = {name: np.argsort(values).tolist() for name, values in self.axes.items() if name != "gamma"}
        runs = [list(ParameterGrid(order | {"C": [C]})) for C in order["C"]]
        return [place for number, run in enumerate(runs) for place in (run if number % 2 else run[::-1])]

    def _batches(self, template: Any, data: Data, part: Part) -> Iterator[FoldBatch]:
        """Folds share kernel values, unless each has a gamma of its own from "scale"."""
        template = copy.copy(template)
        template.gamma = self.axes.get("gamma", ["scale"])[part.gamma]
        by_gamma: dict[float, FoldBatch] = {}
        for fold in part.folds.tolist():
            try:
                spec = fitting.kernel_spec(template, fitting.on_rows(data, self.splits[fold][0]))
            except ValueError:  # Its batch will meet the error again, and report it.
                yield FoldBatch(template, None, part.gamma, [fold], self._places)
            else:
                batch = by_gamma.setdefault(spec.gamma, FoldBatch(template, spec, part.gamma, [], self._places))
                batch.folds.append(fold)
        size = MAX_COEFFICIENTS // (len(self._places) * data.scheme.n_slots * len(data.labels))
        for batch in by_gamma.values():
            yield from (batch._replace(folds=batch.folds[some]) for some in spans(len(batch.folds), size))

    def _run_or_split(self, batch: FoldBatch, data: Data, limits: Limits) -> list[Cell]:
        """If a batch fails, its folds and then their cells are tried alone, so that only those that must fail do."""
        try:
            return list(self._run_batch(batch, data, limits))
        except FATAL:
            raise
        except Exception as error:
            failure = describe_error(error)
        if len(batch.folds) > 1:
            smaller = [batch._replace(folds=[fold]) for fold in batch.folds]
        elif len(batch.places) > 1:
            smaller = [batch._replace(places=[place]) for place in batch.places]
        else:
            place, nothing = batch.places[0] | {"gamma": batch.gamma}, np.zeros(0, int)
            return [Cell(place, batch.folds[0], math.nan, 0.0, 0.0, nothing, nothing, fit_error=failure)]
        return [cell for each in smaller for cell in self._run_or_split(each, data, limits)]

    def _run_batch(self, batch: FoldBatch, data: Data, limits: Limits) -> Iterator[Cell]:
        started = time.perf_counter()
        # Each fold has an estimator of its own, and so the same state of a random generator, as in GridSearchCV.
        estimators = [copy.copy(batch.template) for _ in batch.folds]
        for estimator in estimators:
            if "random_state" in vars(estimator):
                estimator.random_state = copy.deepcopy(estimator.random_state)
        on_subsets = [
            (estimator, self.splits[fold][0]) for estimator, fold in zip(estimators, batch.folds, strict=True)
        ]
        spec = batch.spec or fitting.kernel_spec(batch.template, fitting.on_rows(data, on_subsets[0][1]))
        settings = [{name: self.axes[name][index] for name, index in place.items()} for place in batch.places]
        grid = fitting.fit_grid(on_subsets, settings, data, spec, limits)
        n_cells = len(settings) * len(estimators)
        fit_time = (time.perf_counter() - started) / n_cells

        # scikit-learn's scorers ask about the held-out rows as they are. Another may ask about anything.
        is_plain = type(self.scorer).__module__.startswith("sklearn.")
        started, by_fold = time.perf_counter(), list(zip(*grid, strict=True))
        held_out = [(self.splits[fold][1], fits) for fold, fits in zip(batch.folds, by_fold, strict=True)]
        all_sums = held_out_sums(grid[0][0].trainer, held_out) if is_plain else None
        shared_time = (time.perf_counter() - started) / n_cells
        for weighting, (fold, fits) in enumerate(zip(batch.folds, by_fold, strict=True)):
            sums = all_sums[weighting] if all_sums else [None] * len(fits)
            for place, setting, fit, known_sums in zip(batch.places, settings, fits, sums, strict=True):
                model = fit.model(with_vectors=known_sums is None or callable(spec.name))
                estimator = self._as_fitted_on(fold, estimators[weighting], model, known_sums)
                vars(estimator).update(setting)
                with self.scoring.lock:  # A scorer need not be safe for threads.
                    started = time.perf_counter()
                    score, error = self._score(estimator, data, fold, knows_sums=known_sums is not None)
                times, machines = (fit_time, shared_time + time.perf_counter() - started), fit.machines
                yield Cell(
                    place | {"gamma": batch.gamma}, fold, score, *times, machines.status, machines.gap, "", error
                )

    def _as_fitted_on(self, fold: int, estimator: Any, model: Model, known_sums: HostArray | None) -> Any:
        """The estimator as if it had seen only the fold's training rows: `support_` counts among those."""
        train, shape = self.splits[fold][0], estimator.shape_fit_
        place = np.empty(shape[0], int)
        place[train[::-1]] = np.arange(len(train))[::-1]
        fitted = fitting.for_scorers(estimator, replace(model, support=place[model.support]), known_sums)
        fitted.shape_fit_ = len(train), *shape[1:]
        if model.kernel.name == "precomputed":
            fitted.shape_fit_, fitted.n_features_in_ = (len(train), len(train)), len(train)
            vars(fitted).pop("feature_names_in_", None)
        return fitted

    def _score(self, estimator: Any, data: Data, fold: int, *, knows_sums: bool) -> tuple[float, str]:
        """The scorer gets the held-out rows as the caller holds them. If it fails, the score is NaN, with the error."""
        train, test = self.splits[fold]
        if knows_sums and is_device_array(self.X):
            X = np.broadcast_to(0.0, (len(test), *estimator.shape_fit_[1:]))  # Only its shape is looked at.
        elif estimator.kernel == "precomputed":
            backend = data.backend
            X = data.home.array(backend.pick(data.X, backend.array(test[:, None]), backend.array(train[None, :])))
        else:
            X = take_samples(self.X if hasattr(self.X, "__len__") or hasattr(self.X, "shape") else data.X, test)
        options = {}
        if self.sample_weight is not None and _takes_weights(self.scorer):
            is_series = hasattr(self.sample_weight, "iloc")
            options["sample_weight"] = take_samples(self.sample_weight if is_series else data.weights, test)
        try:
            return float(self.scorer(estimator, X, take_samples(self.y, test), **options)), ""
        except FATAL:
            raise
        except Exception as error:
            return math.nan, describe_error(error)


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _room_for_batches(template: Any, data: Data, limits: Limits) -> int:
    """Much of a round is serial, so batches run side by side, as far as the budget holds all that each needs."""
    n_rows = len(data.labels)
    # A callable is promised one thread at a time. Small batches spend their time in Python, where threads take turns.
    if callable(template.kernel) or 3 * n_rows < 2 * data.backend.costs.max_whole:
        return 1
    n_numbers = data.X.nnz if sp.issparse(data.X) else math.prod(data.X.shape)
    each = 8 * (n_rows**2 + 4 * n_numbers)  # Its entries, and its copies of the data.
    return max(1, limits.budget.allow(data.backend.n_threads * each) // each)


def _takes_weights(scorer: Callable[..., float]) -> bool:
    if hasattr(scorer, "get_metadata_routing"):  # One of scikit-learn's, around a metric that may not.
        return "sample_weight" in scorer.get_metadata_routing().score.requests
    return "sample_weight" in inspect.signature(scorer).parameters
