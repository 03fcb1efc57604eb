"""A fitted model as named plain data, and back. `docs/storing-models.md` lists the names."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from svm_xp.backends import HostArray, backend_of, to_host
from svm_xp.kernels import KERNEL_NAMES, KernelSpec
from svm_xp.kernels.samples import moved_samples
from svm_xp.problems.model import Model
from svm_xp.problems.scheme import ManyColumns, scheme_for
from svm_xp.storage.archive import ModelFileError

ARRAYS = "support", "n_support", "dual_coef", "intercept", "gap", "steps", "status", "calibration"


def describe(estimator: Any, model: Model, classes: HostArray | None) -> dict[str, Any]:
    kernel, vectors = model.kernel, model.support_vectors
    return {name: getattr(model, name) for name in ARRAYS} | {
        "kernel": kernel.name,
        "gamma": kernel.gamma,
        "degree": kernel.degree,
        "coef0": kernel.coef0,
        "one_vs_rest": model.scheme.one_vs_rest,
        "class_counts": np.array(model.scheme.class_counts) if isinstance(model.scheme, ManyColumns) else None,
        "libsvm_order": model.libsvm_order,
        "support_vectors": moved_samples(vectors, backend_of(None)) if callable(kernel.name) else _plain(vectors),
        "coef": _plain(model.coef),
        "shape_fit": list(estimator.shape_fit_),
        "feature_names": getattr(estimator, "feature_names_in_", None),
        "classes": classes,
        "class_weight": None if classes is None else np.hstack(estimator.class_weight_),
    }


def restore(fitted: dict[str, Any], is_classifier: bool) -> tuple[Model, dict[str, Any]]:
    """The model, and the estimator's attributes that describe its data."""
    classes, names, shape = fitted["classes"], fitted["feature_names"], tuple(fitted["shape_fit"])
    n_classes, counts = 1 if classes is None else len(classes), fitted.get("class_counts")
    counts = [n_classes] if counts is None else counts.tolist()
    suits = min(counts) > 1 and sum(counts) == n_classes if is_classifier else classes is None and set(counts) == {1}
    _require(suits, "its classes do not suit the estimator")
    model = Model(
        kernel=KernelSpec(fitted["kernel"], float(fitted["gamma"]), int(fitted["degree"]), float(fitted["coef0"])),
        scheme=scheme_for(counts, one_vs_rest=bool(fitted["one_vs_rest"])),
        support_vectors=_matrix(fitted["support_vectors"]),
        coef=_matrix(fitted["coef"]),
        libsvm_order=fitted.get("libsvm_order"),
        **{name: fitted[name] for name in ARRAYS},
    )
    _require(names is None or names.shape == shape[1:], "the feature names do not match the features")
    _check(model, shape)
    attributes: dict[str, Any] = {"shape_fit_": shape}
    if len(shape) == 2:
        attributes["n_features_in_"] = shape[1]
    if names is not None:
        attributes["feature_names_in_"] = names
    if classes is not None:
        _require(fitted["class_weight"].shape == classes.shape, "the class weights do not match the classes")
        factors = [fitted["class_weight"][own] for own in model.scheme.class_spans]
        attributes["class_weight_"] = factors[0] if len(factors) == 1 else factors
    return model, attributes


def _plain(matrix: Any) -> Any:
    if sp.issparse(matrix):
        return {
            "data": matrix.data,
            "indices": matrix.indices,
            "indptr": matrix.indptr,
            "shape": list(matrix.shape),
        }
    return matrix if matrix is None else to_host(matrix).astype(np.float64, copy=False)


def _matrix(plain: Any) -> Any:
    if not isinstance(plain, dict):
        return plain
    matrix = sp.csr_array(tuple(np.array(plain[name]) for name in ("data", "indices", "indptr")), tuple(plain["shape"]))
    matrix.check_format()  # The compiled loops trust its indices.
    matrix.sum_duplicates()
    return matrix


def _check(model: Model, shape: tuple[int, ...]) -> None:
    name, scheme, n_vectors = model.kernel.name, model.scheme, len(model.support)
    _require(callable(name) or name in KERNEL_NAMES, f"the kernel {name!r} is unknown")
    _require(0 <= model.kernel.gamma < np.inf and model.kernel.degree >= 0, "gamma or degree is out of range")
    expected = {
        "support": ((n_vectors,), "i"),
        "n_support": ((scheme.n_classes,), "i"),
        "dual_coef": ((scheme.n_slots, n_vectors), "f"),
        "intercept": ((scheme.n_machines,), "f"),
        "steps": ((scheme.n_machines,), "i"),
        "status": ((scheme.n_machines,), "i"),
    }
    if name != "precomputed" and not callable(name):
        expected["support_vectors"] = (n_vectors, shape[1]), "f"
    if name == "linear" or model.coef is not None:
        expected["coef"] = (scheme.n_machines, shape[1]), "f"
    if model.calibration is not None:
        has_rivals = model.calibration.shape[1:] != (2,)  # Format 1 has none.
        expected["calibration"] = (scheme.n_machines, scheme.calibration_width if has_rivals else 2), "f"
    if model.libsvm_order is not None:
        expected["libsvm_order"] = (scheme.n_classes,), "i"
        _require(set(model.libsvm_order.tolist()) == set(range(scheme.n_classes)), "libsvm_order lacks a class")
    for field, (wanted, kind) in expected.items():
        array = getattr(model, field)
        _require(array.shape == wanted, f"{field} has shape {array.shape}, not {wanted}")
        values = array.data if sp.issparse(array) else array
        _require(array.dtype.kind == kind and np.isfinite(values).all(), f"{field} holds unusable values")
    _require(model.gap.shape == model.intercept.shape, "there is not one gap for each problem")
    _require(model.n_support.min() >= 0 and model.n_support.sum() == n_vectors, "n_support does not add up")
    _require(((model.support >= 0) & (model.support < shape[0])).all(), "support is outside the training data")


def _require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise ModelFileError(f"The stored model is inconsistent: {otherwise}. Save it again from its source.")
