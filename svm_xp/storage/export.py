"""To and from scikit-learn's fitted estimators. Only this module knows their private attributes."""

import copy
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn import svm

from svm_xp.backends import backend_of, to_host
from svm_xp.estimators.gamma import KERNELS_WITH_GAMMA
from svm_xp.estimators.parameters import wants_probabilities
from svm_xp.estimators.validation import on_host
from svm_xp.kernels import KernelSpec
from svm_xp.kernels.samples import moved_samples, take_samples
from svm_xp.problems.model import Model
from svm_xp.solver import Status
from svm_xp.storage.libsvm_model import LibsvmModel, no_counterpart, public_name, refuse_unless_expressible


def to_sklearn(estimator: Any, model: Model) -> Any:
    refuse_unless_expressible(estimator, "scikit-learn")
    kernel, n_classes = model.kernel, model.scheme.n_classes
    exported = getattr(svm, public_name(estimator))()
    has_probabilities = wants_probabilities(estimator) and model.calibration is not None
    _refuse_what_it_cannot_hold(exported, model, has_probabilities)
    exported.set_params(**_shared_parameters(estimator, exported), **{"probability": True} if has_probabilities else {})
    exported.set_params(kernel=kernel.name, degree=kernel.degree, coef0=kernel.coef0)

    vectors, support, shape = model.support_vectors, model.support, estimator.shape_fit_
    if callable(kernel.name):  # It will be called on the training data, of which we have the vectors.
        support, shape = np.arange(len(support)), (len(support), *shape[1:])
        exported._BaseLibSVM__Xfit = take_samples(moved_samples(vectors, backend_of(None)), support)
    if vectors is None or callable(kernel.name):
        vectors = np.empty((0, 0))
    vectors = _libsvm_csr(vectors) if sp.issparse(vectors) else np.array(to_host(vectors), np.float64, order="C")
    dual_coef = model.dual_coef.copy()
    if sp.issparse(vectors):  # LIBSVM reads this matrix's data as a dense table, zeros included.
        height, width = dual_coef.shape
        places = np.tile(np.arange(width), height), np.arange(height + 1) * width
        dual_coef = _libsvm_csr(sp.csr_array((dual_coef.ravel(), *places), dual_coef.shape))

    sign = -1 if n_classes == 2 else 1  # LIBSVM's positive class is the first.
    vars(exported).update(
        support_=support.astype(np.int32),
        support_vectors_=vectors,
        dual_coef_=dual_coef,
        intercept_=model.intercept.copy(),
        fit_status_=estimator.fit_status_,
        n_iter_=estimator.n_iter_,
        shape_fit_=shape,
        _dual_coef_=sign * dual_coef,
        _intercept_=sign * model.intercept,
        _n_support=np.resize(model.n_support, max(2, n_classes)).astype(np.int32),
        _sparse=sp.issparse(vectors),
        _gamma=kernel.gamma,
        _probA=estimator.probA_ if has_probabilities else np.empty(0),
        _probB=estimator.probB_ if has_probabilities else np.empty(0),
        _effective_probability=has_probabilities,
    )
    for name in "n_features_in_", "feature_names_in_", "classes_", "class_weight_", "offset_":
        if hasattr(estimator, name):
            setattr(exported, name, copy.copy(on_host(getattr(estimator, name))))
    return exported


def copy_from_sklearn(source: Any, estimator: Any, svm_type: str) -> Any:
    """Give our new `estimator` the parameters and the fitted model of `source`. They share no array."""
    labels, support = copy.copy(getattr(source, "classes_", None)), source.support_
    if labels is not None and len(labels) != len(source.n_support_):
        raise ValueError(
            f"estimator has {len(labels)} classes but machines for {len(source.n_support_)}, since the others had no "
            "weight, so scikit-learn mislabels its predictions. Fit it again without those classes."
        )
    estimator.set_params(**_shared_parameters(source, estimator))
    if callable(source.kernel):
        vectors = take_samples(source._BaseLibSVM__Xfit, support)
    else:
        vectors = None if source.kernel == "precomputed" else source.support_vectors_.copy()
        vectors = sp.csr_array(vectors) if sp.issparse(vectors) else vectors
    coefficients = source._dual_coef_.toarray() if sp.issparse(source._dual_coef_) else source._dual_coef_
    gamma = float(source._gamma) if source.kernel in KERNELS_WITH_GAMMA else 0.0
    kernel = KernelSpec(source.kernel, gamma, source.degree, source.coef0)
    sigmoids: tuple[Any, ...] = ()
    if labels is not None and len(getattr(source, "_probA", ())):
        sigmoids = source._probA, source._probB
        estimator.set_params(probability=wants_probabilities(source))
    rho = -source._intercept_
    model = LibsvmModel(svm_type, kernel, labels, source.n_support_, support, vectors, coefficients, rho, *sigmoids)
    return model.load_into(
        estimator,
        source.shape_fit_,
        feature_names=copy.copy(getattr(source, "feature_names_in_", None)),
        class_weight=None if labels is None else source.class_weight_.copy(),
        libsvm_order=None if labels is None else np.arange(len(labels)),  # Its LIBSVM couples even two classes.
        steps=np.array(source.n_iter_, np.int64, ndmin=1),
        status=np.full(len(rho), Status.MAX_ITER if source.fit_status_ else Status.CONVERGED, np.int64),
    )


def _shared_parameters(source: Any, target: Any) -> dict[str, Any]:
    """Those that mean the same in both libraries."""
    names = (source.get_params(deep=False).keys() & target.get_params(deep=False).keys()) - {
        "probability",
        "cache_size",
    }
    return {name: on_host(getattr(source, name)) for name in names}


def _refuse_what_it_cannot_hold(exported: Any, model: Model, has_probabilities: bool) -> None:
    if has_probabilities and "probability" not in exported.get_params():
        reason = (
            "this release of it has no probability=True. Call set_params(probability=False) first, which needs no "
            "refit and keeps the predictions"
        )
    elif sp.issparse(model.support_vectors) and not model.support.size:
        reason = "it cannot hold a sparse model without support vectors. This model is the constant intercept_"
    else:
        return
    raise no_counterpart("scikit-learn", reason)


def _libsvm_csr(matrix: Any) -> Any:
    indices, starts = matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)
    return sp.csr_array((matrix.data.copy(), indices, starts), matrix.shape)
