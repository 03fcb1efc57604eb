"""A fusable function gives the same as one kernel and as array calls."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import svm_xp
from svm_xp.backends import backend_of, fusable, to_host
from svm_xp.backends.cpu import CpuBackend
from svm_xp.backends.cuda.compiled import CompiledCudaBackend
from svm_xp.solver.survey import Survey
from tests.data import blobs

rngs = st.integers(0, 2**16).map(np.random.default_rng)
heights, widths = st.sampled_from([1, 3, 300]), st.sampled_from([1, 2, 33, 700])


def mapped(function, tree):
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))([mapped(function, part) for part in tree])
    return function(tree) if getattr(tree, "ndim", 0) else tree


def leaves(tree):
    return [leaf for part in tree for leaf in leaves(part)] if isinstance(tree, tuple | list) else [tree]


def assert_same(found, expected):
    for one, other in zip(leaves(mapped(to_host, found)), leaves(expected), strict=True):
        if other is not None:
            assert one.dtype == other.dtype
            assert_allclose(
                *np.broadcast_arrays(one, other), rtol=1e-6 if one.dtype == np.float32 else 1e-9, atol=1e-12
            )


def assert_fuses(cupy, function, *arguments):
    expected = function(CpuBackend(), *mapped(np.copy, arguments))
    assert_same(function(backend_of(cupy.ones(1)), *mapped(cupy.asarray, arguments)), expected)


@fusable
def arithmetic(backend, x, single, shared_row, column, number):
    xp = backend.xp
    mixed = xp.where((x > 0) & ~(single <= 0.5) | (x == single), 1 - x / number, -xp.sqrt(xp.abs(single)))
    return mixed, 2 * single * number, xp.minimum(x + shared_row, column[:, None]), xp.astype(10 * x, xp.int32), x[:, 0]


@fusable
def reductions(backend, x):
    xp = backend.xp
    centred = x - xp.max(x, axis=1, keepdims=True)
    counts = xp.count_nonzero(x > 0, axis=1), xp.all(xp.isfinite(x), axis=1), xp.any(x > 1, axis=1)
    return xp.sum(centred, axis=1), xp.min(x, axis=1), xp.argmax(x, axis=1), xp.vecdot(x, centred), counts


@fusable
def moves(backend, rows, matrix, columns):
    xp, each = backend.xp, backend.each_row(columns)
    own = backend.rows(matrix, rows) + 1
    picked = backend.pick(own, each, columns)
    joined = xp.concat([picked[:, 1::2], xp.sum(picked, axis=1, keepdims=True), own], axis=1)
    return joined, backend.put(matrix, rows[:, None], columns, picked * 2)


@given(rngs, heights, widths)
def test_arithmetic(cupy, rng, height, width):
    x, single, row = rng.normal(size=(3, height, width))
    assert_fuses(cupy, arithmetic, x, single.astype(np.float32), row[:1], row[:, 0], 0.3)


@given(rngs, heights, widths, st.sampled_from([0.0, np.nan, -np.inf]))
def test_reductions(cupy, rng, height, width, odd_value):
    x = rng.normal(size=(height, width)).round(1)  # With ties.
    x[0, 0] = odd_value
    with np.errstate(all="ignore"):
        assert_fuses(cupy, reductions, x)


@given(rngs, heights, st.sampled_from([4, 33, 700]))
def test_picks_and_puts(cupy, rng, height, width):
    rows = np.sort(rng.choice(2 * height, height, replace=False))
    columns = np.argsort(rng.random((height, width)))[:, : width // 2 + 1]
    assert_fuses(cupy, moves, rows, rng.normal(size=(2 * height, width)), columns)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@given(rngs, st.sampled_from([1, 40, 9000]), st.floats(0, 1), st.sampled_from([0, 1, 300]))
def test_top_k_among_ties_and_extremes(cupy, dtype, rng, width, share, spread):
    scores = rng.normal(size=(2, width)) * 10.0 ** rng.uniform(-spread, spread, (2, width))
    with np.errstate(over="ignore"):
        scores = np.where(rng.random((2, width)) < 0.3, rng.choice([0, 1, np.inf, -np.inf], (2, width)), scores).astype(
            dtype
        )
    scores[np.abs(scores) < 1e-37] = 0  # CuPy flushes float32's subnormal numbers.
    k = max(1, int(share * width))
    best = backend_of(cupy.ones(1)).top_k(cupy.asarray(scores), k).get()
    assert all(len(set(row)) == k for row in best.tolist())
    assert_array_equal(np.sort(np.take_along_axis(scores, best, axis=1)), np.sort(scores)[:, -k:])


def test_it_refuses_what_it_cannot_run(cupy):
    @fusable
    def branches(backend, x):
        return x if backend.xp.sum(x, axis=1) > 0 else -x

    @fusable
    def reads_too_late(backend, x, columns):
        later = backend.put(x, backend.each_row(x), columns, 0.0)
        return x + backend.xp.sum(later, axis=1, keepdims=True)

    backend, x = backend_of(cupy.ones(1)), cupy.ones((2, 5))
    with pytest.raises(TypeError, match="cannot branch"):
        branches(backend, x)
    with pytest.raises(ValueError, match="overwritten"):
        reads_too_late(backend, x, cupy.asarray([[0, 1]]))


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("name, n_classes", [("SVC", 2), ("SVC", 4), ("NuSVR", 2)])
def test_every_fused_call_of_a_fit_agrees_with_its_definition(cupy, monkeypatch, name, n_classes):
    run_fusable, checked = CompiledCudaBackend.run_fusable, set()

    class SameOrder(CpuBackend):
        """The order of `top_k`, and its choice among ties, are each backend's own."""

        def top_k(self, scores, k):
            return run_fusable(backend_of(cupy.ones(1)), fused_top_k, (cupy.asarray(scores), k), {}).get()

    def fused_top_k(backend, scores, k):
        return backend.top_k(scores, k)

    def compare(backend, function, arguments, options):
        expected = function(SameOrder(), *mapped(lambda a: to_host(a).copy(), arguments), **options)
        found = run_fusable(backend, function, arguments, options)
        if isinstance(found, Survey):  # A free variable at the bias violates, or not, by rounding.
            assert np.all(np.abs(found.n_violators.get() - expected.n_violators) <= expected.n_free + 2)
            expected = expected._replace(n_violators=None)
        assert_same(found, expected)
        checked.add(function.__name__)
        return found

    monkeypatch.setattr(CompiledCudaBackend, "run_fusable", compare)
    X, y = blobs(600, n_classes)
    getattr(svm_xp, name)(gamma=2.0, C=10, tol=1e-4).fit(cupy.asarray(X), y)
    assert checked >= {"survey", "_chosen", "prepared", "_reported", "_advanced", "_accounted", "_settled"}
