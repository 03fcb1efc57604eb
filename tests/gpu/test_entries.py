"""The kernels for entries, sums and places, against their portable definitions."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from svm_xp.backends import backend_of
from svm_xp.backends.cpu import CpuBackend
from svm_xp.backends.formula import Chosen
from svm_xp.kernels import KernelSpec

rngs = st.integers(0, 2**16).map(np.random.default_rng)
counts = st.sampled_from([1, 63, 130, 1100])


def embedded(backend, name, X, dtype):
    rows = np.arange(X.shape[0])
    data = X if sp.issparse(X) else backend.array(X)
    kernel = KernelSpec(name, 1 / X.shape[1], 3, -0.5).bind(backend, data, rows, training=True, zero_sum=False)
    return kernel, kernel.embed(data, rows, dtype)


def definition(name, X):
    kernel, (points, _, _) = embedded(CpuBackend(), name, X, np.float64)
    return kernel.entries(points, points)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("form", ["dense", "sparse", "stored"])
@pytest.mark.parametrize("name", ["linear", "poly", "sigmoid", "rbf", "laplacian", "tanimoto", "chi2"])
@given(rngs, counts, st.sampled_from([1, 33, 130]), st.sampled_from([1, 14, 15, 40]))
def test_entries_and_sums(cupy, name, form, dtype, rng, n_sources, n_targets, n_features):
    backend, X = backend_of(cupy.ones(1)), rng.normal(size=(60, n_features)) * (rng.random((60, n_features)) < 0.4)
    X = np.abs(X) if name == "chi2" else X
    K, (kernel, (points, _, _)) = (
        definition(name, X),
        embedded(backend, name, sp.csr_array(X) if form == "sparse" else X, dtype),
    )
    data, formula = (
        (cupy.asarray(K, dtype), None) if form == "stored" else (points.packed, kernel.formula(points, points))
    )
    sources, targets = rng.integers(60, size=(2, n_sources)), rng.integers(60, size=(rng.integers(1, 3), n_targets))
    weights = rng.normal(size=sources.shape) * (rng.random(sources.shape) < [[1], [0.2]])
    expected, margin = K[sources[:, :, None], targets[:, None, :]], 20 * np.finfo(dtype).eps * max(1, np.abs(K).max())

    sides, out = [Chosen(data, cupy.asarray(rows)) for rows in (sources, targets)], cupy.empty(expected.shape, dtype)
    backend.gatherer.entries_into(formula, *sides, out)
    assert_allclose(out.get(), expected, rtol=0, atol=margin)
    sums = backend.gatherer.sums(formula, *sides, cupy.asarray(weights))
    assert_allclose(sums.get(), np.vecmat(weights, expected), rtol=0, atol=margin * n_sources**0.5)


@pytest.mark.parametrize("n_features", [254, 1500])
@pytest.mark.parametrize("name", ["linear", "rbf"])
def test_tensor_cores_keep_to_their_stated_error(cupy, monkeypatch, name, n_features):
    """All the terms have one sign, which is their worst case."""
    backend, X = backend_of(cupy.ones(1)), 3 * np.random.default_rng(0).random((300, n_features))
    monkeypatch.setattr(backend, "has_quick_tensor_cores", True)
    monkeypatch.setattr(type(backend), "tile_entries", 2**18)  # So that both sides are split in parts.
    kernel, (points, _, noise) = embedded(backend, name, X, np.float32)
    errors = np.abs(kernel.entries(points, points).get() - definition(name, X)) / np.outer(noise, noise)
    assert np.sqrt(np.mean(errors**2)) <= points.eps and errors.max() <= 4 * points.eps < 2**-14


@given(rngs, st.sampled_from([16, 2000]), st.sampled_from([1, 3, 40]))
def test_halving_by_place(cupy, rng, length, n_features):
    coordinates = rng.normal(size=(2 * length, n_features + 2))[:, :-2] * np.geomspace(3, 1, n_features) + 5
    parts, stride = rng.permutation(2 * length).reshape(2, -1), max(2, length // 64)
    start = rng.random(-(-length // stride))
    expected = CpuBackend().halve_by_place(coordinates, parts, stride, start)
    found = backend_of(cupy.ones(1)).halve_by_place(
        *map(cupy.asarray, (coordinates, parts)), stride, cupy.asarray(start)
    )
    assert_array_equal(np.sort(found.get()), np.sort(expected))
