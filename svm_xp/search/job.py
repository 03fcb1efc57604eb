"""The work of a search that one process does: fit and score some gammas on some folds."""

import copy
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from sklearn import config_context, get_config
from sklearn.model_selection import ParameterGrid

from svm_xp.backends import HostArray
from svm_xp.estimators import fitting
from svm_xp.kernels import KernelSpec
from svm_xp.kernels.samples import take_samples
from svm_xp.problems.held_out import held_out_sums
from svm_xp.problems.model import Model
from svm_xp.problems.trainer import Data
from svm_xp.problems.training import Fit
from svm_xp.runtime.spans import spans
from svm_xp.search.scoring import Scores, Scoring
from svm_xp.solver import Limits

# Bounds the coefficients held at once, over all values of C and all folds of a batch.
MAX_COEFFICIENTS = 2**24
TRAIN, TEST = 0, 1  # The sides of a split.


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
    scores: dict[int, Scores]  # By side.
    fit_time: float
    score_time: float
    status: HostArray
    gap: HostArray
    fit_error: str = ""

    @staticmethod
    def failed(place: dict[str, int], gamma: int, fold: int, error: str) -> "Cell":
        return Cell(place | {"gamma": gamma}, fold, {}, 0.0, 0.0, np.zeros(0, int), np.zeros(0), error)


OnCells = Callable[[list[Cell]], Any]
Question = tuple[Any, Any, Any, Any]  # What a scorer is given: an estimator, X, y and weights.


