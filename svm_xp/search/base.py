"""The course of a search: lay out the grid, share it among jobs, rank the cells, refit the best."""

import time
import warnings
from collections import Counter
from collections.abc import Callable
from numbers import Integral
from typing import Any, ClassVar, Self

import joblib
import numpy as np
import scipy.sparse as sp
from joblib.parallel import get_active_backend
from scipy.stats import rankdata
from sklearn import get_config
from sklearn.base import is_classifier
from sklearn.exceptions import FitFailedWarning
from sklearn.metrics import check_scoring
from sklearn.model_selection import ParameterGrid, check_cv
from sklearn.utils import Tags
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter, MethodMapping, process_routing
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import check_is_fitted

from svm_xp.backends import HostArray, is_device_array
from svm_xp.estimators import fitting, validation
from svm_xp.estimators.base import BaseSVM
from svm_xp.estimators.gamma import KERNELS_WITH_GAMMA, resolve_gamma
from svm_xp.estimators.parameters import check_parameter, check_parameters, draft_of
from svm_xp.estimators.reporting import open_bar, warn_unless_converged
from svm_xp.problems.trainer import Data
from svm_xp.search.job import Cell, Job, Part
from svm_xp.storage.storable import Storable

GRID_FACTOR = 4.0
RESULTS = "best_params_", "best_score_", "best_index_", "cv_results_", "n_splits_", "refit_time_"


