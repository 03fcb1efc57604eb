"""The work of a search that one process does: fit and score some gammas on some folds."""

import copy
import inspect
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from sklearn import config_context, get_config
from sklearn.model_selection import ParameterGrid

from svm_xp.backends import HostArray, backend_of
from svm_xp.kernels import KernelSpec
from svm_xp.kernels.points import spans
from svm_xp.problems.held_out import HeldOutSums
from svm_xp.problems.trainer import Data, Trainer
from svm_xp.problems.training import fit_path
from svm_xp.solver import Limits

# Bounds the coefficients held at once, over all values of C and all folds of a batch.
MAX_COEFFICIENTS = 2**24
# Smaller batches spend their time in Python, where threads only take turns.
MIN_ROWS_SIDE_BY_SIDE = 1000


class Part(NamedTuple):
    gamma: int  # A place on the grid's axis.
    folds: HostArray


class FoldBatch(NamedTuple):
    """Folds that are solved together, along the whole path of one gamma."""

    template: Any
    spec: KernelSpec
    gamma: int
    folds: list[int]


class Cell(NamedTuple):
    """One fit and its score."""

    place: dict[str, int]
    fold: int
    score: float
    fit_time: float
    score_time: float
    status: HostArray
    gap: HostArray


@dataclass(frozen=True, eq=False)
class Job:
    """A fold is a weighting in which the held-out rows have weight zero."""

    template: Any
    X: Any
    y: HostArray
    sample_weight: Any
    splits: list[tuple[HostArray, HostArray]]
    scorer: Callable[..., float]
    axes: dict[str, list[Any]]
    deadline: float | None  # On the clock of `time.time`.

    def run(self, parts: list[Part], on_cell: Callable[[], Any] = lambda: None) -> list[Cell]:
        template, home = copy.copy(self.template), backend_of(self.X)
        template.max_time = None if self.deadline is None else self.deadline - time.time()
        backend = template._backend(home)
        limits, config, scoring = template._limits(backend), get_config(), threading.Lock()
        with backend.running(template.n_threads):
            data = template._checked_data(self.X, self.y, self.sample_weight, backend, home)
            batches = [batch for part in parts for batch in self._batches(template, data, part)]
            batches.sort(key=lambda batch: -batch.spec.gamma)  # The slowest first, so that threads end together.
            at_once = min(len(batches), _room_for_batches(template, data, limits))
            limits = replace(limits, budget=limits.budget.split(at_once))

            def run_batch(batch: FoldBatch) -> list[Cell]:
                cells = []
                with config_context(**config | {"enable_metadata_routing": False}):
                    for cell in self._run_batch(batch, data, limits, scoring):
                        cells.append(cell)
                        on_cell()
                return cells

            return [cell for cells in backend.map_jobs(run_batch, batches, at_once) for cell in cells]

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
        folds_by_kernel: dict[KernelSpec, list[int]] = defaultdict(list)
        for fold in part.folds.tolist():
            folds_by_kernel[template._kernel_spec(self._training_data(data, fold))].append(fold)
        size = MAX_COEFFICIENTS // (len(self._places) * data.scheme.n_slots * len(data.labels))
        for spec, folds in folds_by_kernel.items():
            for some in spans(len(folds), size):
                own = copy.copy(template)
                if "random_state" in vars(own):  # Batches must not race for a generator's numbers.
                    own.random_state = copy.deepcopy(own.random_state)
                yield FoldBatch(own, spec, part.gamma, folds[some])

    def _run_batch(self, batch: FoldBatch, data: Data, limits: Limits, scoring: Any) -> Iterator[Cell]:
        template, started = batch.template, time.perf_counter()
        settings = [{name: self.axes[name][index] for name, index in place.items()} for place in self._places]
        path = [replace(template._formulation(), **setting) for setting in settings]
        weightings = np.array([template._weighted(self._training_data(data, fold)).weights for fold in batch.folds])
        trainer = Trainer(data, batch.spec, path[0], limits, weightings)
        held_out = HeldOutSums(trainer, [self.splits[fold][1] for fold in batch.folds], len(path), template.tol)
        grid = fit_path(trainer, path, template.tol, template._calibration_rng, on_solved=held_out.read_gradients)
        fit_time = (time.perf_counter() - started) / (len(path) * len(weightings))

        # scikit-learn's scorers ask about the held-out rows as they are. Another may ask about anything.
        is_plain = type(self.scorer).__module__.startswith("sklearn.")
        for weighting, fold in enumerate(batch.folds):
            started, fits = time.perf_counter(), [step[weighting] for step in grid]
            sums = held_out.complete(weighting, fits) if is_plain else [None] * len(fits)
            shared_time = (time.perf_counter() - started) / len(fits)
            for place, setting, fit, known_sums in zip(self._places, settings, fits, sums, strict=True):
                estimator = template._for_scorers(fit.model(), known_sums)
                vars(estimator).update(setting)
                with scoring:  # A scorer need not be safe for threads.
                    started = time.perf_counter()
                    score = self._score(estimator, data, fold)
                times = fit_time, shared_time + time.perf_counter() - started
                yield Cell(place | {"gamma": batch.gamma}, fold, score, *times, fit.machines.status, fit.machines.gap)

    def _training_data(self, data: Data, fold: int) -> Data:
        return replace(data, weights=data.weights * np.bincount(self.splits[fold][0], minlength=len(data.weights)))

    def _score(self, estimator: Any, data: Data, fold: int) -> float:
        rows, X = self.splits[fold][1], data.X
        if hasattr(estimator, "feature_names_in_"):
            held_out = self.X.iloc[rows] if hasattr(self.X, "iloc") else self.X[rows]
        elif isinstance(X, list):
            held_out = [X[row] for row in rows]
        else:
            held_out = (
                data.home.sparse_matrix(X[rows]) if sp.issparse(X) else data.home.array(data.backend.take(X, rows))
            )
        weighted = self.sample_weight is not None and _takes_weights(self.scorer)
        options = {"sample_weight": data.weights[rows]} if weighted else {}
        return float(self.scorer(estimator, held_out, self.y[rows], **options))


def _room_for_batches(template: Any, data: Data, limits: Limits) -> int:
    """Much of a round is serial, so batches run side by side, as far as the budget holds all that each needs."""
    n_rows = len(data.labels)
    if callable(template.kernel) or n_rows < MIN_ROWS_SIDE_BY_SIDE:  # A callable is promised one thread at a time.
        return 1
    n_numbers = data.X.nnz if sp.issparse(data.X) else math.prod(data.X.shape)
    each = 8 * (n_rows**2 + 4 * n_numbers)  # Its entries, and its copies of the data.
    return max(1, limits.budget.allow(data.backend.n_threads * each) // each)


def _takes_weights(scorer: Callable[..., float]) -> bool:
    if hasattr(scorer, "get_metadata_routing"):  # One of scikit-learn's, around a metric that may not.
        return "sample_weight" in scorer.get_metadata_routing().score.requests
    return "sample_weight" in inspect.signature(scorer).parameters
