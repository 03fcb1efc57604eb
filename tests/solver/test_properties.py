"""Optimality and invariance, on every array library."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm

import svm_xp
from tests import oracle
from tests.data import ESTIMATORS, blobs, outputs
from tests.oracle import to_numpy

seeds = st.integers(0, 2**16)
each_estimator = pytest.mark.parametrize("name", ESTIMATORS)
KERNELS = [
    {"kernel": "rbf", "gamma": "scale"},
    {"kernel": "rbf", "gamma": 2.0},
    {"kernel": "laplacian", "gamma": "auto"},
    {"kernel": "poly", "gamma": 0.3, "coef0": 1.0, "degree": 2},
    {"kernel": "linear"},
    {"kernel": "sigmoid", "gamma": 0.02},
]


@st.composite
def models(draw, name):
    model = getattr(svm_xp, name)(**draw(st.sampled_from(KERNELS[:3] if name == "NuSVC" else KERNELS)))
    options = {"C": [1.0, 0.1, 5.0], "nu": [0.3, 0.1], "epsilon": [0.1, 0.0], "multiclass": ["ovo", "ovr"]}
    options = {key: values for key, values in options.items() if key in model.get_params()}
    return model.set_params(**{key: draw(st.sampled_from(values)) for key, values in options.items()})


@each_estimator
@pytest.mark.parametrize("large", [False, True])
@given(data=st.data(), seed=seeds, n_classes=st.integers(2, 3), dtype=st.sampled_from(["float64", "float32"]))
def test_solutions_are_feasible_and_optimal(library, request, large, name, data, seed, n_classes, dtype):
    if large:
        request.getfixturevalue("as_if_large")
    X, y = blobs(200 if library.is_compiled else 36, n_classes, seed=seed)
    X, weights = (
        X.astype(dtype),
        np.random.default_rng(seed).choice([0, 0.5, 1, 2], len(y), p=[0.1, 0.2, 0.5, 0.2]),
    )
    X[-4:], y[-4:] = X[:4], y[:4]
    model = data.draw(models(name)).fit(library.array(X), library.array(y), library.array(weights))
    oracle.assert_optimal(model, X, y, weights)
    assert_allclose(model.kkt_gap_, oracle.gaps(model, X, y, weights)[0], atol=2e-4)


@each_estimator
@pytest.mark.parametrize("large", [False, True])
@given(data=st.data(), seed=seeds, n_classes=st.integers(2, 3))
def test_each_library_finds_scikit_learns_function(library, request, large, name, data, seed, n_classes):
    """scikit-learn shares no code with any backend, so backends that agree with it agree with each other."""
    if large:
        request.getfixturevalue("as_if_large")
    X, y = blobs(120 if library.is_compiled else 30, n_classes, seed=seed)
    params = {"gamma": data.draw(st.sampled_from([0.3, 1.0])), "tol": 1e-6}
    params |= {"decision_function_shape": "ovo"} if name.endswith("SVC") else {}
    params |= {"nu": data.draw(st.sampled_from([0.2, 0.5]))} if name not in ("SVC", "SVR") else {"C": 3.0}
    queries = np.vstack([X, X + 0.5])
    expected = outputs(getattr(svm, name)(**params).fit(X, y), queries)
    found = outputs(getattr(svm_xp, name)(**params).fit(library.array(X), y), library.array(queries))
    assert_allclose(to_numpy(found), expected, atol=2e-3 * np.abs(expected).max())


@pytest.mark.usefixtures("as_if_large")
@each_estimator
def test_libraries_agree_and_keep_results_on_their_device(library, name):
    X, y = blobs(70, 3)
    with pytest.MonkeyPatch.context() as patch:  # The reference takes the other form of the CPU's primitives.
        patch.setenv("SVM_XP_COMPILED", "0" if library.is_compiled else "1")
        expected = getattr(svm_xp, name)(tol=1e-5).fit(X, y)
    model = getattr(svm_xp, name)(tol=1e-5).fit(library.array(X), y)
    results = outputs(model, library.array(X)), model.predict(library.array(X))
    fitted = model.support_, model.support_vectors_, model.dual_coef_, model.intercept_, model.n_support_
    assert all(library.holds(array) for array in results + fitted)
    assert_allclose(to_numpy(results[0]), outputs(expected, X), atol=1e-3)
    assert_allclose(outputs(model, X), to_numpy(results[0]), atol=1e-10)
    assert_allclose(to_numpy(expected.predict(library.array(X))), expected.predict(X), atol=1e-10)


@pytest.mark.usefixtures("as_if_large")
@given(seed=seeds, shift=st.sampled_from([0, 2.0**10, -(2.0**30)]))
def test_row_order_and_an_rbf_shift_change_nothing(library, seed, shift):
    X, y = blobs(40, seed=seed)
    X, order = np.round(X * 64) / 64, np.argsort(y)
    expected = svm_xp.SVC(gamma=0.4, tol=1e-5).fit(X, y).decision_function(X)
    model = svm_xp.SVC(gamma=0.4, tol=1e-5).fit(library.array(X[order] + shift), y[order])
    assert_allclose(model.decision_function(X + shift), expected, atol=1e-3)


@pytest.mark.usefixtures("as_if_large")
@given(seed=seeds, cache_size=st.sampled_from([1e-4, 0.01, 0.02]), shrinking=st.booleans())
def test_the_cache_and_shrinking_change_nothing(library, monkeypatch, seed, cache_size, shrinking):
    X, y = blobs(150 if library.is_compiled else 50, seed=seed)
    expected = svm_xp.SVC(tol=1e-5).fit(X, y).decision_function(X)
    monkeypatch.setattr("svm_xp.runtime.budget.MIN_BUDGET_BYTES", 10_000)
    model = svm_xp.SVC(tol=1e-5, cache_size=cache_size, shrinking=shrinking).fit(library.array(X), y)
    assert_allclose(model.decision_function(X), expected, atol=1e-3)


@pytest.mark.parametrize("name", ["NuSVC", "NuSVR", "OneClassSVM"])
@given(seed=seeds, nu=st.floats(0.1, 0.8))
def test_nu_bounds_the_errors_and_the_support_vectors(library, name, seed, nu):
    X, y = blobs(40, seed=seed)
    y = y + X[:, 0] if name == "NuSVR" else y
    model = getattr(svm_xp, name)(nu=nu, gamma=0.5).fit(library.array(X), y)
    values = outputs(model, X)
    if name == "NuSVR":
        errors = np.abs(to_numpy(model.dual_coef_)) == model.C
    else:
        errors = values * (2 * y - 1) < 0.98 if name == "NuSVC" else values < -2 * model.tol
    assert errors.sum() <= nu * len(y) + 1e-9
    tube_is_shut = name == "NuSVR" and model.support_.shape[0] == len(y)
    assert tube_is_shut or model.support_.shape[0] >= nu * len(y) - 1e-9


@each_estimator
@pytest.mark.parametrize("n_classes", [2, 4])
def test_real_sizes_are_optimal_and_repeatable(library, name, n_classes):
    if not library.is_compiled:
        pytest.skip("too slow without the compiled pair steps")
    X, y = blobs(4200, n_classes, n_features=6)
    first, second = (getattr(svm_xp, name)(gamma=0.5, n_threads=3).fit(library.array(X), y) for _ in range(2))
    oracle.assert_optimal(first, X, y)
    assert_array_equal(to_numpy(first.dual_coef_), to_numpy(second.dual_coef_))
    assert_array_equal(to_numpy(first.intercept_), to_numpy(second.intercept_))
