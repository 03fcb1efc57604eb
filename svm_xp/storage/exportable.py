"""The methods that hand a fitted model to LIBSVM and to skl2onnx."""

from collections.abc import Callable
from typing import Any

import scipy.sparse as sp
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from svm_xp.storage import libsvm_file
from svm_xp.storage.files import FilePath, replacing
from svm_xp.storage.libsvm_model import LibsvmModel, no_counterpart, refuse_unless_expressible


class Exportable:
    to_sklearn: Callable[..., Any]

    def to_libsvm(self, path: FilePath, *, zero_based: bool = False) -> None:
        """Write the fitted model as a model file of LIBSVM, which `svm-predict` and `svm_xp.from_libsvm` read.

        Parameters
        ----------
        path : str or path-like
            A file that is already there is replaced only once the new one is whole.
        zero_based : bool, default=False
            Whether the first feature has index 0 in the data files that the model will be used on.

        Raises
        ------
        ValueError
            If LIBSVM has no counterpart: for a kernel that it lacks, labels that are not whole numbers, several
            targets, and `multiclass="ovr"` with more than two classes.
        """
        steps, estimator = self._exported_parts("LIBSVM")
        if steps:
            raise no_counterpart("LIBSVM", "its files hold no preprocessor. Export best_estimator_[-1] instead")
        with replacing(path) as file:
            libsvm_file.write(file, LibsvmModel.of(estimator), first_index=0 if zero_based else 1)

    def onnx_parser(self) -> Callable[..., None]:
        """skl2onnx calls this on a class that it does not know. So nothing has to be registered or imported first."""
        _, estimator = self._exported_parts("ONNX")
        if getattr(estimator, "break_ties", False) and estimator._model.scheme.is_pairwise:
            raise no_counterpart("ONNX", "it has no break_ties. Call set_params(break_ties=False) first")
        if not estimator._model.support.size:
            raise no_counterpart("ONNX", "it needs a support vector. This model is the constant intercept_")
        twin = self.to_sklearn()
        last = twin[-1] if isinstance(twin, Pipeline) else twin
        if sp.issparse(last.support_vectors_):
            last.support_vectors_, last.dual_coef_ = last.support_vectors_.toarray(), last.dual_coef_.toarray()

        def put_twin_in_our_place(scope: Any, inputs: Any) -> None:
            from skl2onnx import get_model_alias

            # skl2onnx ties options to an object, so they would not reach the twin. Pipelines add zipmap unasked.
            options = scope.options or {}
            for name, value in (options.get(type(self), {}) | options.get(id(self), {})).items():
                if value and (name, value) != ("zipmap", True):
                    raise ValueError(f"For the option {name}={value!r}, give skl2onnx model.to_sklearn() instead.")
            scope.replace_raw_operator(self, twin, get_model_alias(type(twin)))

        return put_twin_in_our_place

    def _exported_parts(self, target: str) -> tuple[list[Any], Any]:
        """The steps before the SVM, which a search may have, and the SVM itself."""
        check_is_fitted(self)
        best = self._best() if hasattr(self, "_best") else self
        *steps, estimator = best if isinstance(best, Pipeline) else [best]
        refuse_unless_expressible(estimator, target)
        return steps, estimator
