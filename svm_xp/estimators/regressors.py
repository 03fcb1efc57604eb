"""Support vector regression."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags

from svm_xp.backends import HostArray
from svm_xp.cluster.workers import persisted
from svm_xp.estimators import validation
from svm_xp.estimators.base import BaseSVM
from svm_xp.estimators.dask_inputs import lazy_on_dask
from svm_xp.estimators.docstrings import with_shared_docs
from svm_xp.estimators.parameters import store_parameters
from svm_xp.problems.formulations import EpsilonRegression, Formulation, NuRegression
from svm_xp.problems.scheme import Scheme, scheme_for


class BaseRegressor(RegressorMixin, BaseSVM):
    C: float

    @lazy_on_dask
    def predict(self, X: Any) -> Any:
        """Predict the target of each sample.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Samples, or their kernel with each training sample if `kernel="precomputed"`.

        Returns
        -------
        targets : array of shape (n_samples,) or (n_samples, n_outputs)
        """
        return self._decisions(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the R^2 of `predict(X)`, wherever the arrays are.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Samples.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            Their true targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Their weights in the score.

        Returns
        -------
        r2 : float
            With several outputs, the mean of theirs.
        """
        X, y, sample_weight = persisted(X, y, sample_weight)
        return validation.host_score(r2_score, y, self.predict(X), sample_weight)

    def _checked_targets(self, y: Any, shape: tuple[int, ...]) -> tuple[HostArray, HostArray, Scheme]:
        targets = validation.checked_numbers("y", validation.checked_y(y, shape[0], self))
        return np.zeros(targets.shape, np.int8), targets, scheme_for([1] * (targets.size // len(targets)))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


@with_shared_docs
class SVR(BaseRegressor):
    """Epsilon-support vector regression.

    Parameters
    ----------
    {C}
    epsilon : float, default=0.1
        Errors up to this size cost nothing.
    {kernel}
    {gamma}
    {solver}
    {warm_start}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> from svm_xp import SVR
    >>> model = SVR(kernel="linear", C=10, epsilon=0).fit([[0.0], [1.0], [2.0]], [0.0, 2.0, 4.0])
    >>> model.predict([[3.0]]).round(2).tolist()
    [6.0]
    """

    epsilon: float

    def __init__(
        self,
        *,
        C: float = 1.0,
        epsilon: float = 0.1,
        kernel: str | Callable[..., Any] = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        shrinking: bool = True,
        cache_size: float | str = "auto",
        verbose: bool | int = False,
        max_iter: int = -1,
        max_time: float | None = None,
        warm_start: bool = False,
        n_threads: int | None = None,
        device: str | None = None,
    ) -> None:
        store_parameters(self, locals())

    def _formulation(self) -> Formulation:
        return EpsilonRegression(C=self.C, epsilon=self.epsilon)


@with_shared_docs
class NuSVR(BaseRegressor):
    """Nu-support vector regression, which finds its own epsilon.

    Parameters
    ----------
    nu : float, default=0.5
        At most this share of the weight is outside the tube, and at least this share support vectors.
    {C}
    {kernel}
    {gamma}
    {solver}
    {warm_start}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> from svm_xp import NuSVR
    >>> model = NuSVR(kernel="linear", C=10).fit([[0.0], [1.0], [2.0]], [0.0, 2.0, 4.0])
    >>> model.predict([[3.0]]).round(2).tolist()
    [6.0]
    """

    nu: float

    def __init__(
        self,
        *,
        nu: float = 0.5,
        C: float = 1.0,
        kernel: str | Callable[..., Any] = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        tol: float = 1e-3,
        shrinking: bool = True,
        cache_size: float | str = "auto",
        verbose: bool | int = False,
        max_iter: int = -1,
        max_time: float | None = None,
        warm_start: bool = False,
        n_threads: int | None = None,
        device: str | None = None,
    ) -> None:
        store_parameters(self, locals())

    def _formulation(self) -> Formulation:
        return NuRegression(C=self.C, nu=self.nu)
