"""Build scikit-learn's estimator from a fitted model. Only this module knows its private attributes."""

import copy
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn import svm

from svm_xp.backends import backend_of, to_host
from svm_xp.estimators.parameters import wants_probabilities
from svm_xp.estimators.validation import on_host
from svm_xp.kernels.samples import moved_samples, take_samples
from svm_xp.problems.model import Model


def to_sklearn(estimator: Any, model: Model) -> Any:
    _refuse_what_has_no_counterpart(estimator, model)
    kernel, n_classes = model.kernel, model.scheme.n_classes
    exported = next(getattr(svm, c.__name__) for c in type(estimator).__mro__ if c.__module__ == "svm_xp")()
    shared = exported.get_params().keys() - {"probability", "cache_size"}
    exported.set_params(**{name: on_host(getattr(estimator, name)) for name in shared})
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
        _probA=np.empty(0),
        _probB=np.empty(0),
        _effective_probability=False,
    )
    for name in "n_features_in_", "feature_names_in_", "classes_", "class_weight_", "offset_":
        if hasattr(estimator, name):
            setattr(exported, name, copy.copy(on_host(getattr(estimator, name))))
    return exported


def _refuse_what_has_no_counterpart(estimator: Any, model: Model) -> None:
    if model.kernel.name == "laplacian":
        reason = "it has no laplacian kernel. Fit with a precomputed or callable kernel instead"
    elif model.scheme.n_classes > 2 and model.scheme.one_vs_rest:
        reason = "its SVMs have no multiclass='ovr'. Fit with multiclass='ovo' instead"
    elif wants_probabilities(estimator):
        reason = (
            "its probabilities would differ from those of probability=True. Call set_params(probability=False) "
            "first, which needs no refit and keeps the predictions"
        )
    elif sp.issparse(model.support_vectors) and not model.support.size:
        reason = "it cannot hold a sparse model without support vectors. This model is the constant intercept_"
    else:
        return
    raise ValueError(f"This model has no counterpart in scikit-learn: {reason}.")


def _libsvm_csr(matrix: Any) -> Any:
    indices, starts = matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)
    return sp.csr_matrix((matrix.data.copy(), indices, starts), matrix.shape)
