"""SVC and SVR that choose their own C and gamma by cross-validation."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if

from svm_xp.estimators.classifiers import SVC
from svm_xp.estimators.parameters import store_parameters, wants_probabilities
from svm_xp.estimators.regressors import SVR
from svm_xp.problems.trainer import Data
from svm_xp.search.base import BaseSearch, geometric_grid, refits
from svm_xp.search.docstrings import with_search_docs


def _gives_probabilities(search: BaseSearch) -> bool:
    return refits(search) and wants_probabilities(search)


@with_search_docs
class SVCCV(BaseSearch, ClassifierMixin, BaseEstimator):
    """`SVC` with an exact, cross-validated search over C and gamma.

    Parameters
    ----------
    {search}
    {kernel}
    {solver}
    {classifier}

    Attributes
    ----------
    classes_ : array of shape (n_classes,)
        The labels, sorted.
    {search_attributes}

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from svm_xp import SVCCV
    >>> SVCCV().fit(*load_iris(return_X_y=True)).best_score_ > 0.95
    True
    """

    _estimator_class = SVC
    probability: bool

    def __init__(
        self,
        *,
        Cs: int | Sequence[float] = 6,
        gammas: int | Sequence[float | str] = 5,
        preprocessor: Any = None,
        cv: Any = 5,
        scoring: Any = None,
        refit: bool | str | Callable[[dict[str, Any]], int] = True,
        return_train_score: bool = False,
        error_score: float | str = np.nan,
        n_jobs: int | None = None,
        kernel: str | Callable[..., Any] = "rbf",
        degree: int = 3,
        coef0: float = 0.0,
        tol: float = 1e-3,
        shrinking: bool = True,
        cache_size: float | str = "auto",
        verbose: bool | int = False,
        max_iter: int = -1,
        max_time: float | None = None,
        n_threads: int | None = None,
        device: str | None = None,
        probability: bool = False,
        class_weight: dict[Any, float] | str | None = None,
        multiclass: str = "ovo",
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        store_parameters(self, locals())

    @property
    def classes_(self) -> Any:
        return self._best().classes_

    @available_if(refits)
    def decision_function(self, X: Any) -> Any:
        """Call `decision_function` of `best_estimator_`."""
        return self._best().decision_function(X)

    @available_if(_gives_probabilities)
    def predict_proba(self, X: Any) -> Any:
        """Call `predict_proba` of `best_estimator_`."""
        return self._best().predict_proba(X)

    @available_if(_gives_probabilities)
    def predict_log_proba(self, X: Any) -> Any:
        """Call `predict_log_proba` of `best_estimator_`."""
        return self._best().predict_log_proba(X)


@with_search_docs
class SVRCV(BaseSearch, RegressorMixin, BaseEstimator):
    """`SVR` with an exact, cross-validated search over C, gamma and epsilon.

    Parameters
    ----------
    epsilons : int or sequence of float, default=1
        The values of epsilon, or how many: they then lie around a tenth of the standard deviation
        of y, a factor of 4 apart.
    {search}
    {kernel}
    {solver}

    Attributes
    ----------
    {search_attributes}

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from svm_xp import SVRCV
    >>> SVRCV().fit(*load_diabetes(return_X_y=True)).best_score_ > 0.45
    True
    """

    _estimator_class = SVR
    epsilons: int | Sequence[float]

    def __init__(
        self,
        *,
        Cs: int | Sequence[float] = 6,
        gammas: int | Sequence[float | str] = 5,
        epsilons: int | Sequence[float] = 1,
        preprocessor: Any = None,
        cv: Any = 5,
        scoring: Any = None,
        refit: bool | str | Callable[[dict[str, Any]], int] = True,
        return_train_score: bool = False,
        error_score: float | str = np.nan,
        n_jobs: int | None = None,
        kernel: str | Callable[..., Any] = "rbf",
        degree: int = 3,
        coef0: float = 0.0,
        tol: float = 1e-3,
        shrinking: bool = True,
        cache_size: float | str = "auto",
        verbose: bool | int = False,
        max_iter: int = -1,
        max_time: float | None = None,
        n_threads: int | None = None,
        device: str | None = None,
    ) -> None:
        store_parameters(self, locals())

    def _axes(self, data: Data, unit_of_C: float = 1.0) -> dict[str, list[Any]]:
        mean = np.average(data.targets, weights=data.weights)
        spread = float(np.average((data.targets - mean) ** 2, weights=data.weights) ** 0.5) or 1.0
        epsilons = self._axis("epsilon", self.epsilons, lambda count: geometric_grid(spread / 10, count))
        return super()._axes(data, spread) | {"epsilon": epsilons}