def geometric_grid(middle: float, count: int) -> list[float]:
    return [middle * GRID_FACTOR ** (step - count // 2) for step in range(count)]


def _report_failures(cells: list[Cell]) -> None:
    """As GridSearchCV does: a warning for the cells that score NaN, or an error if no fit succeeded."""
    fit_errors = Counter(cell.fit_error for cell in cells if cell.fit_error)
    score_errors = Counter(cell.score_error for cell in cells if cell.score_error)

    def listed(errors: Counter[str]) -> str:
        return "".join(f"\n{count} with {error}" for error, count in errors.most_common(5))

    if fit_errors.total() == len(cells):
        raise ValueError(f"All the {len(cells)} fits failed:{listed(fit_errors)}")
    if fit_errors.total() + score_errors.total() == len(cells):
        raise ValueError(f"Scoring failed for every fit:{listed(score_errors)}")
    if fit_errors:
        message = f"{fit_errors.total()} fits failed out of a total of {len(cells)}, and score NaN:{listed(fit_errors)}"
        warnings.warn(message, FitFailedWarning, stacklevel=4)
    if score_errors:
        warnings.warn(f"Scoring failed, and gives NaN:{listed(score_errors)}", UserWarning, stacklevel=4)


class BaseSearch(Storable):
    _estimator_class: type[BaseSVM]
    __metadata_request__fit: ClassVar = {"groups": UNUSED}  # The splitter asks for it, if it does.
    Cs: Any
    gammas: Any
    cv: Any
    scoring: Any
    n_jobs: int | None
    kernel: Any
    verbose: bool | int
    max_time: float | None

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Score every cell of the grid on every fold, then fit the best cell to all the data.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Training data, or the square Gram matrix if `kernel="precomputed"`.
        y : array-like of shape (n_samples,)
            Class labels, or numbers for regression.
        sample_weight : array-like of shape (n_samples,), default=None
            Weights for training, and for a scorer that takes them.
        groups : array-like of shape (n_samples,), default=None
            For a splitter that keeps groups together.

        Returns
        -------
        self : object
        """
        with draft_of(self) as draft:
            draft._fit(X, y, sample_weight, groups)
        return self

    def predict(self, X: Any) -> Any:
        """Call `predict` of `best_estimator_`."""
        return self._best().predict(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Score `best_estimator_` by `scoring`, as `GridSearchCV` does."""
        weights = {} if sample_weight is None else {"sample_weight": sample_weight}
        if self.scoring is None:
            return self._best().score(X, y, **weights)
        y = validation.host_array(y)
        weights = {name: validation.host_array(value) for name, value in weights.items()}
        return float(check_scoring(self, self.scoring)(fitting.for_scorers(self._best()), X, y, **weights))

    def to_sklearn(self) -> Any:
        """Call `to_sklearn` of `best_estimator_`."""
        return self._best().to_sklearn()

    def _fit(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> None:
        check_parameters(self)
        deadline = None if self.max_time is None else time.time() + self.max_time  # Other machines read it.
        template = self._template()
        if isinstance(self.scoring, list | tuple | set | dict):
            raise ValueError(f"scoring={self.scoring!r} names several scores. Give one, to choose the best cell by.")
        scorer = check_scoring(template, self.scoring)
        with fitting.checked(template, X, y, sample_weight) as (data, _):
            fitting.bounding_weights(template, data)
            axes = self._axes(data)
        host_y = validation.host_array(y).reshape(-1)
        splits = self._splits(X if hasattr(X, "iloc") else data.X, host_y, groups)
        given_y = y if hasattr(y, "to_numpy") else host_y  # A scorer may read its index.
        job = Job(self._template(), X, given_y, validation.on_host(sample_weight), splits, scorer, axes, deadline)
        cells = self._run(job)
        _report_failures(cells)
        self._tabulate(axes, cells, len(splits))
        status, gap = (np.concatenate([getattr(cell, name) for cell in cells]) for name in ("status", "gap"))
        warn_unless_converged(status, gap, template.tol)

        started = time.perf_counter()
        best = self._template().set_params(**self.best_params_)
        best.max_time = None if deadline is None else max(deadline - time.time(), 1e-9)
        best.fit(X, y, sample_weight).set_params(max_time=self.max_time)
        self.refit_time_ = time.perf_counter() - started
        self._adopt(best)

    def _template(self) -> Any:
        shared = self._estimator_class().get_params().keys() - {"verbose"}
        return self._estimator_class(**{name: value for name, value in vars(self).items() if name in shared})

    def _axes(self, data: Data, unit_of_C: float = 1.0) -> dict[str, list[Any]]:
        def around_scale(count: int) -> list[float]:
            return geometric_grid(resolve_gamma("scale", self.kernel, data.X, data.weights, data.backend), count)

        axes = {"C": self._axis("C", self.Cs, lambda count: [unit_of_C * GRID_FACTOR ** (i - 1) for i in range(count)])}
        if self.kernel in KERNELS_WITH_GAMMA or not isinstance(self.gammas, Integral):
            axes["gamma"] = self._axis("gamma", self.gammas, around_scale)
        return axes

    def _axis(self, name: str, given: Any, default: Callable[[int], list[float]]) -> list[Any]:
        if isinstance(given, Integral) and int(given) >= 1:
            return default(int(given))
        if np.ndim(np.asarray(given, dtype=object)) != 1 or not len(given):
            raise ValueError(f"{name}s={given!r} must be a count of at least 1, or a sequence of values for {name}.")
        for value in given:
            check_parameter(self, name, value, f"{name}s")
        return list(given)

    def _splits(self, X: Any, y: HostArray, groups: Any) -> list[tuple[HostArray, HostArray]]:
        if is_classifier(self):
            check_classification_targets(y)  # Splitters and scorers know fewer kinds of label than we do.
        cv = check_cv(self.cv, y, classifier=is_classifier(self))
        options = {"groups": validation.on_host(groups)}
        if get_config()["enable_metadata_routing"]:
            options = {name: value for name, value in options.items() if value is not None}
            options = process_routing(self, "fit", **options).splitter.split if options else {}
        rows = np.arange(len(y))
        samples = rows[:, None] if is_device_array(X) or sp.issparse(X) else X
        splits = [(rows[train], rows[test]) for train, test in map(validation.on_host, cv.split(samples, y, **options))]
        if not splits:
            raise ValueError(f"cv={self.cv!r} gave no folds. A generator can be used only once: pass a list.")
        return splits

    def _run(self, job: Job) -> list[Cell]:
        """One task for each job, so that the data travels once to each, and again if a worker dies."""
        n_jobs = joblib.effective_n_jobs(self.n_jobs)
        n_gammas, n_folds = len(job.axes.get("gamma", [None])), len(job.splits)
        fold_groups = np.array_split(np.arange(n_folds), min(n_folds, n_jobs // np.gcd(n_jobs, n_gammas)))
        parts = [Part(gamma, folds) for gamma in range(n_gammas) for folds in fold_groups]
        n_tasks = min(n_jobs, len(parts))
        total = len(ParameterGrid(job.axes)) * n_folds
        with open_bar(total=total, desc=type(self).__name__, unit="fit", disable=not self.verbose) as bar:
            if n_tasks == 1:
                return job.run(parts, bar.update)
            cells = []
            as_they_end = get_active_backend()[0].supports_return_generator
            parallel = Parallel(self.n_jobs, batch_size=1, return_as="generator" if as_they_end else "list")
            for done in parallel(delayed(job.run)(parts[task::n_tasks]) for task in range(n_tasks)):
                cells += done
                bar.update(len(done))
            return cells

    def _tabulate(self, axes: dict[str, list[Any]], cells: list[Cell], n_splits: int) -> None:
        names = sorted(axes)  # The order of GridSearchCV.
        tables = np.empty((3, *(len(axes[name]) for name in names), n_splits))
        for cell in cells:
            place: Any = slice(None), *(cell.place[name] for name in names), cell.fold
            tables[place] = cell.fit_time, cell.score_time, cell.score
        params = list(ParameterGrid(axes))
        results: dict[str, Any] = {"params": params}
        for name in names:
            values = [cell[name] for cell in params]
            results[f"param_{name}"] = np.array(values, object if any(isinstance(v, str) for v in values) else None)
        for name, table in zip(("fit_time", "score_time", "test_score"), tables.reshape(3, -1, n_splits), strict=True):
            results[f"mean_{name}"], results[f"std_{name}"] = table.mean(axis=1), table.std(axis=1)
        results |= {f"split{fold}_test_score": tables[2, ..., fold].ravel() for fold in range(n_splits)}
        means = results["mean_test_score"]
        if np.isnan(means).all():
            raise ValueError("Every cell has a NaN score on some fold. Use larger folds, or another scoring.")
        results["rank_test_score"] = rankdata(-np.where(np.isnan(means), -np.inf, means), "min").astype(np.int32)
        self.cv_results_, self.n_splits_ = results, n_splits
        self.best_index_ = int(results["rank_test_score"].argmin())
        self.best_params_, self.best_score_ = params[self.best_index_], float(means[self.best_index_])

    def _adopt(self, best: Any) -> None:
        self.best_estimator_ = best
        for name in "n_features_in_", "feature_names_in_", "n_iter_":
            vars(self).pop(name, None)
            if hasattr(best, name):
                setattr(self, name, getattr(best, name))

    def _best(self) -> Any:
        check_is_fitted(self, "best_estimator_")
        return self.best_estimator_

    def _fitted_state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in RESULTS} | {
            "best_estimator_": self.best_estimator_.__getstate__()
        }

    def _restore(self, fitted: dict[str, Any]) -> None:
        vars(self).update({name: fitted[name] for name in RESULTS})
        best = self._estimator_class()
        best.__setstate__(fitted["best_estimator_"])
        self._adopt(best)

    def get_metadata_routing(self) -> Any:
        """With metadata routing on, `groups` goes to a splitter that asks for it."""
        router = MetadataRouter(owner=self).add_self_request(self)
        return router.add(splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split"))

    def __sklearn_is_fitted__(self) -> bool:
        return "best_estimator_" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()  # type: ignore[misc]
        tags.input_tags = self._template().__sklearn_tags__().input_tags
        return tags
