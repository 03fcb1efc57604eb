"""The course of a search: lay out the grid, share it among jobs, rank the cells, refit the best."""

import time
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse as sp
from sklearn import config_context, get_config
from sklearn.base import is_classifier
from sklearn.model_selection import ParameterGrid, check_cv
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, get_tags, indexable
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter, MethodMapping, process_routing
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from svm_xp.backends import HostArray, is_device_array
from svm_xp.cluster.workers import computed
from svm_xp.estimators import fitting, validation
from svm_xp.estimators.base import BaseSVM
from svm_xp.estimators.gamma import KERNELS_WITH_GAMMA, resolve_gamma
from svm_xp.estimators.parameters import FLAG, Rule, check_parameter, check_parameters, draft_of
from svm_xp.estimators.reporting import open_bar, warn_unless_converged
from svm_xp.problems.trainer import Data
from svm_xp.search import results
from svm_xp.search.job import TEST, TRAIN, Cell, Job
from svm_xp.search.preprocessing import PreprocessedJob, fit_preprocessor, pipeline_of
from svm_xp.search.results import GRID_FACTOR
from svm_xp.search.scoring import Metric, Scoring, scorers_of
from svm_xp.search.tasks import run_job
from svm_xp.storage.storable import Storable

RESULTS = "cv_results_", "n_splits_", "multimetric_", "best_index_", "best_params_", "best_score_", "refit_time_"
FROM_BEST = "n_features_in_", "feature_names_in_"
OPTIONS: dict[str, Rule] = {
    "preprocessor": (
        lambda v: v is None or (hasattr(v, "fit") and hasattr(v, "transform") and not isinstance(v, type)),
        "None or an object with fit and transform, such as StandardScaler()",
    ),
    "refit": (lambda v: isinstance(v, bool | np.bool_ | str) or callable(v), "True, False, a metric or a callable"),
    "return_train_score": FLAG,
    "error_score": (lambda v: isinstance(v, Real) or (isinstance(v, str) and v == "raise"), "a number or 'raise'"),
}


