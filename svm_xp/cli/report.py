"""The figures that LIBSVM prints, in its words, since scripts such as its grid.py read them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from svm_xp.backends import HostArray
from svm_xp.runtime.spans import spans
from svm_xp.storage.libsvm_model import LibsvmModel

MOST_DECISIONS = 2**24  # At a time, since many classes have very many pairs.


def regression_scores(y: HostArray, predicted: HostArray) -> tuple[float, float]:
    """The mean squared error and the squared correlation, which is NaN for a constant."""
    a, b = y - y.mean(), predicted - predicted.mean()
    with np.errstate(invalid="ignore"):
        return float(np.mean((y - predicted) ** 2)), float((a @ b) ** 2 / ((a @ a) * (b @ b)))


def laplace_note(scale: float) -> str:
    return (
        "Prob. model for test data: target value = predicted value + z,\n"
        f"z: Laplace distribution e^(-|z|/sigma)/(2sigma),sigma={scale:g}"
    )


def training_report(estimator: Any, X: Any, y: HostArray) -> Iterator[str]:
    """A paragraph for each machine. A classifier's `y` holds class numbers."""
    model = LibsvmModel.of(estimator)
    kind, coefficients, steps = model.svm_type, model.machine_coefficients(), np.atleast_1d(estimator.n_iter_)
    at_vectors = _decisions_at_own_vectors(estimator, X, model, coefficients)
    classes = np.zeros(len(y), int) if model.labels is None else y
    sizes, weights = np.bincount(classes), getattr(estimator, "class_weight_", np.ones(1))
    pairs = zip(*model.scheme.pairs, strict=True) if model.labels is not None else [(0,)]
    for machine, pair in enumerate(map(list, pairs)):
        own = slice(*coefficients.indptr[machine : machine + 2])
        beta, decisions, rho = coefficients.data[own], at_vectors[own], model.rho[machine]
        rows, n_rows, total = model.support[coefficients.indices[own]], sizes[pair].sum(), np.abs(beta).sum()
        # NuSVC's coefficients are divided by the margin, and so is their bound of 1.
        C = total / (estimator.nu * n_rows) if kind == "nu_svc" else getattr(estimator, "C", 1.0)
        is_bounded = np.abs(beta) >= (1 - 1e-9) * C * weights[classes[rows]]
        objective = beta @ (decisions + rho) / 2

        yield f"optimization finished, #iter = {steps[machine]}"
        if kind in ("c_svc", "epsilon_svr") and np.ptp(weights[pair]) == 0:
            yield f"nu = {total / (C * weights[pair[0]] * n_rows):f}"
        if kind == "c_svc":
            objective -= total
        elif kind == "nu_svc":
            yield f"C = {C:f}"
        elif kind == "epsilon_svr":
            objective += estimator.epsilon * total - y[rows] @ beta
        elif kind == "nu_svr":
            objective -= y[rows] @ beta
            # Free support vectors lie on the tube's edge, and the others outside it.
            yield f"epsilon = {min(np.abs(y[rows] - decisions), default=0):f}"
        yield f"obj = {objective:f}, rho = {rho:f}"
        yield f"nSV = {len(beta)}, nBSV = {is_bounded.sum()}"
    if model.labels is not None:
        yield f"Total nSV = {len(model.support)}"


def _decisions_at_own_vectors(estimator: Any, X: Any, model: LibsvmModel, coefficients: Any) -> HostArray:
    """For each entry of the sparse `coefficients`, its machine's decision value at its vector, with LIBSVM's sign."""
    machines, vectors = coefficients.tocoo().coords
    values, decide = np.empty(len(vectors)), getattr(estimator, "decision_function", estimator.predict)
    for part in spans(len(model.support), MOST_DECISIONS // len(model.rho)):
        table = decide(X[model.support[part]]).reshape(-1, len(model.rho))
        inside = (part.start <= vectors) & (vectors < part.stop)
        values[inside] = table[vectors[inside] - part.start, machines[inside]]
    return -values if model.scheme.n_classes == 2 else values
