"""Small seeded problems."""

import numpy as np

from svm_xp.backends import to_host
from svm_xp.backends.portable.smo import Blocks

ESTIMATORS = ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"]


def blobs(n_rows, n_classes=2, n_features=4, seed=0, spread=1.5):
    """Overlapping clouds. The labels also serve as targets for regression."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(n_rows) % n_classes
    return spread * rng.normal(size=(n_classes, n_features))[y] / 2 + rng.normal(size=(n_rows, n_features)), y


def random_blocks(count, size, dtype, n_groups=1, max_steps=10**6, seed=0, C=1):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(count, size, 3))
    gram = np.exp(-0.5 * np.sum((X[:, :, None] - X[:, None]) ** 2, axis=3))
    signs = np.where(X[:, :, 0] + rng.normal(size=(count, size)) > 0, 1.0, -1.0)
    extent = signs * rng.choice([0, 1, 3.5], (count, size), p=[0.1, 0.6, 0.3])
    beta = extent * rng.choice([0, 0.3, 1], (count, size))
    gradient = signs - (gram @ beta[:, :, None])[:, :, 0]
    bounds = C * np.minimum(extent, 0), C * np.maximum(extent, 0)
    limits = np.full(count, 1e-3), np.full(count, max_steps)
    return Blocks(gram.astype(dtype), gradient.astype(dtype), C * beta, *bounds, *limits, n_groups)


def outputs(model, X):
    """The continuous output of any of the estimators."""
    return getattr(model, "decision_function", model.predict)(X)


def exact_product(gram, beta):
    """`K @ beta` in full precision, for problems on an operator's first view."""
    problems, positions, sums = gram.exact_products(np.zeros(len(beta), int), beta, np.ones(beta.shape, bool))
    product = np.full(beta.shape, np.nan)
    product[problems, positions] = to_host(sums)
    return product
