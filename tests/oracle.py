"""Optimality recomputed from a model's public attributes, naively and in float64.

It shares no code with the library, and also reads scikit-learn's models.
"""

import itertools
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import additive_chi2_kernel


def to_numpy(array):
    if type(array).__module__.startswith("cupy"):
        array = array.get()
    if sp.issparse(array):
        return array.toarray()
    if type(array).__module__.startswith("array_api_strict"):
        return np.from_dlpack(array.to_device(type(array.device)("CPU_DEVICE")))
    return np.asarray(array)


def directions(X):
    lengths = np.hypot.reduce(np.abs(X), axis=1, keepdims=True)
    return X / np.where(lengths > 0, lengths, 1)


def kernel_matrix(model, A, B, gamma):
    if model.kernel == "rbf":
        return np.exp(-gamma * cdist(A, B, "sqeuclidean"))
    if model.kernel == "laplacian":
        return np.exp(-gamma * cdist(A, B, "cityblock"))
    if model.kernel == "linear":
        return A @ B.T
    if model.kernel == "cosine":
        return directions(A) @ directions(B).T
    if model.kernel == "tanimoto":
        unit = np.abs(A).max() or 1.0  # Squares must not overflow.
        A, B = A / unit, B / unit
        shared = A @ B.T
        either = np.sum(A**2, axis=1)[:, None] + np.sum(B**2, axis=1) - shared
        return np.divide(shared, either, out=np.ones_like(shared), where=either > 0)
    if model.kernel == "chi2":
        return np.exp(additive_chi2_kernel(gamma * A, gamma * B)) if len(B) else np.zeros((len(A), 0))
    argument = gamma * (A @ B.T) + model.coef0
    return np.tanh(argument) if model.kernel == "sigmoid" else argument**model.degree


def numeric_gamma(model, X, weights):
    if model.gamma == "scale":
        unit = np.abs(X).max() or 1.0  # Squares must not overflow.
        shifted = X - X[0, 0]  # Far from zero, the mean itself would be rounded.
        deviations = (shifted - np.average(shifted.mean(axis=1), weights=weights)) / unit
        if model.kernel == "laplacian" and np.ptp(X):
            return 1 / np.average(np.abs(deviations).sum(axis=1), weights=weights) / unit
        if model.kernel == "chi2" and np.ptp(X):
            deviation = np.average(np.abs(deviations).mean(axis=1), weights=weights)
            return np.average(X.mean(axis=1), weights=weights) / unit / (X.shape[1] * deviation**2) / unit
        variance = np.average(np.mean(deviations**2, axis=1), weights=weights)
        return 1 / (X.shape[1] * variance) / unit / unit if np.ptp(X) else 1.0
    return 1 / X.shape[1] if model.gamma == "auto" else model.gamma


class Problem(NamedTuple):
    rows: np.ndarray
    signs: np.ndarray
    coef: np.ndarray
    intercept: float


def binary_problems(model, y):
    table = np.zeros((model.dual_coef_.shape[0], len(y)))
    table[:, to_numpy(model.support_)] = to_numpy(model.dual_coef_)
    intercepts, everything = to_numpy(model.intercept_), np.arange(len(y))
    if not hasattr(model, "classes_"):
        return [Problem(everything, np.ones(len(y)), table[0], intercepts[0])]
    labels, k = np.searchsorted(to_numpy(model.classes_), y), model.classes_.shape[0]
    if k == 2 or getattr(model, "multiclass", "ovo") == "ovr":
        positives = [1] if k == 2 else range(k)
        return [
            Problem(everything, np.where(labels == c, 1, -1), *rest)
            for c, *rest in zip(positives, table, intercepts, strict=True)
        ]
    problems = []
    for (i, j), intercept in zip(itertools.combinations(range(k), 2), intercepts, strict=True):
        rows = np.flatnonzero((labels == i) | (labels == j))
        first = labels[rows] == i
        problems.append(
            Problem(rows, np.where(first, 1, -1), np.where(first, table[j - 1, rows], table[i, rows]), intercept)
        )
    return problems


def gap_of(model, problem, sums, targets, weights, slack=1e-9):
    """Assert feasibility, and return LIBSVM's KKT gap on rows where `sums = K @ coef` is not NaN."""
    name, signs, coef = type(model).__name__, problem.signs, problem.coef
    bounds = weights * getattr(model, "C", 1) if name in ("SVC", "SVR", "NuSVR") else weights
    if name == "NuSVC":  # Undo the division by the margin.
        margin = model.nu * weights.sum() / np.abs(coef).sum()
        coef, sums = coef * margin, sums * margin
    total = model.nu * weights.sum() if name == "OneClassSVM" else 0
    # NuSVR's coefficients are differences of variables whose own sum can be far larger.
    rounding = 1e-14 * model.nu * bounds.sum() if name == "NuSVR" else 0
    assert abs(coef.sum() - total) <= slack * (np.abs(coef).sum() + total) + rounding
    if name in ("SVR", "NuSVR"):
        assert name == "SVR" or np.abs(coef).sum() <= model.nu * bounds.sum() * (1 + slack)
        signs, coef = np.repeat([1, -1], len(coef)), np.r_[np.maximum(coef, 0), np.minimum(coef, 0)]
        bounds, sums, targets = np.tile(bounds, 2), np.tile(sums, 2), np.tile(targets, 2)
    alpha = coef * signs
    assert alpha.min() >= 0 and np.all(alpha <= bounds * (1 + slack))
    linear = {"SVC": signs, "NuSVR": targets}.get(name, 0)
    gradient = (targets - model.epsilon * signs if name == "SVR" else linear) - sums
    grows, shrinks = alpha < bounds * (1 - slack), alpha > 0
    rises, falls = np.where(signs > 0, grows, shrinks), np.where(signs > 0, shrinks, grows)
    groups = [signs > 0, signs < 0] if name in ("NuSVC", "NuSVR") else [True]
    rises, falls = rises & ~np.isnan(sums), falls & ~np.isnan(sums)
    edges = [(gradient[rises & g].max(initial=-np.inf), gradient[falls & g].min(initial=np.inf)) for g in groups]
    return max(0, *(top - bottom for top, bottom in edges))


def gaps(model, X, y, weights=None):
    """Each problem's KKT gap, and the rounding of this very computation."""
    X, y = to_numpy(X).astype(np.float64), np.asarray(y)
    weights = np.ones(len(y)) if weights is None else np.asarray(weights, float)
    gamma = numeric_gamma(model, X, weights)
    if hasattr(model, "classes_"):
        weights = weights * model.class_weight_[np.searchsorted(to_numpy(model.classes_), y)]
    found = []
    for problem in binary_problems(model, y):
        rows, used = problem.rows, problem.coef != 0
        K = kernel_matrix(model, X[rows], X[rows[used]], gamma)
        gap = gap_of(model, problem, K @ problem.coef[used], y[rows], weights[rows])
        found.append((gap, 32 * np.finfo(float).eps * (np.abs(K) @ np.abs(problem.coef[used])).max()))
    return np.array(found).T


def assert_optimal(model, X, y, weights=None):
    gap, rounding = gaps(model, X, y, weights)
    assert model.fit_status_ == 0
    assert np.all(gap <= 2 * model.tol + rounding), gap.max()
