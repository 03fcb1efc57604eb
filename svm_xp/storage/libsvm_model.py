"""A model as LIBSVM holds it, in its files and inside scikit-learn, and the way to and from our estimators."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from svm_xp.backends import HostArray, to_host
from svm_xp.backends.sparse_rows import keep_columns
from svm_xp.kernels import KernelSpec
from svm_xp.problems.model import Model
from svm_xp.problems.scheme import Scheme

# Both are in the order of the numbers that `svm-train` takes for them.
SVM_TYPES = {"c_svc": "SVC", "nu_svc": "NuSVC", "one_class": "OneClassSVM", "epsilon_svr": "SVR", "nu_svr": "NuSVR"}
KERNEL_TYPES = {
    "linear": "linear",
    "polynomial": "poly",
    "rbf": "rbf",
    "sigmoid": "sigmoid",
    "precomputed": "precomputed",
}
KERNELS_OF = {
    "ONNX": ("linear", "poly", "rbf", "sigmoid"),
    "LIBSVM": (*KERNEL_TYPES.values(),),
    "scikit-learn": (*KERNEL_TYPES.values(), "callable"),
}


def public_name(estimator: Any) -> str:
    """The class of ours that `estimator` is, or derives from."""
    return next(cls.__name__ for cls in type(estimator).__mro__ if cls.__module__ == "svm_xp")


def refuse_unless_expressible(estimator: Any, target: str) -> None:
    """The three targets know the same models, but for kernels that the caller supplies."""
    kernel = "callable" if callable(estimator._model.kernel.name) else estimator._model.kernel.name
    if estimator.n_outputs_ > 1:
        reason = f"it takes one target, and y had {estimator.n_outputs_} columns. Fit a model to each column instead"
    elif kernel not in KERNELS_OF[target]:
        reason = f"it has no {kernel} kernel. Its kernels are {', '.join(KERNELS_OF[target])}"
    elif estimator._model.scheme.n_classes > 2 and estimator._model.scheme.one_vs_rest:
        reason = "its SVMs have no multiclass='ovr'. Fit with multiclass='ovo' instead"
    else:
        return
    raise no_counterpart(target, reason)


def no_counterpart(target: str, reason: str) -> ValueError:
    return ValueError(f"This model has no counterpart in {target}: {reason}.")


@dataclass(frozen=True, eq=False)
class LibsvmModel:
    """Each machine decides by `sum(coefficients * K(x, vectors)) - rho`. In a pair, positive means the first class."""

    svm_type: str
    kernel: KernelSpec
    labels: HostArray | None  # In any order. None outside classifiers.
    n_support: HostArray
    support: HostArray  # Rows of the training data. Only a precomputed kernel depends on them.
    vectors: Any  # Dense, CSR, or None for a precomputed kernel.
    coefficients: HostArray  # (slots, support vectors): see `Scheme`.
    rho: HostArray
    # The first class's chance is `1 / (1 + exp(prob_a * decision + prob_b))`. A regressor has only `prob_a`, which is
    # the scale of a Laplace distribution of its errors.
    prob_a: HostArray | None = None
    prob_b: HostArray | None = None

    @property
    def scheme(self) -> Scheme:
        return Scheme(len(self.n_support))

    @classmethod
    def of(cls, estimator: Any) -> Self:
        """For an estimator that has passed `refuse_unless_expressible`."""
        model: Model = estimator._model
        labels, vectors, sign = vars(estimator).get("_classes"), model.support_vectors, _sign(model.scheme)
        if not (vectors is None or sp.issparse(vectors)):
            vectors = to_host(vectors).astype(np.float64)
        prob_a = prob_b = None
        if model.calibration is not None:
            prob_a, prob_b = (model.calibration[:, 0], None) if labels is None else (estimator.probA_, estimator.probB_)
        svm_type = next(key for key, name in SVM_TYPES.items() if name == public_name(estimator))
        coefficients, rho = sign * model.dual_coef, -sign * model.intercept
        own = cls(
            svm_type, model.kernel, labels, model.n_support, model.support, vectors, coefficients, rho, prob_a, prob_b
        )
        return own if model.libsvm_order is None else own.with_class_order(model.libsvm_order)

    def load_into(self, estimator: Any, shape_fit: tuple[int, ...], **known: Any) -> Any:
        """Make `estimator` this model. `known` has further fields of the stored format, such as `feature_names`."""
        ordered = self
        if self.labels is not None:
            ordered = self.with_class_order(order := np.argsort(self.labels))
            if len(order) > 2:  # Two have no ties, and LIBSVM takes their sigmoid as it is.
                known["libsvm_order"] = np.argsort(order)
        estimator._restore(ordered._as_stored(shape_fit) | known)  # It checks that the parts fit together.
        return estimator

    def with_class_order(self, order: HostArray) -> Self:
        """The same machines, with class `order[i]` in place `i`. A pair whose classes change places changes sign."""
        assert self.labels is not None
        scheme, places = self.scheme, np.argsort(order)
        old_classes = np.arange(len(order)).repeat(self.n_support)
        taken = np.argsort(places[old_classes], kind="stable")
        own, slots = old_classes[taken], np.arange(scheme.n_slots)[:, None]
        rivals = order[slots + (slots >= places[own])]
        stays = (own < rivals) == (places[own] < places[rivals])
        first, second = (order[side] for side in scheme.pairs)
        machines = scheme.machine_of(np.minimum(first, second), np.maximum(first, second))
        signs, is_in_order = np.where(first < second, 1, -1), (order[:-1] < order[1:]).all()
        return replace(
            self,
            labels=self.labels[order],
            n_support=self.n_support[order],
            support=self.support[taken],
            vectors=self.vectors if self.vectors is None or is_in_order else self.vectors[taken],
            coefficients=np.where(stays, 1, -1) * self.coefficients[rivals - (rivals > own), taken],
            rho=signs * self.rho[machines],
            prob_a=None if self.prob_a is None else self.prob_a[machines],
            prob_b=None if self.prob_b is None else signs * self.prob_b[machines],
        )

    def machine_coefficients(self) -> Any:
        """`coefficients` unpacked, as a sparse `(machines, support vectors)` matrix."""
        unknown = np.empty(0)
        parts = self.support, None, self.n_support, self.coefficients, -self.rho
        return Model(
            self.kernel, self.scheme, *parts, gap=unknown, steps=unknown, status=unknown
        ).machine_coefficients()

    def _weight_vectors(self) -> Any:
        if not sp.issparse(self.vectors):
            return self.machine_coefficients() @ self.vectors
        columns = np.unique(self.vectors.indices)  # SciPy's product takes memory for every column, used or not.
        compact = (self.machine_coefficients() @ keep_columns(self.vectors, columns)).sorted_indices()
        shape = len(self.rho), self.vectors.shape[1]
        return sp.csr_array((compact.data, columns[compact.indices], compact.indptr), shape)

    def _as_stored(self, shape_fit: tuple[int, ...]) -> dict[str, Any]:
        """The fields of `docs/storing-models.md`."""
        sign, n_machines, calibration = _sign(self.scheme), len(self.rho), None
        if self.prob_a is not None and self.prob_b is not None:
            calibration = np.column_stack([-self.prob_a, -sign * self.prob_b])
        elif self.prob_a is not None:
            calibration = np.column_stack([self.prob_a, [0.0]])
        return {
            "kernel": self.kernel.name,
            "gamma": self.kernel.gamma,
            "degree": self.kernel.degree,
            "coef0": self.kernel.coef0,
            "classes": self.labels,
            "class_weight": None if self.labels is None else np.ones(len(self.labels)),
            "one_vs_rest": False,
            "support": self.support.astype(np.int64),
            "n_support": self.n_support.astype(np.int64),
            "dual_coef": sign * self.coefficients,
            "intercept": -sign * self.rho,
            "support_vectors": self.vectors,
            "coef": sign * self._weight_vectors() if self.kernel.name == "linear" else None,
            "calibration": calibration,
            "gap": np.full(n_machines, np.nan),  # LIBSVM does not keep it.
            "steps": np.zeros(n_machines, np.int64),
            "status": np.zeros(n_machines, np.int64),
            "shape_fit": shape_fit,
            "feature_names": None,
        }


def _sign(scheme: Scheme) -> int:
    """With two classes, our positive one is the second."""
    return -1 if scheme.n_classes == 2 else 1
