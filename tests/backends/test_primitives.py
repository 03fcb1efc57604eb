"""Each backend's primitives, compiled or portable, against plain NumPy."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import additive_chi2_kernel

from svm_xp.backends import SparseRows, to_host
from svm_xp.backends.formula import Distance
from svm_xp.backends.numba.backend import CompiledCpuBackend
from svm_xp.backends.portable import smo, smo_rules
from tests.data import random_blocks

pytestmark = pytest.mark.parametrize("dtype", ["float32", "float64"])
rngs = st.integers(0, 2**16).map(np.random.default_rng)
sizes = st.sampled_from([1, 3, 8, 13, 64, 70, 600])


def objective_gain(blocks, beta):
    change = beta - blocks.beta
    return np.vecdot(change, blocks.gradient - np.vecdot(blocks.gram, change[..., None, :]) / 2)


def assert_feasible(blocks, beta, atol):
    assert np.all((blocks.lower <= beta) & (beta <= blocks.upper))
    for group in range(blocks.n_groups):
        members = smo_rules.in_group(blocks.upper, group, blocks.n_groups)
        assert_allclose(np.sum((beta - blocks.beta) * members, axis=1), 0, atol=atol)


def upload(backend, array, dtype):
    return backend.array(np.array(array, dtype), getattr(backend.xp, dtype))


def assert_close(found, expected, dtype, scale=1):
    assert_allclose(to_host(found), expected, rtol=0, atol=scale * 100 * np.finfo(dtype).eps)


def test_exp_over_its_whole_range(library, dtype):
    backend, arguments = library.backend, np.r_[-np.geomspace(1e-9, 45, 999), 0, 1e-3, -1e4, -1e30, -np.inf]
    tile = upload(backend, arguments, dtype)
    backend.apply("exp", tile)
    expected = np.exp(arguments.astype(dtype).astype(float))
    assert np.all(
        np.abs(to_host(tile) - expected) <= 3 * np.finfo(dtype).eps * expected * (1 - np.maximum(arguments, -99))
    )


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("stored", [np.float32, np.float64])
def test_submatrix(library, dtype, stored, order):
    backend, rng = library.backend, np.random.default_rng(0)
    matrix, rows, columns = rng.normal(size=(30, 50)).astype(stored, order), [3, 29, 3, 0], rng.integers(50, size=70)
    out = upload(backend, np.zeros((4, 70)), dtype)
    backend.submatrix_into(backend.array(matrix), np.array(rows), columns, out)
    assert np.array_equal(to_host(out), matrix[np.ix_(rows, columns)].astype(dtype))


def test_exp_keeps_nan(library, dtype):
    tile = upload(library.backend, [np.nan] * 40, dtype)
    library.backend.apply("exp", tile)
    assert np.isnan(to_host(tile)).all()


@pytest.mark.parametrize("degree", [0, 1, 2, 3, 6, 11])
def test_power(library, dtype, degree):
    values = np.linspace(-1, 1, 2500).reshape(5, -1)
    tile = upload(library.backend, values, dtype)
    library.backend.power(tile, degree)
    assert_close(tile, values**degree, dtype)


@given(rngs, sizes, sizes)
def test_weighted_rows(library, dtype, rng, n_rows, width):
    backend, table, rows = library.backend, rng.normal(size=(50, width)), rng.integers(50, size=n_rows)
    weights = rng.normal(size=(3, n_rows)) * (rng.random((3, n_rows)) < [[1], [0.3], [0]])
    out = upload(backend, np.ones((3, width)), "float64")
    backend.add_weighted_rows(upload(backend, weights, dtype), upload(backend, table, dtype), backend.array(rows), out)
    assert_close(out, 1 + weights @ table[rows], dtype, n_rows**0.5)


@given(rngs, sizes, sizes, st.sampled_from(Distance))
def test_distances(library, dtype, rng, height, width, distance):
    backend, (left, right) = library.backend, (np.maximum(rng.uniform(-0.5, 1, (n, 5)), 0) for n in (height, width))
    out = upload(backend, np.full((height, width), np.nan), dtype)
    backend.distances_into(upload(backend, left, dtype), upload(backend, right, dtype), distance, out)
    expected = -additive_chi2_kernel(left, right) if distance is Distance.CHI2 else cdist(left, right, distance.value)
    assert_close(out, expected, dtype)


@given(rngs, sizes, sizes)
def test_products_above(library, dtype, rng, height, width):
    left, right = rng.integers(-5, 6, (height, 7)), rng.integers(-5, 6, (width, 7))
    least = rng.integers(-9, 60, (height, 1))
    arrays = [upload(library.backend, array, dtype) for array in (left, right, least)]
    expected = np.flatnonzero(left @ right.T > least)
    assert_array_equal(np.sort(to_host(library.backend.products_above(*arrays, expected.size))), expected)
    assert not expected.size or library.backend.products_above(*arrays, expected.size - 1) is None


@given(rngs, sizes, sizes, st.sampled_from([1, 5]))
def test_bit_products(library, dtype, rng, height, width, n_words):
    left, right = (rng.random((n, 64 * n_words)) < rng.choice([0, 0.1, 0.5, 1], (n, 1)) for n in (height, width))
    words = [np.packbits(side, axis=1).view(np.uint64) for side in (left, right)]
    offsets = [rng.integers(-99, 0, n).astype(dtype) / 2 for n in (height, width)]
    out = upload(library.backend, np.full((height, width), np.nan), dtype)
    library.backend.bit_products_into(words[0], offsets[0], words[1], offsets[1], out)
    assert_array_equal(to_host(out), left.astype(int) @ right.T + offsets[0][:, None] + offsets[1])


@pytest.mark.parametrize("primitive", ["sparse_product_into", "sparse_overlap_into"])
@given(rngs, sizes, sizes)
def test_sparse_product(library, dtype, primitive, rng, height, width):
    dense = rng.random((200, 90)) * (rng.random((200, 90)) < np.geomspace(0.9, 0.002, 90))
    dense[::7] = 0
    matrix, offsets = sp.csr_array(dense.astype(dtype)), rng.random(200).astype(dtype)
    matrix.indptr = matrix.indptr.astype(np.int64)
    left, right = rng.integers(200, size=height), rng.integers(200, size=width)
    out = upload(library.backend, np.full((height, width), np.nan), dtype)
    getattr(library.backend, primitive)(SparseRows(matrix, offsets, left), SparseRows(matrix, offsets, right), out)
    overlaps = additive_chi2_kernel(dense) + dense.sum(axis=1)[:, None] + dense.sum(axis=1)
    table = dense @ dense.T if primitive == "sparse_product_into" else overlaps
    assert_close(out, table[left][:, right] + offsets[left, None] + offsets[right], dtype)


@given(rngs, st.integers(1, 9), st.booleans())
def test_top_k_pick_and_put(library, dtype, rng, k, by_columns):
    backend, scores = library.backend, rng.permutation(36).reshape(4, 9)
    matrix = upload(backend, scores.T.copy(), dtype).T if by_columns else upload(backend, scores, dtype)
    best = backend.top_k(matrix, k)
    assert_array_equal(np.sort(to_host(backend.pick(matrix, backend.each_row(matrix), best))), np.sort(scores)[:, -k:])
    matrix = backend.put(matrix, backend.each_row(matrix), best, upload(backend, -np.ones((4, k)), dtype))
    assert_array_equal(to_host(matrix), np.where(scores >= np.sort(scores)[:, [-k]], -1, scores))


@pytest.mark.parametrize("n_groups", [1, 2])
@pytest.mark.parametrize("size", [2, 37])
def test_pair_steps_reach_the_optimum_of_the_definition(library, dtype, size, n_groups):
    backend, blocks = library.backend, random_blocks(3, size, dtype, n_groups)
    arrays = [upload(backend, array, array.dtype.name) for array in blocks[:-1]]
    with backend.running(1):
        expected, _ = smo.smo(blocks, np)
        beta = to_host(backend.smo(smo.Blocks(*arrays, n_groups))[0])
    assert_allclose(objective_gain(blocks, beta), objective_gain(blocks, expected), rtol=1e-4, atol=1e-4)
    assert_feasible(blocks, beta, atol=1e-12)
    assert_array_equal(to_host(arrays[2]), blocks.beta)


@pytest.mark.parametrize("n_groups", [1, 2])
def test_momentum_solves_an_ill_conditioned_block_in_far_fewer_steps(library, monkeypatch, dtype, n_groups):
    backend, blocks = library.backend, random_blocks(2, 100, dtype, n_groups, C=300)
    arrays = [upload(backend, array, array.dtype.name) for array in blocks[:-1]]
    with backend.running(1):
        beta, steps = map(to_host, backend.smo(smo.Blocks(*arrays, n_groups)))
        monkeypatch.setattr(smo_rules, "MOMENTUM_PERIOD", 10**9)
        plain_beta, plain_steps = smo.smo(blocks, np)
    assert steps.sum() < 0.7 * plain_steps.sum()
    assert_allclose(objective_gain(blocks, beta), objective_gain(blocks, plain_beta), rtol=1e-4)
    assert_feasible(blocks, beta, atol=1e-11)


def all_bits_set(shape, dtype):
    return np.full(shape, -1, f"i{np.dtype(dtype).itemsize}").view(dtype)


def packed(backend, form, z, offsets, rows, dtype):
    if form == "dense":
        return upload(backend, np.c_[z, offsets, np.ones(len(z))][rows], dtype)
    matrix = sp.csr_array(z.astype(dtype))
    matrix.indptr = matrix.indptr.astype(np.int64)
    return SparseRows(matrix, offsets.astype(dtype), rows)


@pytest.mark.parametrize("degree", [None, 0, 1, 3])
@pytest.mark.parametrize("form", ["dense", "sparse"])
@given(rngs, st.sampled_from([64, 72, 203]), st.sampled_from([1, 2]))
def test_pair_steps_on_lazy_rows_reach_the_optimum_of_stored_ones(dtype, form, degree, rng, size, n_groups):
    backend, z = CompiledCpuBackend(), rng.normal(size=(3, size, 5)) * (rng.random((3, size, 5)) < 0.5) / 2
    offsets = -0.5 * np.vecdot(z, z) if degree is None else np.full((3, size), 0.25)
    products = z @ z.mT + offsets[:, :, None] + offsets[:, None, :]
    gram = np.exp(products) if degree is None else products**degree
    blocks = random_blocks(3, size, dtype, n_groups, C=10)._replace(gram=gram.astype(dtype))
    points = packed(backend, form, z.reshape(-1, 5), offsets.ravel(), np.arange(3 * size), dtype)
    expected, _ = backend.smo(blocks)
    spoilt = SimpleNamespace(**vars(np) | {"empty": all_bits_set})  # NaN, so that a row read too early shows.
    with mock.patch("svm_xp.backends.numba.backend.np", spoilt):
        beta, _ = backend.smo(blocks._replace(gram=smo.LazyBlocks(points, degree)))
    assert_allclose(objective_gain(blocks, beta), objective_gain(blocks, expected), rtol=1e-4)
    assert_feasible(blocks, beta, atol=1e-10)


@pytest.mark.parametrize("degree", [None, 3])
@pytest.mark.parametrize("form", ["dense", "sparse"])
@given(rngs, sizes, sizes, st.sampled_from([0, 1e-7]))
def test_fused_sums(library, dtype, form, degree, rng, n_sources, n_targets, negligible):
    """Sorted rows along a line, so that some tiles are negligible."""
    backend, z = library.backend, rng.random((600, 9)) * (rng.random((600, 9)) < 0.5)
    z[:, 0] = np.linspace(-7, 7, 600) if degree is None else 0
    z = z.astype(dtype).astype(float)
    offsets = -0.5 * np.vecdot(z, z) if degree is None else np.full(600, -0.5)
    targets, sources = (np.sort(rng.choice(600, count, replace=False)) for count in (n_targets, n_sources))
    weights = rng.normal(size=(3, n_sources)) * (rng.random((3, n_sources)) < [[1], [0.3], [0]])
    products = z[sources] @ z[targets].T + offsets[sources, None] + offsets[targets]
    expected = weights @ (np.exp(products) if degree is None else products**degree)

    sides = (packed(backend, form, z, offsets, rows, dtype) for rows in (targets, sources))
    found = to_host(backend.fused_sums(*sides, backend.array(weights), degree, negligible))
    assert_allclose(found, expected, rtol=0, atol=n_sources**0.5 * (200 * np.finfo(dtype).eps + 3 * negligible))
