"""One versioned state of plain data, behind both `save` and pickle."""

from abc import abstractmethod
from typing import Any

from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from svm_xp.estimators.validation import on_host
from svm_xp.storage import archive
from svm_xp.storage.exportable import Exportable
from svm_xp.storage.files import PathOrFile
from svm_xp.storage.libsvm_model import public_name

FORMAT = 2
# The attributes that `_restore` sets again.
LEARNT = frozenset(
    """_model _predictors _classes classes_ class_weight_ support_ support_vectors_ n_support_ dual_coef_
    intercept_ offset_ kkt_gap_ n_iter_ fit_status_ shape_fit_ n_features_in_ feature_names_in_ best_estimator_
    best_params_ best_score_ best_index_ cv_results_ n_splits_ refit_time_ multimetric_""".split()  # noqa: SIM905
)


class Storable(Exportable):
    """It comes before `BaseEstimator` among the bases, whose pickling it replaces."""

    def save(self, path: PathOrFile) -> None:
        """Write the fitted model to one `.npz` file, which `svm_xp.load` reads without pickle.

        Parameters
        ----------
        path : str, path-like or binary file
            Used as given. A file that is already there is replaced only once the new one is whole. An open
            file is left open.

        Raises
        ------
        ValueError
            If a parameter is code, such as a callable kernel. Pickle such a model instead.
        """
        check_is_fitted(self)
        state = self.__getstate__()
        for stored in state, state["fitted"].get("best_estimator_", {}):
            stored.pop("other", None)
        archive.write(path, state)

    @abstractmethod
    def _fitted_state(self) -> dict[str, Any]:
        """What a fit learnt, in host arrays and plain containers."""

    @abstractmethod
    def _restore(self, fitted: dict[str, Any]) -> None: ...

    @abstractmethod
    def __sklearn_is_fitted__(self) -> bool: ...

    def __getstate__(self) -> dict[str, Any]:
        params = on_host(BaseEstimator.get_params(self, deep=False))
        fitted = self._fitted_state() if self.__sklearn_is_fitted__() else None
        # Whatever else was set on the object, such as metadata requests, goes along in a pickle.
        learnt = LEARNT if fitted is not None else ()
        other = {name: value for name, value in vars(self).items() if name not in params and name not in learnt}
        return {"format": FORMAT, "estimator": public_name(self), "params": params, "fitted": fitted, "other": other}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state)
        vars(self).update(state["params"] | state.get("other", {}))
        if state["fitted"] is not None:
            self._restore(state["fitted"])


def check_format(state: dict[str, Any]) -> None:
    if state["format"] > FORMAT:
        raise archive.ModelFileError(
            f"The model has format version {state['format']}, which is newer than this release of svm_xp reads "
            f"(up to {FORMAT}). Upgrade svm_xp."
        )
