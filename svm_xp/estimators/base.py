"""What the five estimators share: the course of a fit, fitted attributes, and evaluation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import scipy
import scipy.sparse as sp
from sklearn import get_config
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from svm_xp.backends import (
    Array,
    Backend,
    HostArray,
    backend_of,
    holder_of_queries,
    is_device_array,
    select_backend,
    to_host,
    without_compiler,
)
from svm_xp.backends.cuda.backend import NoGpuError
from svm_xp.estimators import fitting, validation
from svm_xp.estimators.parameters import check_parameter, check_parameters, draft_of, wants_probabilities
from svm_xp.estimators.reporting import progress_bar, warn_unless_converged
from svm_xp.kernels.samples import check_finite, count_samples, take_samples
from svm_xp.problems.calibration import N_FOLDS, Folds
from svm_xp.problems.formulations import Formulation
from svm_xp.problems.model import Model
from svm_xp.problems.predictor import Predictor
from svm_xp.problems.scheme import Scheme
from svm_xp.problems.trainer import Data
from svm_xp.storage import export, model_state
from svm_xp.storage.storable import Storable

FEW_ROWS = 9


class BaseSVM(Storable, BaseEstimator, ABC):
    kernel: Any
    degree: int
    gamma: float | str
    coef0: float
    tol: float
    shrinking: bool
    cache_size: float | str
    verbose: bool | int
    max_iter: int
    max_time: float | None
    warm_start: bool
    n_threads: int | None
    device: str | None
    _results_on_host = False
    _known_sums: Array = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. After an error or an interrupt, the estimator is as it was.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            Training data, or the square Gram matrix if `kernel="precomputed"`.
        y : {array-like, sparse matrix} of shape (n_samples,) or (n_samples, n_outputs)
            Class labels, or numbers for regression. Each column gets the model that it would get alone.
        sample_weight : array-like of shape (n_samples,), default=None
            A weight of `k` counts a sample `k` times, and 0 leaves it out.

        Returns
        -------
        self : object
        """
        with draft_of(self) as draft:
            draft._fit(X, y, sample_weight)
        return self

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        check_parameters(self)
        with fitting.checked_where_it_is(self, X, y, sample_weight) as (data, limits):
            spec, earlier = fitting.kernel_spec(self, data), self._earlier_model(data)
            with progress_bar(self, data.scheme.n_machines * (1 + N_FOLDS * wants_probabilities(self))) as bar:
                [[fit]] = fitting.fit_grid([(self, None)], [{}], data, spec, limits, bar, earlier)
                model = fit.model()
                if bar is not None:
                    bar.finish(model.gap.max(), len(model.support))
            self._adopt(model, data.home)
        warn_unless_converged(model.status, model.gap, self.tol)

    # The steps of a fit

    @abstractmethod
    def _formulation(self) -> Formulation: ...

    @abstractmethod
    def _checked_targets(self, y: Any, shape: tuple[int, ...]) -> tuple[HostArray, HostArray, Scheme]:
        """Each sample's class number and regression target, and the binary problems (machines) that they call for."""

    def _weighted(self, data: Data) -> Data:
        """The data with the weights that bound the coefficients."""
        return data

    def _calibration_folds(self, data: Data, rows: HostArray, weights: HostArray) -> list[Folds] | None:
        """For each column of y, in a model of `rows`, which may repeat, that is fitted with `weights`."""
        return None

    def _backend(self, home: Backend) -> Backend:
        return select_backend(home, self.device)

    def _checked_data(self, X: Any, y: Any, sample_weight: Any, backend: Backend, home: Backend) -> Data:
        checked = validation.checked_features(X, backend, self, self.kernel)
        if not callable(self.kernel):
            check_finite(checked)
        return Data(checked, *self._learn_shapes(X, checked, y, sample_weight), backend, home)

    def _learn_shapes(
        self, X: Any, checked: Any, y: Any, sample_weight: Any
    ) -> tuple[HostArray, HostArray, HostArray, Scheme]:
        """Note the features and classes. Return the labels, targets, weights and scheme of `Data`."""
        n_samples = count_samples(checked)
        for name in "n_features_in_", "feature_names_in_":
            self.__dict__.pop(name, None)
        self.shape_fit_ = tuple(getattr(checked, "shape", (n_samples,)))
        if hasattr(X, "columns"):
            validate_data(self, X, "no_validation", skip_check_array=True)
        elif len(self.shape_fit_) == 2:
            self.n_features_in_ = self.shape_fit_[1]
        if self.kernel == "precomputed" and checked.shape[1] != n_samples:
            raise ValueError(
                f"Precomputed matrix must be a square matrix, with a row and a column for each sample. X is "
                f"{n_samples}x{checked.shape[1]}."
            )
        labels, targets, scheme = self._checked_targets(y, self.shape_fit_)
        self.n_outputs_ = len(scheme.columns)
        return labels, targets, validation.checked_weights(sample_weight, n_samples), scheme

    def _earlier_model(self, data: Data) -> Model | None:
        """The last model, if its support vectors are still in place. Any start gives a right answer."""
        model = vars(self).get("_model")
        if not self.warm_start or model is None or model.scheme != data.scheme or not model.support.size:
            return None
        classes = np.arange(model.scheme.n_classes).repeat(model.n_support)
        if model.support.max() >= len(data.labels):
            return None
        if data.labels.ndim == 1 and (data.labels[model.support] != classes).any():
            return None
        old, X = model.support_vectors, data.X
        if old is None or callable(model.kernel.name) or callable(self.kernel):
            return model
        new = to_host(data.backend.take(X, model.support)) if is_device_array(X) else X[model.support]
        old = old if sp.issparse(old) else to_host(old)
        return model if new.shape == old.shape and not (new != old).sum() else None

    def _adopt(self, model: Model, home: Backend) -> None:
        """Set the fitted attributes, in the library and on the device of the training data."""
        self._model, self._predictors = model, {}  # type: Model, dict[Any, Predictor]
        vectors = model.support_vectors
        if callable(model.kernel.name):
            self.support_vectors_ = take_samples(vectors, np.arange(len(model.support)))
        else:
            self.support_vectors_ = public(np.empty((0, 0)) if vectors is None else vectors, home)
        self.support_ = public(model.support.astype(np.int32), home)
        self.dual_coef_ = public(sp.csr_array(model.dual_coef) if sp.issparse(vectors) else model.dual_coef, home)
        self.intercept_ = public(model.intercept, home)
        self.n_support_ = public(model.n_support.astype(np.int32), home)
        self.kkt_gap_ = model.gap.copy()
        self.n_outputs_ = len(model.scheme.columns)
        self.n_iter_: Any = model.steps.copy() if model.scheme.n_classes * self.n_outputs_ > 1 else int(model.steps[0])
        self.fit_status_ = int(model.status.any())

    # Using a fitted model

    @property
    def coef_(self) -> Any:
        """The weight vector of each binary problem. Only a linear kernel has them."""
        check_is_fitted(self)
        if self._model.coef is None:
            raise AttributeError("coef_ is only available when using a linear kernel")
        return public(self._model.coef, backend_of(self.intercept_))

    @property
    def gamma_(self) -> float:
        """The number that `gamma` stood for in the fit, or 0 if the kernel has none."""
        check_is_fitted(self)
        return self._model.kernel.gamma

    @contextmanager
    def _predicting(self, X: Any) -> Iterator[tuple[Predictor, Any]]:
        """The predictor for the backend that suits `X`, and `X` checked."""
        if "_model" not in vars(self):
            check_is_fitted(self)
        check_parameter(self, "device", self.device)
        check_parameter(self, "n_threads", self.n_threads)
        home = backend_of(X)
        try:
            backend = self._backend(home) if self._known_sums is None else backend_of(None)
        except NoGpuError:  # A model from a GPU still predicts on a machine without one.
            backend = select_backend(home, None)
        # For a few rows, arranging threads or a sparse form, or loading a compiler, would outlast the prediction.
        is_few = (getattr(X, "shape", ()) or [FEW_ROWS])[0] < FEW_ROWS
        backend = without_compiler(backend) if is_few else backend
        with backend.running(0 if is_few or fitting.is_tiny(self, X, len(self._model.support)) else self.n_threads):
            kernel, has_names = self._model.kernel.name, hasattr(self, "feature_names_in_")
            checked = validation.checked_features(X, holder_of_queries(home, backend), self, kernel)
            if (key := (backend, home, is_few)) not in self._predictors:
                self._predictors[key] = Predictor(self._model, backend, home, self._known_sums, sparsify=not is_few)
            if not (callable(kernel) or self._predictors[key].checks_its_rows):
                check_finite(checked)
            if callable(kernel):  # It may take samples of any width, but columns must not change places.
                needs_check = has_names and hasattr(X, "columns")
            else:
                needs_check = has_names or type(X) is not np.ndarray or X.shape[1:] != self.shape_fit_[1:]
            if needs_check:
                validate_data(self, X, "no_validation", reset=False, skip_check_array=True)
            yield self._predictors[key], checked

    def _results_backend(self, predictor: Predictor) -> Backend:
        return backend_of(None) if self._results_on_host else predictor.home

    def _decisions(
        self, X: Any, finish: Callable[[Predictor, Array], Array] = lambda _, values: squeezed(values)
    ) -> Any:
        with self._predicting(X) as (predictor, checked):
            return predictor.evaluate(
                checked, lambda values: finish(predictor, values), self._results_backend(predictor)
            )

    def to_sklearn(self) -> Any:
        """Convert to scikit-learn's estimator of the same name, to serve it without this library.

        Returns
        -------
        estimator : fitted estimator of `sklearn.svm`
            It makes the same predictions, and gives probabilities within about 0.005.

        Raises
        ------
        ValueError
            If scikit-learn has no counterpart: for a kernel that it lacks, for `multiclass="ovr"` with
            more than two classes, and for several outputs.
        """
        check_is_fitted(self)
        return export.to_sklearn(self, self._model)

    def _fitted_state(self) -> dict[str, Any]:
        return model_state.describe(self, self._model, vars(self).get("_classes"))

    def _restore(self, fitted: dict[str, Any]) -> None:
        model, attributes = model_state.restore(fitted, is_classifier(self))
        self.__dict__.update(attributes if fitted["classes"] is None else attributes | {"_classes": fitted["classes"]})
        self._adopt(model, backend_of(None))

    def __sklearn_is_fitted__(self) -> bool:
        return "_model" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        tags.input_tags.sparse = self.kernel != "precomputed"
        tags.input_tags.positive_only = self.kernel == "chi2"
        return tags


def squeezed(values: Array) -> Array:
    """A single machine's decisions are a vector."""
    return values[:, 0] if values.shape[1] == 1 else values


def public(matrix: Any, home: Backend) -> Any:
    """A fitted attribute, through which the model cannot be changed: read-only in NumPy, and elsewhere a copy."""
    if sp.issparse(matrix):
        # As scikit-learn's are, until SciPy 2 deprecates its matrices.
        as_array = get_config().get("sparse_interface") == "sparray" or not scipy.__version__.startswith("1.")
        kind = sp.csr_array if as_array else sp.csr_matrix
        matrix = kind(matrix, copy=True)
        matrix.data.flags.writeable = False
        return home.sparse_matrix(matrix)
    array = home.array(matrix)
    if not isinstance(array, np.ndarray):
        is_new = home.has_own_memory and isinstance(matrix, np.ndarray)
        return array if is_new else home.xp.asarray(array, device=home.device, copy=True)
    array = array.view()
    array.flags.writeable = False
    return array
