"""Wide rows as 16-bit integers: their products, their stated error, and the models that they give."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm

import svm_xp
from svm_xp.backends import backend_of
from svm_xp.backends.cpu import CpuBackend
from svm_xp.kernels import KernelSpec
from svm_xp.kernels.formulas import MIN_ROUNDED_WIDTH
from svm_xp.kernels.rounded import RoundedPoints
from svm_xp.problems import trainer
from tests import oracle
from tests.data import blobs, exact_product

pytestmark = pytest.mark.cpu_only
rngs = st.integers(0, 2**16).map(np.random.default_rng)
ROWS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "all alike, the most that a sum can hold": lambda rng, shape: np.ones(shape) * rng.choice([-1, 1], (shape[0], 1)),
    "one huge feature": lambda rng, shape: rng.normal(size=shape) * np.r_[1e4, np.ones(shape[1] - 1)],
    "of any length, some zero": lambda rng, shape: rng.normal(size=shape) * rng.choice([0, 1e-6, 1e3], (shape[0], 1)),
}


@pytest.fixture(autouse=True)
def backend(monkeypatch):
    monkeypatch.setitem(MIN_ROUNDED_WIDTH, 8, 65)
    return backend_of(None) if backend_of(None).integer_lanes else pytest.skip("integers are no quicker here")


@pytest.mark.parametrize("kind", ROWS)
@given(rngs, st.sampled_from([1, 4, 7, 150]), st.sampled_from([3, 5, 150]), st.sampled_from([65, 96, 3000]))
def test_products_keep_to_their_stated_error(backend, kind, rng, height, width, n_features):
    X, rows = ROWS[kind](rng, (150, n_features)), np.arange(150)
    kernel = KernelSpec("linear", 0, 3, 0).bind(backend, X, rows, training=True, zero_sum=False)
    with backend.running(1):
        points, _, noise = kernel.embed(X, rows, np.int16)
    left, right = points.span(slice(height)), points.take(rows[:width])
    found, definition = kernel.entries(left, right), np.empty((height, width), np.float32)
    CpuBackend().integer_products_into(left.integers, left.terms, right.integers, right.terms, definition)
    scale = np.outer(noise[:height], noise[:width])
    assert np.all(np.abs(found - definition) <= 1e-5 * scale)
    assert np.all(np.abs(found - X[:height] @ X[:width].T) <= 5 * points.eps * scale) and points.eps < 2e-5


@pytest.mark.parametrize("binary", [False, True], ids=["real features", "features of two values"])
@pytest.mark.parametrize(
    "name, n_classes, params",
    [
        ("SVC", 2, {"C": 100}),
        ("SVC", 3, {"kernel": "poly", "coef0": 1}),
        ("SVC", 2, {"kernel": "sigmoid", "gamma": 1e-3}),
        ("NuSVC", 2, {}),
        ("SVR", 2, {"C": 10}),
        ("OneClassSVM", 2, {"nu": 0.1}),
    ],
)
def test_models_are_scikit_learns(monkeypatch, name, n_classes, params, binary):
    used, multiply = [], RoundedPoints.products_into
    monkeypatch.setattr(RoundedPoints, "products_into", lambda *arguments: used.append(1) or multiply(*arguments))
    X, y = blobs(3000, n_classes, 100, spread=0.6)
    X = 0.3 * np.sign(X) if binary else X
    model, peer = (getattr(module, name)(**params).fit(X[:2500], y[:2500]) for module in (svm_xp, svm))
    assert used
    oracle.assert_optimal(model, X[:2500], y[:2500])
    if name == "SVR" or n_classes == 2:
        method = "predict" if name == "SVR" else "decision_function"
        assert_allclose(getattr(model, method)(X[2500:]), getattr(peer, method)(X[2500:]), atol=0.01)
    if name != "SVR":
        assert_array_equal(model.predict(X), model.to_sklearn().predict(X))


@pytest.mark.parametrize("far", [1e3, 1e20, 1e200])
def test_rows_far_beyond_the_training_data_are_predicted_exactly(far):
    X, y = blobs(2000, 2, 100, spread=0.6)
    model, queries = svm_xp.SVC().fit(X, y), X * np.resize([1, 1, far], (2000, 1))
    assert_array_equal(model.predict(queries), model.decision_function(queries) > 0)
    queries[5, 5] = np.nan
    with pytest.raises(ValueError, match="contains NaN"):
        model.predict(queries)


def test_integers_leave_no_error_behind_when_a_fit_turns_to_the_whole_matrix(monkeypatch):
    solve, found = trainer.solve, []

    def checked_solve(duals, *rest):
        solution, gram = solve(duals, *rest)
        exact = duals.linear - exact_product(gram, solution.beta)
        found.extend([rest[-2].points, gram.plan.operator, np.abs(solution.gradient - exact).max()])
        return solution, gram

    monkeypatch.setattr(trainer, "solve", checked_solve)
    svm_xp.SVC().fit(*blobs(3600, 2, 500, spread=0.1))
    assert isinstance(found[0], RoundedPoints) and found[1] == "matrix" and found[2] < 2e-5
