"""Open a saved model."""

from typing import Any

from svm_xp.estimators.classifiers import SVC, NuSVC
from svm_xp.estimators.one_class import OneClassSVM
from svm_xp.estimators.regressors import SVR, NuSVR
from svm_xp.search.estimators import SVCCV, SVRCV
from svm_xp.storage import archive
from svm_xp.storage.archive import ModelFileError
from svm_xp.storage.files import PathOrFile
from svm_xp.storage.storable import check_format

ESTIMATORS: dict[str, Any] = {cls.__name__: cls for cls in (SVC, NuSVC, SVR, NuSVR, OneClassSVM, SVCCV, SVRCV)}


def load(path: PathOrFile) -> Any:
    """Read a model that `save` wrote. Nothing in the file is run as code.

    Parameters
    ----------
    path : str, path-like or binary file
        The `.npz` file. An open file is read from where it stands to its end, and left open.

    Returns
    -------
    estimator : fitted estimator
        With its arrays in NumPy, wherever it was trained.

    Raises
    ------
    ValueError
        If the file is truncated or damaged, is not a model, is inconsistent, or is from a newer release.
    """
    with archive.opened(path) as (header, read_array):
        try:
            check_format(header)
            state = archive.decode(header, read_array)
            estimator = ESTIMATORS[state["estimator"]](**state["params"])
            estimator.__setstate__({"format": state["format"], "params": {}, "fitted": dict(state["fitted"])})
        except (ModelFileError, MemoryError):
            raise
        except Exception as error:
            raise ModelFileError(
                f"{archive.name_of(path)} is inconsistent: a part is missing or malformed ({error!r}). Save it again "
                "from its source."
            ) from error
    return estimator
