"""Open a saved model."""

import os
from typing import Any

from svm_xp.estimators import archive
from svm_xp.estimators.archive import ModelFileError
from svm_xp.estimators.classifiers import SVC, NuSVC
from svm_xp.estimators.one_class import OneClassSVM
from svm_xp.estimators.regressors import SVR, NuSVR
from svm_xp.estimators.search_estimators import SVCCV, SVRCV
from svm_xp.estimators.storable import check_format

ESTIMATORS: dict[str, Any] = {cls.__name__: cls for cls in (SVC, NuSVC, SVR, NuSVR, OneClassSVM, SVCCV, SVRCV)}


def load(path: str | os.PathLike[str]) -> Any:
    """Read a model that `save` wrote. Nothing in the file is run as code.

    Parameters
    ----------
    path : str or path-like
        The `.npz` file.

    Returns
    -------
    estimator : fitted estimator
        With its arrays in NumPy, wherever it was trained.

    Raises
    ------
    ValueError
        If the file is truncated, is not a model, is inconsistent, or is from a newer release.
    """
    header, arrays = archive.read(path)
    try:
        check_format(header)
        state = archive.decode(header, arrays)
        estimator = ESTIMATORS[state["estimator"]](**state["params"])
        estimator._restore(state["fitted"])
    except ModelFileError:
        raise
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise ModelFileError(
            f"{path} is inconsistent: a part is missing or malformed ({error!r}). Save it again from its source."
        ) from error
    return estimator
