"""Fits that read a stored Gram matrix reach the same optimum."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics.pairwise import rbf_kernel

import svm_xp
from svm_xp.gram import factory, matrix
from svm_xp.gram.gathered import GatheredGram
from svm_xp.kernels.supplied import PrecomputedKernel
from tests import oracle
from tests.data import ESTIMATORS, blobs, outputs


@pytest.fixture
def stored(monkeypatch):
    """The shapes of the matrices that were computed whole."""
    shapes, build = [], matrix.build_blocks

    def build_and_note(kernel, points, left, right):
        if not isinstance(kernel, PrecomputedKernel):  # That one only reads the stored matrix.
            shapes.append(right.shape)
        return build(kernel, points, left, right)

    def gather_and_note(*arguments):
        gram = GatheredGram(*arguments)
        shapes.extend([(1, len(gram.points))] * bool(gram.held_bytes))
        return gram

    monkeypatch.setattr(matrix, "build_blocks", build_and_note)
    monkeypatch.setitem(factory.OPERATORS, "gathered", gather_and_note)
    return shapes


@pytest.mark.cpu_only  # At these widths, a GPU's entries are not expensive.
@pytest.mark.parametrize("name", ["SVC", "SVR", "NuSVR"])
@pytest.mark.parametrize("n_features", [400, 1000])
def test_wide_noisy_data_is_stored(stored, name, n_features):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(2100, n_features)), rng.integers(2, size=2100)
    model = getattr(svm_xp, name)(**{"nu": 0.2} if name == "NuSVR" else {}).fit(X, y)
    assert stored == [(1, 2100)]
    oracle.assert_optimal(model, X, y)


@pytest.mark.usefixtures("as_if_large")
def test_every_library_stores_expensive_entries(library, stored, monkeypatch):
    monkeypatch.setattr("svm_xp.problems.trainer.holds_whole", lambda *_: False)
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(80, 9000)), rng.integers(2, size=80)
    model = svm_xp.SVC().fit(library.array(X), y)
    assert stored == [(1, 80)]
    oracle.assert_optimal(model, X, y)


@pytest.mark.cpu_only  # A GPU stores any wide matrix that fits.
def test_wide_data_with_few_support_vectors_or_little_memory_is_not(stored):
    X, y = blobs(4000)
    X = X @ np.random.default_rng(0).normal(size=(4, 400))
    oracle.assert_optimal(svm_xp.SVC(C=10).fit(X, X[:, 0] > 0), X, X[:, 0] > 0)
    oracle.assert_optimal(svm_xp.SVC(cache_size=32).fit(X, y[::-1]), X, y[::-1])
    assert not stored


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_precomputed_matrix_is_read_in_place(library, name):
    X, y = blobs(70)
    weights, K, estimator = np.arange(70) % 3, rbf_kernel(X, gamma=0.3), getattr(svm_xp, name)
    model = estimator(kernel="precomputed", tol=1e-5).fit(library.array(K), y, weights)
    expected = outputs(estimator(gamma=0.3, tol=1e-7).fit(X, y, weights), X)
    assert_allclose(oracle.to_numpy(outputs(model, library.array(K))), expected, atol=1e-3)
