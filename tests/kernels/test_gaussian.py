"""The RBF kernel keeps its digits far from the origin."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

from svm_xp.backends import to_host
from svm_xp.gram.blocks import build_blocks
from svm_xp.kernels import KernelSpec


def twins(n_far, spread):
    """Pairs of close rows, of which some pairs are scattered far out."""
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(100, 5))
    centres[:n_far] *= spread
    return (centres[:, None] + rng.normal(size=(100, 2, 5)) / 3).reshape(200, 5)


def clusters():
    return twins(0, 1) + 1e7 * (np.arange(200) % 3)[:, None]


@pytest.mark.parametrize("form", ["dense", "sparse"])
@pytest.mark.parametrize(
    "X, dtype, atol",
    [
        (twins(100, 1e3), "float64", 1e-12),
        (twins(100, 1e7), "float64", 1e-8),
        (twins(5, 1e7), "float64", 1e-8),
        (twins(5, 300), "float32", 1e-4),
        (clusters(), "float64", 1e-8),
    ],
    ids=["scattered", "widely scattered", "outliers", "outliers in float32", "clusters"],
)
def test_close_rows_far_out(library, form, X, dtype, atol):
    backend, rows, expected = library.backend, np.arange(200), np.exp(-0.5 * cdist(X, X, "sqeuclidean"))
    with backend.running(2):
        data = backend.array(X) if form == "dense" else sp.csr_array(X)
        kernel = KernelSpec("rbf", 0.5, 3, 0).bind(backend, data, rows, training=True, zero_sum=False)
        points = kernel.embed(data, rows, getattr(backend.xp, dtype)).points
        assert_allclose(to_host(kernel.entries(points.span(slice(0, 70)), points)), expected[:70], rtol=0, atol=atol)
        halves = backend.array(rows.reshape(2, 100))
        blocks = to_host(build_blocks(kernel, points, halves, halves))
    assert_allclose(blocks, [expected[:100, :100], expected[100:, 100:]], rtol=0, atol=atol)


def test_close_sparse_rows_that_differ_in_unseen_columns(library):
    backend, rows = library.backend, np.arange(200)
    X = np.pad(twins(100, 1e3), ((0, 0), (0, 2000)))
    queries = X.copy()
    queries[:, [50, 60, 70]] = 1, -1, 0.5
    with backend.running(2):
        kernel = KernelSpec("rbf", 0.5, 3, 0).bind(backend, sp.csr_array(X), rows, training=False, zero_sum=False)
        entries = kernel.entries(*(kernel.embed(sp.csr_array(a), rows, backend.real).points for a in (queries, X)))
    assert_allclose(to_host(entries), np.exp(-0.5 * cdist(queries, X, "sqeuclidean")), rtol=0, atol=1e-11)
