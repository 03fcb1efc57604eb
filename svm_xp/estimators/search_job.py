"""The work of a search that one process does: fit and score some gammas on some folds."""

import copy
import inspect
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from sklearn import config_context
from sklearn.model_selection import ParameterGrid

from svm_xp.backends import HostArray, backend_of, select_backend
from svm_xp.kernels import KernelSpec
from svm_xp.kernels.points import spans
from svm_xp.problems.model import Model
from svm_xp.problems.trainer import Data, Trainer
from svm_xp.problems.training import fit_path
from svm_xp.solver import Limits

# Bounds the coefficients held at once, over all values of C and all folds of a batch.
MAX_COEFFICIENTS = 2**24


class Part(NamedTuple):
    gamma: int  # A place on the grid's axis.
    folds: HostArray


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
        backend = select_backend(home, template.device)
        limits, cells = template._limits(backend), []
        with backend.running(template.n_threads):
            data = template._checked_data(self.X, self.y, self.sample_weight, backend, home)
            for part in parts:
                for cell in self._run_part(template, data, part, limits):
                    cells.append(cell)
                    on_cell()
        return cells

    def _run_part(self, template: Any, data: Data, part: Part, limits: Limits) -> Iterator[Cell]:
        template.gamma = self.axes.get("gamma", ["scale"])[part.gamma]
        # C is walked upwards, and epsilon downwards: each step then only adds to the last solution.
        order = {name: np.argsort(values).tolist() for name, values in self.axes.items() if name != "gamma"}
        order |= {name: order[name][::-1] for name in order.keys() & {"epsilon"}}
        places = sorted(ParameterGrid(order), key=lambda place: -self.axes.get("epsilon", [0])[place.get("epsilon", 0)])
        settings = [{name: self.axes[name][index] for name, index in place.items()} for place in places]
        path = [replace(template._formulation(), **setting) for setting in settings]

        # Folds share kernel values, unless each has a gamma of its own from "scale".
        folds_by_kernel: dict[KernelSpec, list[int]] = defaultdict(list)
        for fold in part.folds.tolist():
            folds_by_kernel[template._kernel_spec(self._training_data(data, fold))].append(fold)
        batch_size = MAX_COEFFICIENTS // (len(path) * data.scheme.n_slots * len(data.labels))
        for spec, folds in folds_by_kernel.items():
            for batch in spans(len(folds), batch_size):
                started = time.perf_counter()
                weightings = np.array([template._weighted(self._training_data(data, f)).weights for f in folds[batch]])
                trainer = Trainer(data, spec, path[0], limits, weightings)
                stages = fit_path(trainer, path, template.tol, template._calibration_rng)
                fit_time = (time.perf_counter() - started) / (len(path) * len(weightings))
                for place, setting, models in zip(places, settings, stages, strict=True):
                    for fold, model in zip(folds[batch], models, strict=True):
                        started = time.perf_counter()
                        score = self._score(template, setting, model, data, fold)
                        times = fit_time, time.perf_counter() - started
                        yield Cell(place | {"gamma": part.gamma}, fold, score, *times, model.status, model.gap)

    def _training_data(self, data: Data, fold: int) -> Data:
        return replace(data, weights=data.weights * np.bincount(self.splits[fold][0], minlength=len(data.weights)))

    def _score(self, template: Any, setting: dict[str, Any], model: Model, data: Data, fold: int) -> float:
        estimator = template._for_scorers(model)
        vars(estimator).update(setting)
        rows, X = self.splits[fold][1], data.X
        if hasattr(template, "feature_names_in_"):
            held_out = self.X.iloc[rows] if hasattr(self.X, "iloc") else self.X[rows]
        elif isinstance(X, list):
            held_out = [X[row] for row in rows]
        else:
            held_out = (
                data.home.sparse_matrix(X[rows]) if sp.issparse(X) else data.home.array(data.backend.take(X, rows))
            )
        weighted = self.sample_weight is not None and _takes_weights(self.scorer)
        options = {"sample_weight": data.weights[rows]} if weighted else {}
        with config_context(enable_metadata_routing=False):
            return float(self.scorer(estimator, held_out, self.y[rows], **options))


def _takes_weights(scorer: Callable[..., float]) -> bool:
    if hasattr(scorer, "get_metadata_routing"):  # One of scikit-learn's, around a metric that may not.
        return "sample_weight" in scorer.get_metadata_routing().score.requests
    return "sample_weight" in inspect.signature(scorer).parameters
