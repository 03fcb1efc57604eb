"""What SVC and NuSVC share: labels, class weights, and the ways to read the machines' decisions."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags, check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from svm_xp.backends import Array, Backend, HostArray, backend_of
from svm_xp.cluster.workers import persisted
from svm_xp.estimators import validation
from svm_xp.estimators.base import BaseSVM, squeezed
from svm_xp.estimators.dask_inputs import lazy_on_dask
from svm_xp.estimators.parameters import wants_probabilities
from svm_xp.problems.calibration import Folds
from svm_xp.problems.model import Model
from svm_xp.problems.predictor import Predictor
from svm_xp.problems.scheme import Scheme, consecutive, scheme_for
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

    @lazy_on_dask
    def predict(self, X: Any) -> Any:
        """Predict the class of each sample.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Samples, or their kernel with each training sample if `kernel="precomputed"`.

        Returns
        -------
        labels : array of shape (n_samples,) or (n_samples, n_outputs)
            In the library of X, unless the labels are not numbers.
        """
        breaks_ties = self._breaks_ties()
        with self._predicting(X) as (predictor, checked):
            if breaks_ties:
                winners = predictor.evaluate(checked, predictor.decider.untied_winners, backend_of(None))
            else:
                winners = predictor.winners(checked)
            if winners.ndim == 2:
                winners = winners + np.array([own.start for own in self._model.scheme.class_spans])
            return _labels_for(self._results_backend(predictor), self._classes[winners])

    @lazy_on_dask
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
            Several outputs of two classes each give shape (n_samples, n_outputs). If any has more classes,
            they give a list with the scores of each.
        """
        by_class = self.decision_function_shape == "ovr"
        scores = self._decisions(X, lambda p, values: squeezed(p.decider.class_scores(values) if by_class else values))
        scheme = self._model.scheme
        if scheme.is_binary:
            return scores
        widths = (own.n_classes if by_class and own.is_pairwise else own.n_machines for own in scheme.columns)
        return _by_output(scores, consecutive(widths))

    @available_if(_gives_probabilities)
    @lazy_on_dask
    def predict_proba(self, X: Any) -> Any:
        """Estimate the probability of each class. Near a boundary, the largest may not be that of `predict`.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Samples, or their kernel with each training sample if `kernel="precomputed"`.

        Returns
        -------
        probabilities : array of shape (n_samples, n_classes)
            With several outputs of two classes each, shape (n_samples, n_outputs), for each one's second class.
            If any has more classes, a list with an array for each output.
        """
        return self._by_class(self._decisions(X, self._probabilities))

    @available_if(_gives_probabilities)
    @lazy_on_dask
    def predict_log_proba(self, X: Any) -> Any:
        """Estimate the logarithm of the probability of each class.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Samples, or their kernel with each training sample if `kernel="precomputed"`.

        Returns
        -------
        log_probabilities : array of shape (n_samples, n_classes)
            With several outputs of two classes each, shape (n_samples, n_outputs), for each one's second class.
            If any has more classes, a list with an array for each output.
        """
        return self._by_class(self._decisions(X, lambda p, values: p.backend.xp.log(self._probabilities(p, values))))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy of `predict(X)`, wherever the arrays are.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Samples.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            Their true labels.
        sample_weight : array-like of shape (n_samples,), default=None
            Their weights in the mean.

        Returns
        -------
        accuracy : float
            With several outputs, a sample counts only if all of them are right.
        """
        X, y, sample_weight = persisted(X, y, sample_weight)
        predicted = self.predict(X)
        metric = accuracy_score if self.n_outputs_ == 1 else validation.share_of_exact_rows
        return validation.host_score(metric, y, predicted, sample_weight)

    @property
    def probA_(self) -> HostArray:
        """`A` in LIBSVM's sigmoid `1 / (1 + exp(A * decision + B))`, for each problem."""
        check_is_fitted(self)
        return np.empty(0) if self._model.calibration is None else -self._model.calibration[:, 0]

    @property
    def probB_(self) -> HostArray:
        """`B` in that sigmoid. With two classes, LIBSVM's decision is minus `decision_function`."""
        check_is_fitted(self)
        scheme = self._model.scheme
        sign = np.array([1 if own.n_classes == 2 else -1 for own in scheme.columns])[scheme.column_of]
        return np.empty(0) if self._model.calibration is None else sign * self._model.calibration[:, 1]

    def _breaks_ties(self) -> bool:
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'.")
        return (
            self.break_ties
            and self.__sklearn_is_fitted__()
            and any(own.is_pairwise for own in self._model.scheme.columns)
        )

    def _probabilities(self, predictor: Predictor, values: Array) -> Array:
        if self._model.calibration is None:
            raise NotFittedError("predict_proba is not available when fitted with probability=False. Fit again.")
        return predictor.decider.probabilities(values, self._model)

    def _by_class(self, table: Array) -> Any:
        """A table with a column for each class of each output, in scikit-learn's form for such a y."""
        scheme = self._model.scheme
        return table[:, 1::2] if scheme.is_binary and self.n_outputs_ > 1 else _by_output(table, scheme.class_spans)

    def _checked_targets(self, y: Any, shape: tuple[int, ...]) -> tuple[HostArray, HostArray, Scheme]:
        checked = validation.checked_y(y, shape[0], self)
        columns, names = checked.reshape(len(checked), -1).T, getattr(y, "columns", None)
        classes, labels = zip(*validation.for_each_column(_two_or_more_classes, columns, names=names), strict=True)
        self._classes = np.concatenate(classes)  # Of one column after another.
        scheme = scheme_for(map(len, classes), one_vs_rest=self.multiclass == "ovr")
        n_classes = max(map(len, classes))
        # The coefficients and their copies, each column's labels and weights, and a linear model's vectors.
        needed = 8 * (
            (3 * scheme.n_slots + 5 * len(columns)) * shape[0]
            + scheme.n_machines * shape[-1] * (self.kernel == "linear")
        )
        too_many_pairs = not scheme.one_vs_rest and n_classes > MAX_PAIRWISE_CLASSES
        if too_many_pairs or (len(self._classes) > 100 and needed > memory.available_bytes()):
            raise ValueError(
                f"y has {len(self._classes)} classes, whose {scheme.n_machines} machines do not fit: they need "
                f"{needed / 2**30:.3g} GB, and multiclass='ovo' takes at most {MAX_PAIRWISE_CLASSES} classes. Was "
                f"regression (SVR) meant? If not, merge rare classes{', or fit fewer columns' * (len(columns) > 1)}."
            )
        return np.array(labels, np.int32).T.reshape(checked.shape), np.zeros(checked.shape, np.int8), scheme

    def _weighted(self, data: Data) -> Data:
        labels, spans = data.by_column(data.labels), data.scheme.class_spans

        def factors_of(own_labels: HostArray, span: slice, class_weight: Any) -> HostArray:
            totals = np.bincount(own_labels, data.weights, span.stop - span.start)
            factors = _class_factors(class_weight, self._classes[span], totals)
            totals = totals * factors
            if np.count_nonzero(totals) < 2:
                raise ValueError(
                    "Invalid input - all samples with positive weights belong to the same class, or there are none. "
                    "sample_weight and class_weight must leave some weight to at least 2 classes."
                )
            self._check_class_totals(totals)
            return factors

        factors = validation.for_each_column(factors_of, labels, spans, self._class_weights(len(spans)))
        self.class_weight_ = factors[0] if len(factors) == 1 else factors
        if self.class_weight is None:
            return data
        weights = data.weights * np.array([own[column] for own, column in zip(factors, labels, strict=True)])
        return replace(data, weights=weights.T.reshape(data.labels.shape))

    def _class_weights(self, n_outputs: int) -> list[Any]:
        """For each column of y."""
        if not isinstance(self.class_weight, list):
            return [self.class_weight] * n_outputs
        if n_outputs == 1 or len(self.class_weight) != n_outputs:
            raise ValueError(
                f"class_weight is a list of {len(self.class_weight)}, and y has {n_outputs} column(s). Give one dict, "
                "or for a two-dimensional y a list with a dict for each column."
            )
        return self.class_weight

    def _check_class_totals(self, totals: HostArray) -> None:
        """Refuse total weights of the classes that leave no feasible point."""

    def _calibration_folds(self, data: Data, rows: HostArray, weights: HostArray) -> list[Folds] | None:
        if not wants_probabilities(self):
            return None
        used = [rows[own[rows] > 0] for own in data.by_column(weights)]
        # Every column gets the lots that it would draw alone.
        lots = check_random_state(self.random_state or 0).random_sample(max(map(len, used)))
        return [Folds.draw(*own, data.weights, lots) for own in zip(used, data.by_column(data.labels), strict=True)]

    def _adopt(self, model: Model, home: Backend) -> None:
        super()._adopt(model, home)
        classes, scheme = self._classes.copy(), model.scheme
        if self.n_outputs_ == 1:
            self.classes_ = _labels_for(home, classes)
        elif not scheme.is_binary:
            self.classes_ = [_labels_for(home, classes[own]) for own in scheme.class_spans]
        else:  # scikit-learn's tools take the columns of an indicator matrix for its classes.
            pairs = classes.reshape(-1, 2)
            self.classes_ = _labels_for(home, np.arange(len(pairs)) if (pairs == (0, 1)).all() else pairs)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = tags.classifier_tags.multi_label = True
        return tags