def geometric_grid(middle: float, count: int) -> list[float]:
    return [middle * GRID_FACTOR ** (step - count // 2) for step in range(count)]


def refits(search: "BaseSearch") -> bool:
    if not search.refit:
        raise AttributeError("A search with refit=False has no model. Set refit, or fit one with best_params_.")
    return True


def _steps_of(estimator: Any) -> tuple[Any, Any]:
    """The fitted preprocessor, or None, and the SVM."""
    return (estimator[0], estimator[-1]) if isinstance(estimator, Pipeline) else (None, estimator)


def _behind(preprocessor: Any, svm: Any) -> Any:
    return svm if preprocessor is None else pipeline_of(preprocessor, svm)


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
    # These have values for the pickles of releases that lacked them.
    preprocessor: Any = None
    refit: Any = True
    return_train_score: bool = False
    error_score: float | str = np.nan
    multimetric_: bool

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Score every cell of the grid on every fold, then fit the best cell to all the data.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Training data, the square Gram matrix if `kernel="precomputed"`, or whatever `preprocessor` takes.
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
            draft._fit(*computed(X, y, sample_weight, groups))
        return self

    @available_if(refits)
    def predict(self, X: Any) -> Any:
        """Call `predict` of `best_estimator_`."""
        return self._best().predict(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Score `best_estimator_` by `scoring`, or by the metric that `refit` names, as `GridSearchCV` does."""
        preprocessor, svm = _steps_of(self._best())
        if self.multimetric_ and not isinstance(self.refit, str):
            raise ValueError("score does not know which of the metrics to give, since refit names none. Use scorer_.")
        X, y, sample_weight = computed(X, y, sample_weight)
        weights = {} if sample_weight is None else {"sample_weight": validation.host_array(sample_weight)}
        scorer = self.scorer_
        scorer = scorer[self.refit] if isinstance(scorer, dict) else scorer
        best = _behind(preprocessor, svm if self.scoring is None else fitting.for_scorers(svm))
        with config_context(enable_metadata_routing=False):
            score = scorer(best, X, y if hasattr(y, "iloc") else validation.host_array(y), **weights)
        return float(score[self.refit] if isinstance(score, dict) else score)

    @property
    def scorer_(self) -> Any:
        """The scorer, or the scorers by name."""
        check_is_fitted(self)
        return scorers_of(self._template(), self.scoring)

    def to_sklearn(self) -> Any:
        """Call `to_sklearn` of `best_estimator_`. With a preprocessor, that is the last step of a `Pipeline`."""
        preprocessor, svm = _steps_of(self._best())
        return _behind(preprocessor, svm.to_sklearn())

    def _fit(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> None:
        scoring = self._checked_scoring()
        host_y = self._checked_column(y)
        for name in *RESULTS, *FROM_BEST, "best_estimator_", "n_iter_":
            vars(self).pop(name, None)
        deadline = None if self.max_time is None else time.time() + self.max_time  # Other machines read it.
        given_y = y if hasattr(y, "to_numpy") else host_y  # A scorer may read its index.

        # The preprocessor of the refit comes first, since the default gammas are of its output.
        started, preprocessor, features = time.perf_counter(), None, X
        if self.preprocessor is not None:
            X, given_y = indexable(X, given_y)
            with config_context(enable_metadata_routing=False):
                preprocessor, features = fit_preprocessor(self.preprocessor, X, given_y)
        preprocessing_time = time.perf_counter() - started

        with fitting.checked(template := self._template(), features, y, sample_weight) as (data, _):
            fitting.bounding_weights(template, data)
            axes = self._axes(data)
        splits = self._splits(X if hasattr(X, "iloc") or preprocessor is not None else data.X, host_y, groups)
        weights = sample_weight if sample_weight is None or hasattr(sample_weight, "iloc") else data.weights
        sides = [TEST, TRAIN] if self.return_train_score else [TEST]
        work = self._template(), X, given_y, weights, splits, scoring, sides, axes, deadline
        job = Job(*work) if preprocessor is None else PreprocessedJob(*work, preprocessor=self.preprocessor)
        cells = self._run(job)

        results.report_failures(cells, self.error_score)
        status, gap = (np.concatenate([getattr(cell, name) for cell in cells]) for name in ("status", "gap"))
        warn_unless_converged(status, gap, template.tol)
        self.cv_results_, self.n_splits_ = results.tabulate(job, cells), len(splits)
        self._choose(results.metrics_of(job, cells), axes)
        if self.refit:
            started = time.perf_counter()
            best = self._template().set_params(**self.best_params_)
            best.max_time = None if deadline is None else max(deadline - time.time(), 1e-9)
            best.fit(features, y, sample_weight).set_params(max_time=self.max_time)
            self.refit_time_ = preprocessing_time + time.perf_counter() - started
            self._adopt(preprocessor, best)

    def _checked_scoring(self) -> Scoring:
        check_parameters(self)
        for name, (accepts, wanted) in OPTIONS.items():
            if not accepts(value := getattr(self, name)):
                raise ValueError(
                    f"The {name!r} parameter of {type(self).__name__} must be {wanted}. Got {value!r} instead."
                )
        scoring = Scoring(self._template(), self.scoring, self.error_score)
        if scoring.named_metrics:
            results.ranking_metric(self.refit, scoring.named_metrics)
        return scoring

    def _checked_column(self, y: Any) -> HostArray:
        name, svm = type(self).__name__, self._estimator_class.__name__
        if y is None:
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")
        if hasattr(y, "tocsr") or (column := validation.host_array(y)).shape[1:] not in ((), (1,)):
            wrapper = "MultiOutputClassifier" if is_classifier(self) else "MultiOutputRegressor"
            raise ValueError(
                f"y has shape {np.shape(y)}, and {name} takes one dense column. Use {wrapper}({name}()) to choose "
                f"for each column, or GridSearchCV({svm}(), ...) to choose for all of them together."
            )
        return column.reshape(-1)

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
        total = len(ParameterGrid(job.axes)) * len(job.splits)
        with open_bar(total=total, desc=type(self).__name__, unit="fit", disable=not self.verbose) as bar:

            def on_cells(cells: list[Cell]) -> None:
                bar.update(len(cells))
                if metrics := results.metrics_of(job, cells):
                    results.ranking_metric(self.refit, metrics)  # A wrong `refit` need not wait for the end.

            return run_job(job, self.n_jobs, on_cells)

    def _choose(self, metrics: list[Metric], axes: dict[str, list[Any]]) -> None:
        table, metric = self.cv_results_, results.ranking_metric(self.refit, metrics)
        self.multimetric_ = None not in metrics
        if metric is not None:
            self.best_index_ = results.best_ranked(table, metric)
            self.best_score_ = float(table[f"mean_test_{metric}"][self.best_index_])
        elif callable(self.refit):
            self.best_index_ = results.chosen_by(self.refit, table)
        else:
            return
        self.best_params_ = table["params"][self.best_index_]
        default_axes = {name: values for name, values in axes.items() if isinstance(vars(self)[f"{name}s"], Integral)}
        results.report_edges(table, self.best_index_, metric, default_axes)

    def _adopt(self, preprocessor: Any, svm: Any) -> None:
        self.best_estimator_ = best = _behind(preprocessor, svm)
        self.n_iter_ = svm.n_iter_
        vars(self).update({name: getattr(best, name) for name in FROM_BEST if hasattr(best, name)})

    def _best(self) -> Any:
        if "best_estimator_" not in vars(self):
            refits(self)
            check_is_fitted(self, "best_estimator_")
        return self.best_estimator_

    def _fitted_state(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in RESULTS if hasattr(self, name)}
        if hasattr(self, "best_estimator_"):
            preprocessor, svm = _steps_of(self.best_estimator_)
            state |= {"best_estimator_": svm.__getstate__(), "preprocessor": preprocessor}
        return state

    def _restore(self, fitted: dict[str, Any]) -> None:
        self.cv_results_, self.multimetric_ = fitted["cv_results_"], False
        vars(self).update({name: fitted[name] for name in RESULTS if name in fitted})
        if "refit_time_" in fitted:
            svm = self._estimator_class()
            svm.__setstate__(fitted["best_estimator_"])
            self._adopt(fitted.get("preprocessor"), svm)

    def get_metadata_routing(self) -> Any:
        """With metadata routing on, `groups` goes to a splitter that asks for it."""
        router = MetadataRouter(owner=self).add_self_request(self)
        return router.add(splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split"))

    def __sklearn_is_fitted__(self) -> bool:
        return "cv_results_" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()  # type: ignore[misc]
        first_step = self._template() if self.preprocessor is None else self.preprocessor
        if hasattr(first_step, "__sklearn_tags__"):
            tags.input_tags = get_tags(first_step).input_tags
        return tags
