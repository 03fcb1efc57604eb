"""Novelty detection."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.base import OutlierMixin

from svm_xp.backends import Backend, HostArray
from svm_xp.estimators.base import BaseSVM, public
from svm_xp.estimators.dask_inputs import lazy_on_dask
from svm_xp.estimators.docstrings import with_shared_docs
from svm_xp.estimators.parameters import store_parameters
from svm_xp.problems.formulations import Formulation, OneClass
from svm_xp.problems.model import Model
from svm_xp.problems.scheme import Scheme, scheme_for


@with_shared_docs
class OneClassSVM(OutlierMixin, BaseSVM):
    """Estimate the region in which data lies, to detect outliers.

    Parameters
    ----------
    nu : float, default=0.5
        At most this share of the weight is outliers, and at least this share support vectors.
    {kernel}
    {gamma}
    {solver}
    {warm_start}

    Attributes
    ----------
    offset_ : array of shape (1,)
        `score_samples` less `decision_function`.
    {attributes}

    Examples
    --------
    >>> from svm_xp import OneClassSVM
    >>> model = OneClassSVM(gamma=0.1).fit([[0.0], [0.1], [0.2], [0.3]])
    >>> model.predict([[0.15], [5.0]]).tolist()
    [1, -1]
    """

    nu: float

    def __init__(
        self,
        *,
        nu: float = 0.5,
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

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the model. After an error or an interrupt, the estimator is as it was.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Training data, or the square Gram matrix if `kernel="precomputed"`.
        y : ignored
            Accepted for scikit-learn's tools.
        sample_weight : array-like of shape (n_samples,), default=None
            A weight of `k` counts a sample `k` times, and 0 leaves it out.

        Returns
        -------
        self : object
        """
        return super().fit(X, y, sample_weight)

    @lazy_on_dask
    def predict(self, X: Any) -> Any:
        """Label each sample +1 for an inlier or -1 for an outlier.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Samples, or their kernel with each training sample if `kernel="precomputed"`.

        Returns
        -------
        labels : array of shape (n_samples,)
        """
        with self._predicting(X) as (predictor, checked):
            return predictor.home.array(2 * predictor.winners(checked).astype(np.intp) - 1)

    @lazy_on_dask
    def decision_function(self, X: Any) -> Any:
        """Score each sample: positive for an inlier and negative for an outlier.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Samples, or their kernel with each training sample if `kernel="precomputed"`.

        Returns
        -------
        scores : array of shape (n_samples,)
        """
        return self._decisions(X)

    @lazy_on_dask
    def score_samples(self, X: Any) -> Any:
        """Score each sample, without the offset that puts the boundary at zero.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Samples, or their kernel with each training sample if `kernel="precomputed"`.

        Returns
        -------
        scores : array of shape (n_samples,)
        """
        return self._decisions(X, lambda _, values: values[:, 0] - float(self._model.intercept[0]))

    def _formulation(self) -> Formulation:
        return OneClass(nu=self.nu)

    def _checked_targets(self, y: Any, shape: tuple[int, ...]) -> tuple[HostArray, HostArray, Scheme]:
        return np.zeros(shape[0], int), np.zeros(shape[0]), scheme_for([1])

    def _adopt(self, model: Model, home: Backend) -> None:
        super()._adopt(model, home)
        self.offset_ = public(-model.intercept, home)