@dataclass(frozen=True, eq=False)
class Job:
    """A fold is a weighting in which the held-out rows have weight zero."""

    template: Any
    X: Any
    y: Any
    sample_weight: Any
    splits: list[tuple[HostArray, HostArray]]
    scoring: Scoring
    sides: list[int]  # To score on.
    axes: dict[str, list[Any]]
    deadline: float | None  # On the clock of `time.time`.

    @property
    def n_gammas(self) -> int:
        return len(self.axes.get("gamma", [None]))

    def shares(self, n_jobs: int) -> list[list[Part]]:
        """The parts for each of at most `n_jobs` tasks. A gamma's folds stay together where they can."""
        n_folds = len(self.splits)
        fold_groups = np.array_split(np.arange(n_folds), min(n_folds, n_jobs // math.gcd(n_jobs, self.n_gammas)))
        parts = [Part(gamma, folds) for gamma in range(self.n_gammas) for folds in fold_groups]
        n_tasks = min(n_jobs, len(parts))
        return [parts[task::n_tasks] for task in range(n_tasks)]

    def run(self, parts: list[Part], on_cells: OnCells = lambda _: None) -> list[Cell]:
        template, config = copy.copy(self.template), get_config()
        with self.checked(template) as (data, limits):
            batches = [batch for part in parts for batch in self._batches(template, data, part)]
            batches.sort(key=lambda batch: -getattr(batch.spec, "gamma", 0))  # The slowest first, to end together.
            at_once = min(len(batches), _room_for_batches(template, data, limits))
            limits = replace(limits, budget=limits.budget.split(at_once))

            def run_batch(batch: FoldBatch) -> list[Cell]:
                with config_context(**config | {"enable_metadata_routing": False}):
                    cells = self._run_or_split(batch, data, limits)
                with self.scoring.one_at_a_time.lock:
                    on_cells(cells)
                return cells

            return [cell for cells in data.backend.map_jobs(run_batch, batches, at_once) for cell in cells]

    def checked(self, estimator: Any) -> AbstractContextManager[tuple[Data, Limits]]:
        estimator.max_time = None if self.deadline is None else self.deadline - time.time()
        return fitting.checked(estimator, self.X, self.y, self.sample_weight)

    @cached_property
    def places(self) -> list[dict[str, int]]:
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
                spec = fitting.kernel_spec(template, fitting.on_rows(data, self.splits[fold][TRAIN]))
            except ValueError:  # Its batch will meet the error again, and report it.
                yield FoldBatch(template, None, part.gamma, [fold], self.places)
            else:
                batch = by_gamma.setdefault(spec.gamma, FoldBatch(template, spec, part.gamma, [], self.places))
                batch.folds.append(fold)
        size = MAX_COEFFICIENTS // (len(self.places) * data.scheme.n_slots * len(data.labels))
        for batch in by_gamma.values():
            yield from (batch._replace(folds=batch.folds[some]) for some in spans(len(batch.folds), size))

    def _run_or_split(self, batch: FoldBatch, data: Data, limits: Limits) -> list[Cell]:
        """If a batch fails, its folds and then their cells are tried alone, so that only those that must fail do."""
        try:
            return list(self._run_batch(batch, data, limits))
        except Exception as error:
            failure = self.scoring.tolerate(error)
        if len(batch.folds) > 1:
            smaller = [batch._replace(folds=[fold]) for fold in batch.folds]
        elif len(batch.places) > 1:
            smaller = [batch._replace(places=[place]) for place in batch.places]
        else:
            return [Cell.failed(batch.places[0], batch.gamma, batch.folds[0], failure)]
        return [cell for each in smaller for cell in self._run_or_split(each, data, limits)]

    def _run_batch(self, batch: FoldBatch, data: Data, limits: Limits) -> Iterator[Cell]:
        started = time.perf_counter()
        # Each fold has an estimator of its own, and so the same state of a random generator, as in GridSearchCV.
        estimators = [copy.copy(batch.template) for _ in batch.folds]
        for estimator in estimators:
            if "random_state" in vars(estimator):
                estimator.random_state = copy.deepcopy(estimator.random_state)
        on_subsets = [
            (estimator, self.splits[fold][TRAIN]) for estimator, fold in zip(estimators, batch.folds, strict=True)
        ]
        spec = batch.spec or fitting.kernel_spec(batch.template, fitting.on_rows(data, on_subsets[0][1]))
        settings = [{name: self.axes[name][index] for name, index in place.items()} for place in batch.places]
        grid = fitting.fit_grid(on_subsets, settings, data, spec, limits)
        n_cells = len(settings) * len(estimators)
        fit_time = (time.perf_counter() - started) / n_cells

        started, by_fold = time.perf_counter(), list(zip(*grid, strict=True))
        test_sums = self._known_sums(TEST, batch.folds, by_fold)
        shared_time = (time.perf_counter() - started) / n_cells
        for fold, estimator, fits, own_sums in zip(batch.folds, estimators, by_fold, test_sums, strict=True):
            sums = {TEST: own_sums}
            if TRAIN in self.sides:  # A fold at a time, since these are many.
                [sums[TRAIN]] = self._known_sums(TRAIN, [fold], [fits])
            for step, (place, setting, fit) in enumerate(zip(batch.places, settings, fits, strict=True)):
                model = fit.model(with_vectors=callable(spec.name) or any(own[step] is None for own in sums.values()))
                scores, seconds = {}, {}
                for side in self.sides:
                    fitted = self._as_fitted_on(fold, estimator, model, sums[side][step])
                    vars(fitted).update(setting)
                    scores[side], seconds[side] = self._score(fitted, data, fold, side)
                times, machines = (fit_time, shared_time + seconds[TEST]), fit.machines
                yield Cell(place | {"gamma": batch.gamma}, fold, scores, *times, machines.status, machines.gap)

    def _known_sums(self, side: int, folds: list[int], by_fold: Sequence[Sequence[Fit]]) -> Sequence[Sequence[Any]]:
        """For each fold and fit, the kernel's part of its decisions on one side, or None if it is to predict."""
        rows_and_fits = [(self.splits[fold][side], fits) for fold, fits in zip(folds, by_fold, strict=True)]
        can_know = self.scoring.is_plain and self.holds_scored_rows
        sums = held_out_sums(by_fold[0][0].trainer, rows_and_fits) if can_know else None
        return sums or [[None] * len(fits) for fits in by_fold]

    @property
    def holds_scored_rows(self) -> bool:
        return True

    def _as_fitted_on(self, fold: int, estimator: Any, model: Model, known_sums: HostArray | None) -> Any:
        """The estimator as if it had seen only the fold's training rows: `support_` counts among those."""
        train, shape = self.splits[fold][TRAIN], estimator.shape_fit_
        place = np.empty(shape[0], int)
        place[train[::-1]] = np.arange(len(train))[::-1]
        fitted = fitting.for_scorers(estimator, replace(model, support=place[model.support]), known_sums)
        fitted.shape_fit_ = len(train), *shape[1:]
        if model.kernel.name == "precomputed":
            fitted.shape_fit_, fitted.n_features_in_ = (len(train), len(train)), len(train)
            vars(fitted).pop("feature_names_in_", None)
        return fitted

    def _score(self, estimator: Any, data: Data, fold: int, side: int) -> tuple[Scores, float]:
        """The scores, and the seconds that they took."""
        with self.scoring.one_at_a_time.lock:
            started = time.perf_counter()
            try:
                scores = self.scoring.measure(*self.question(estimator, data, fold, side))
            except Exception as error:
                scores = Scores({}, [self.scoring.tolerate(error)])
            return scores, time.perf_counter() - started

    def question(self, estimator: Any, data: Data, fold: int, side: int) -> Question:
        """The scorer gets the rows as the caller holds them."""
        train, rows = self.splits[fold][TRAIN], self.splits[fold][side]
        if estimator._known_sums is not None and not hasattr(estimator, "feature_names_in_"):
            X = np.broadcast_to(0.0, (len(rows), *estimator.shape_fit_[1:]))  # Only its shape is looked at.
        elif estimator.kernel == "precomputed":
            backend = data.backend
            X = data.home.array(backend.pick(data.X, backend.array(rows[:, None]), backend.array(train[None, :])))
        else:
            X = take_samples(self.X if hasattr(self.X, "__len__") or hasattr(self.X, "shape") else data.X, rows)
        return estimator, X, take_samples(self.y, rows), self.weights_of(rows)

    def weights_of(self, rows: HostArray) -> Any:
        return None if self.sample_weight is None else take_samples(self.sample_weight, rows)


def _room_for_batches(template: Any, data: Data, limits: Limits) -> int:
    """Much of a round is serial, so batches run side by side, as far as the budget holds all that each needs."""
    n_rows = len(data.labels)
    # A callable is promised one thread at a time. Small batches spend their time in Python, where threads take turns.
    if callable(template.kernel) or 3 * n_rows < data.backend.costs.max_whole:
        return 1
    n_numbers = data.X.nnz if sp.issparse(data.X) else math.prod(data.X.shape)
    each = 8 * (n_rows**2 + 4 * n_numbers)  # Its entries, and its copies of the data.
    return max(1, limits.budget.allow(data.backend.n_threads * each) // each)