def _by_output(table: Array, spans: list[slice]) -> Any:
    """With several outputs, a list of each one's part of the table."""
    return table if len(spans) == 1 else [squeezed(table[:, own]) for own in spans]


def _two_or_more_classes(column: HostArray) -> tuple[HostArray, HostArray]:
    classes, labels = validation.encoded_labels(column)
    if len(classes) < 2:
        raise ValueError(
            f"The number of classes has to be greater than one; y has 1 class, {classes.tolist()[0]!r}. "
            "To learn one class, use OneClassSVM."
        )
    return classes, labels


def _class_factors(class_weight: Any, classes: HostArray, totals: HostArray) -> HostArray:
    if class_weight is None:
        return np.ones(len(totals))
    if class_weight == "balanced":
        return np.where(totals > 0, totals.sum() / np.count_nonzero(totals) / totals, 1.0)
    labels = classes.tolist()
    unweighted = [label for label in labels if label not in class_weight]
    # A fold may lack a class. But a stray key beside a class without one is a slip.
    if unweighted and (strays := [key for key in class_weight if key not in labels]):
        raise ValueError(
            f"The classes, {unweighted}, are not in class_weight, and its keys {strays} are not in y. Use the "
            "labels of y as keys."
        )
    return np.array([class_weight.get(label, 1.0) for label in labels], np.float64)


def _labels_for(home: Backend, labels: HostArray) -> Any:
    """Labels in the caller's library, if it has their dtype."""
    if home.xp is np or labels.dtype.name not in home.xp.__array_namespace_info__().dtypes(device=home.device):
        return labels
    return home.array(labels, getattr(home.xp, labels.dtype.name) if labels.dtype.kind == "f" else None)
