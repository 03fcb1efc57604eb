"""Our estimators, from models that LIBSVM or scikit-learn fitted."""

import copy
from dataclasses import replace
from numbers import Integral
from typing import Any

from sklearn import svm
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from svm_xp.loading import ESTIMATORS
from svm_xp.storage import export, libsvm_file
from svm_xp.storage.files import FilePath
from svm_xp.storage.libsvm_data import with_columns
from svm_xp.storage.libsvm_model import SVM_TYPES, LibsvmModel


def from_sklearn(estimator: Any) -> Any:
    """Convert a fitted SVM of scikit-learn, to predict faster without fitting again.

    Parameters
    ----------
    estimator : fitted `SVC`, `NuSVC`, `SVR`, `NuSVR` or `OneClassSVM` of `sklearn.svm`
        Or a `Pipeline` that ends in one. It is left as it is.

    Returns
    -------
    estimator : fitted estimator
        Ours of the same name, with the same parameters and model. For a pipeline, a new one that shares the
        earlier steps.

    Examples
    --------
    >>> import sklearn.svm, svm_xp
    >>> fitted = sklearn.svm.SVC().fit([[0.0], [1.0], [3.0], [4.0]], ["low", "low", "high", "high"])
    >>> svm_xp.from_sklearn(fitted).predict([[3.5]]).tolist()
    ['high']
    """
    if isinstance(estimator, Pipeline):
        *earlier, (name, last) = estimator.steps
        return copy.copy(estimator).set_params(steps=[*earlier, (name, from_sklearn(last))])
    for svm_type, name in SVM_TYPES.items():
        if isinstance(estimator, getattr(svm, name)):
            check_is_fitted(estimator)
            return export.copy_from_sklearn(estimator, ESTIMATORS[name](), svm_type)
    raise TypeError(
        f"estimator is a {type(estimator).__module__}.{type(estimator).__name__}. It must be one of "
        f"{', '.join(SVM_TYPES.values())} from sklearn.svm, or a Pipeline that ends in one. For a search, pass its "
        "best_estimator_."
    )


def from_libsvm(path: FilePath, *, n_features: int | None = None, zero_based: bool = False) -> Any:
    """Read a model file of LIBSVM, as `svm-train` and `to_libsvm` write them.

    Parameters
    ----------
    path : str or path-like
        The model file.
    n_features : int, default=None
        The number of columns that `X` will have, which the file does not record. By default, the fewest that hold
        its support vectors. With a precomputed kernel, this is the number of training samples.
    zero_based : bool, default=False
        Whether the first feature had index 0 in the training file.

    Returns
    -------
    estimator : fitted `SVC`, `NuSVC`, `SVR`, `NuSVR` or `OneClassSVM`
        Its `classes_` are sorted. Parameters that the file lacks, such as `C`, have their defaults.

    Raises
    ------
    ValueError
        If the file is not a whole model, or has features that `n_features` and `zero_based` leave no column for.

    Examples
    --------
    >>> import svm_xp
    >>> svm_xp.SVC().fit([[0.0], [1.0], [3.0], [4.0]], [7, 7, 2, 2]).to_libsvm("example.model")
    >>> svm_xp.from_libsvm("example.model").predict([[3.5]]).tolist()
    [2]
    """
    model, first = libsvm_file.read(path), 0 if zero_based else 1
    if model.vectors is not None and (model.vectors.indices < first).any():
        raise ValueError(f"{path} has a feature with index 0. Pass zero_based=True.")
    needed = columns_needed(model, first)
    if n_features is not None and not (isinstance(n_features, Integral) and n_features >= needed):
        raise ValueError(f"n_features={n_features!r} must be a whole number of at least {needed}, which {path} uses.")
    return estimator_for(model, first, int(n_features or needed))


def columns_needed(model: LibsvmModel, first_index: int) -> int:
    if model.vectors is None:
        return int(model.support.max(initial=0)) + 1
    return max(1, model.vectors.shape[1] - first_index)


def estimator_for(model: LibsvmModel, first_index: int, n_features: int) -> Any:
    """For a model from a file, to be used on columns that begin at the file's `first_index`."""
    kernel = model.kernel
    estimator = ESTIMATORS[SVM_TYPES[model.svm_type]](kernel=kernel.name, degree=kernel.degree, coef0=kernel.coef0)
    if kernel.name not in ("linear", "precomputed"):
        estimator.set_params(gamma=kernel.gamma)
    if model.prob_b is not None:
        estimator.set_params(probability=True)
    if model.vectors is None:
        return model.load_into(estimator, (n_features, n_features))
    vectors = with_columns(model.vectors, first_index, n_features)
    return replace(model, vectors=vectors).load_into(estimator, (len(model.support), n_features))
