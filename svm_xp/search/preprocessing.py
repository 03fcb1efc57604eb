"""A search whose folds each fit a transformer of their own, and so share no kernel values."""

import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, get_tags

from svm_xp.backends import HostArray
from svm_xp.kernels.samples import count_samples, take_samples
from svm_xp.problems.trainer import Data
from svm_xp.search.job import TRAIN, Cell, Job, OnCells, Part, Question


def pipeline_of(preprocessor: Any, estimator: Any) -> Pipeline:
    return Pipeline([("preprocessor", preprocessor), ("svm", estimator)])


def fit_preprocessor(preprocessor: Any, X: Any, y: Any, rows: HostArray | None = None) -> tuple[Any, Any]:
    """A clone that is fitted on these rows, or on all, and what it makes of them."""
    rows = np.arange(count_samples(X)) if rows is None else rows  # Taking them copies: it may work in place.
    fitted = clone(preprocessor)
    # A Pipeline also takes a transformer that has no `fit_transform`.
    steps = pipeline_of(fitted, "passthrough")
    return fitted, steps.fit_transform(_input_for(fitted, X, rows, rows), take_samples(y, rows))


def _input_for(preprocessor: Any, X: Any, rows: HostArray, train: HostArray) -> Any:
    """Of a square matrix, such as KernelCenterer takes, only the training rows' columns."""
    samples = take_samples(X, rows)
    is_square = hasattr(preprocessor, "__sklearn_tags__") and get_tags(preprocessor).input_tags.pairwise
    return _safe_indexing(samples, train, axis=1) if is_square else samples


@dataclass(frozen=True, eq=False, kw_only=True)
class PreprocessedJob(Job):
    preprocessor: Any

    def shares(self, n_jobs: int) -> list[list[Part]]:
        """A fold's gammas stay together where they can, so that its transformer is fitted once."""
        parts = [Part(gamma, np.array([fold])) for fold in range(len(self.splits)) for gamma in range(self.n_gammas)]
        return [[parts[i] for i in some] for some in np.array_split(np.arange(len(parts)), min(n_jobs, len(parts)))]

    def run(self, parts: list[Part], on_cells: OnCells = lambda _: None) -> list[Cell]:
        gammas_of: dict[int, list[int]] = {}
        for part in parts:
            gammas_of.setdefault(int(part.folds[0]), []).append(part.gamma)
        with config_context(enable_metadata_routing=False):
            return [cell for fold, gammas in gammas_of.items() for cell in self._run_fold(fold, gammas, on_cells)]

    def _run_fold(self, fold: int, gammas: list[int], on_cells: OnCells) -> list[Cell]:
        train = self.splits[fold][TRAIN]
        try:
            fitted, X = fit_preprocessor(self.preprocessor, self.X, self.y, train)
            own: dict[str, Any] = {"X": X, "y": take_samples(self.y, train), "sample_weight": self.weights_of(train)}
            own["splits"] = [(np.arange(len(train)), np.arange(0))]
            shared = {name: getattr(self, name) for name in ("template", "scoring", "sides", "axes", "deadline")}
            job = FoldJob(**own, **shared, whole=self, fold=fold, preprocessor=fitted)
            with job.checked(copy.copy(self.template)):  # Such as a fold of one class, or NaN from the transformer.
                pass
        except Exception as error:
            failure = self.scoring.tolerate(error)
            cells = [Cell.failed(place, gamma, fold, failure) for gamma in gammas for place in self.places]
            on_cells(cells)
            return cells
        return [cell._replace(fold=fold) for cell in job.run([Part(g, np.array([0])) for g in gammas], on_cells)]


@dataclass(frozen=True, eq=False, kw_only=True)
class FoldJob(Job):
    """Its data is one fold's training rows, transformed. The rows to score on come from the `whole` job."""

    whole: Job
    fold: int
    preprocessor: Any  # Fitted.
    transformed: dict[int, Any] = field(default_factory=dict)  # By side.

    @property
    def holds_scored_rows(self) -> bool:
        return False

    def question(self, estimator: Any, data: Data, fold: int, side: int) -> Question:
        whole, split = self.whole, self.whole.splits[self.fold]

        def samples() -> Any:
            return _input_for(self.preprocessor, whole.X, split[side], split[TRAIN])

        answers = take_samples(whole.y, split[side]), whole.weights_of(split[side])
        if not self.scoring.is_plain:
            return pipeline_of(self.preprocessor, estimator), samples(), *answers
        if side not in self.transformed:  # Training rows too: `transform` need not give what `fit_transform` gave.
            self.transformed[side] = self.preprocessor.transform(samples())
        return estimator, self.transformed[side], *answers
