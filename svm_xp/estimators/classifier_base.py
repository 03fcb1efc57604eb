"""What SVC and NuSVC share: labels, class weights, and the ways to read the machines' decisions."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.metrics import accuracy_score
from sklearn.utils import check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from svm_xp.backends import Array, Backend, HostArray, backend_of
from svm_xp.estimators import validation
from svm_xp.estimators.base import BaseSVM
from svm_xp.estimators.parameters import wants_probabilities
from svm_xp.problems.calibration import Folds
from svm_xp.problems.model import Model
from svm_xp.problems.predictor import Predictor
from svm_xp.problems.scheme import Scheme
from svm_xp.problems.trainer import Data
from svm_xp.runtime import memory

MAX_PAIRWISE_CLASSES = 3000  # 4.5 million machines.


def _gives_probabilities(estimator: "BaseClassifier") -> bool:
    if not wants_probabilities(estimator):
        raise AttributeError("predict_proba is not available when probability=False")
    return True


class BaseClassifier(ClassifierMixin, BaseSVM):
    probability: bool
    class_weight: Any
    multiclass: str
    decision_function_shape: str
    break_ties: bool
    random_state: Any

    def predict(self, X: Any) -> Any:
        """Predict the class of each sample.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Samples, or their kernel with each training sample if `kernel="precomputed"`.

        Returns
        -------
        labels : array of shape (n_samples,)
            In the library of X, unless the labels are not numbers.
        """
        breaks_ties = self._breaks_ties()
        with self._predicting(X) as (predictor, checked):
            if breaks_ties:
                xp = predictor.backend.xp
                best = lambda values: xp.argmax(predictor.decider.class_scores(values), axis=1)  # noqa: E731
                winners = predictor.evaluate(checked, best, backend_of(None))
            else:
                winners = predictor.winners(checked)
            return _labels_for(self._results_backend(predictor), self._classes[winners])

    def decision_function(self, X: Any) -> Any:
        """Evaluate the machines on each sample.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Samples, or their kernel with each training sample if `kernel="precomputed"`.

        Returns
        -------
        scores : array of shape (n_samples,), (n_samples, n_classes) or (n_samples, n_pairs)
            With two classes, a positive score means `classes_[1]`. In a pair, it means the first.
        """

        def shaped(predictor: Predictor, values: Array) -> Array:
            if predictor.model.scheme.is_pairwise and self.decision_function_shape == "ovr":
                return predictor.decider.class_scores(values)
            return values[:, 0] if values.shape[1] == 1 else values

        return self._decisions(X, shaped)

    @available_if(_gives_probabilities)
    def predict_proba(self, X: Any) -> Any:
        """Estimate the probability of each class. Near a boundary, the largest may not be that of `predict`.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Samples, or their kernel with each training sample if `kernel="precomputed"`.

        Returns
        -------
        probabilities : array of shape (n_samples, n_classes)
        """
        return self._decisions(X, self._probabilities)

    @available_if(_gives_probabilities)
    def predict_log_proba(self, X: Any) -> Any:
        """Estimate the logarithm of the probability of each class.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Samples, or their kernel with each training sample if `kernel="precomputed"`.

        Returns
        -------
        log_probabilities : array of shape (n_samples, n_classes)
        """
        return self._decisions(X, lambda p, values: p.backend.xp.log(self._probabilities(p, values)))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy of `predict(X)`, wherever the arrays are.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Samples.
        y : array-like of shape (n_samples,)
            Their true labels.
        sample_weight : array-like of shape (n_samples,), default=None
            Their weights in the mean.

        Returns
        -------
        accuracy : float
        """
        return validation.host_score(accuracy_score, y, self.predict(X), sample_weight)

    @property
    def probA_(self) -> HostArray:
        """`A` in LIBSVM's sigmoid `1 / (1 + exp(A * decision + B))`, for each problem."""
        check_is_fitted(self)
        return np.empty(0) if self._model.calibration is None else -self._model.calibration[:, 0]

    @property
    def probB_(self) -> HostArray:
        """`B` in that sigmoid. With two classes, LIBSVM's decision is minus `decision_function`."""
        check_is_fitted(self)
        sign = 1 if len(self._classes) == 2 else -1
        return np.empty(0) if self._model.calibration is None else sign * self._model.calibration[:, 1]

    def _breaks_ties(self) -> bool:
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'.")
        return self.break_ties and self.__sklearn_is_fitted__() and self._model.scheme.is_pairwise

    def _probabilities(self, predictor: Predictor, values: Array) -> Array:
        if self._model.calibration is None:
            raise NotFittedError("predict_proba is not available when fitted with probability=False. Fit again.")
        return predictor.decider.probabilities(values, self._model)

    def _checked_targets(self, y: Any, shape: tuple[int, ...]) -> tuple[HostArray, HostArray, Scheme]:
        self._classes, labels = validation.encoded_labels(validation.checked_column(y, shape[0], self))
        if len(self._classes) < 2:
            raise ValueError(
                f"The number of classes has to be greater than one; y has 1 class, {self._classes.tolist()[0]!r}. "
                "To learn one class, use OneClassSVM."
            )
        scheme = Scheme(len(self._classes), self.multiclass == "ovr")
        # The table of coefficients, its copies while it is gathered, and a linear model's vectors.
        needed = 8 * (3 * scheme.n_slots * shape[0] + scheme.n_machines * shape[-1] * (self.kernel == "linear"))
        too_many_pairs = scheme.is_pairwise and scheme.n_classes > MAX_PAIRWISE_CLASSES
        if too_many_pairs or (scheme.n_classes > 100 and needed > memory.available_bytes()):
            raise ValueError(
                f"y has {scheme.n_classes} classes, whose {scheme.n_machines} machines do not fit: they need "
                f"{needed / 2**30:.3g} GB, and multiclass='ovo' takes at most {MAX_PAIRWISE_CLASSES} classes. Was "
                "regression (SVR) meant? If not, merge rare classes."
            )
        return labels, np.zeros(len(labels)), scheme

    def _weighted(self, data: Data) -> Data:
        totals = np.bincount(data.labels, data.weights, len(self._classes))
        self.class_weight_ = self._class_factors(totals)
        totals = totals * self.class_weight_
        if np.count_nonzero(totals) < 2:
            raise ValueError(
                "Invalid input - all samples with positive weights belong to the same class, or there are none. "
                "sample_weight and class_weight must leave some weight to at least 2 classes."
            )
        self._check_class_totals(totals)
        return replace(data, weights=data.weights * self.class_weight_[data.labels])

    def _class_factors(self, totals: HostArray) -> HostArray:
        if self.class_weight is None:
            return np.ones(len(totals))
        if self.class_weight == "balanced":
            return np.where(totals > 0, totals.sum() / np.count_nonzero(totals) / totals, 1.0)
        labels = self._classes.tolist()
        unweighted = [label for label in labels if label not in self.class_weight]
        # A fold may lack a class. But a stray key beside a class without one is a slip.
        if unweighted and (strays := [key for key in self.class_weight if key not in labels]):
            raise ValueError(
                f"The classes, {unweighted}, are not in class_weight, and its keys {strays} are not in y. Use the "
                "labels of y as keys."
            )
        return np.array([self.class_weight.get(label, 1.0) for label in labels], np.float64)

    def _check_class_totals(self, totals: HostArray) -> None:
        """Refuse total weights of the classes that leave no feasible point."""

    def _calibration_folds(self, data: Data, rows: HostArray, weights: HostArray) -> Folds | None:
        if not wants_probabilities(self):
            return None
        rng = check_random_state(self.random_state or 0)
        return Folds.draw(rows[weights[rows] > 0], data.labels, data.weights, rng)

    def _adopt(self, model: Model, home: Backend) -> None:
        super()._adopt(model, home)
        self.classes_ = _labels_for(home, self._classes.copy())


def _labels_for(home: Backend, labels: HostArray) -> Any:
    """Labels in the caller's library, if it has their dtype."""
    if home.xp is np or labels.dtype.name not in home.xp.__array_namespace_info__().dtypes(device=home.device):
        return labels
    return home.array(labels, getattr(home.xp, labels.dtype.name) if labels.dtype.kind == "f" else None)
