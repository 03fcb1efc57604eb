"""Every fit ends: at a true optimum, with a warning, or with a refusal that names the scale."""

import math
import time
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer
from sklearn.exceptions import ConvergenceWarning

import svm_xp
from svm_xp.solver import verification
from tests import oracle
from tests.data import ESTIMATORS, blobs, outputs


def fit_noting_warnings(model, *data):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        model.fit(*data)
    assert bool(caught) == bool(model.fit_status_)
    return model


@pytest.mark.parametrize("C", [1, 1000])
def test_unscaled_features_reach_the_optimum(library, C):
    X, y = load_breast_cancer(return_X_y=True)
    model = svm_xp.SVC(kernel="linear", C=C).fit(library.array(X), y)
    oracle.assert_optimal(model, X, y)
    objective = np.abs(oracle.to_numpy(model.dual_coef_)).sum() - np.sum(oracle.to_numpy(model.coef_) ** 2) / 2
    assert C != 1 or objective == pytest.approx(48.876, abs=1e-3)


@pytest.mark.parametrize("name", ["SVC", "SVR", "NuSVR"])
@pytest.mark.parametrize("kernel", [{"kernel": "linear"}, {"kernel": "poly", "degree": 2, "coef0": 1}, {"gamma": 1e-3}])
def test_a_large_C_on_a_low_rank_kernel(name, kernel):
    X, y = blobs(1800, n_features=3)
    oracle.assert_optimal(getattr(svm_xp, name)(C=1e4, **kernel).fit(X, y), X, y)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.too_long_to_simulate] * (name == "NuSVR")) for name in ESTIMATORS]
)
def test_a_tight_tol_is_true(name):
    X, y = blobs(2500)
    oracle.assert_optimal(
        getattr(svm_xp, name)(tol=1e-8, gamma=1.0).fit(X.astype("float32"), y), X.astype("float32"), y
    )


@pytest.mark.cpu_only
def test_a_device_without_float64_does_its_best_and_admits_it():
    xp = pytest.importorskip("array_api_strict")
    X, y = blobs(40)
    data = xp.asarray(X.astype("float32"), device=xp.Device("no_float64"))
    model = svm_xp.SVC().fit(data, y)
    assert_allclose(
        oracle.to_numpy(model.decision_function(data)), svm_xp.SVC().fit(X, y).decision_function(X), atol=0.01
    )
    with pytest.warns(ConvergenceWarning, match="rounding"):
        svm_xp.SVC(tol=1e-9).fit(data, y)


@pytest.mark.parametrize("name", ["SVC", "NuSVC", "SVR"])
@pytest.mark.parametrize("kernel", ["linear", "laplacian", "rbf"])
def test_data_far_from_the_origin_loses_nothing(name, kernel):
    X, y = blobs(100, spread=3)
    X = np.round(X * 256) / 256
    near, far = (getattr(svm_xp, name)(kernel=kernel, tol=1e-6).fit(X + shift, y) for shift in (0, 2.0**30))
    assert_allclose(outputs(far, X + 2.0**30), outputs(near, X), atol=1e-4)


def test_clusters_far_from_each_other_lose_nothing():
    X, y = blobs(300)
    X[::2] += 1e8
    oracle.assert_optimal(svm_xp.SVC(gamma=0.5, C=10).fit(X, y), X, y)


@pytest.mark.parametrize("name", ["NuSVC", "OneClassSVM"])
def test_a_tiny_nu_is_really_solved(name):
    X, y = blobs(400, spread=8)
    model, tight = (getattr(svm_xp, name)(nu=1e-6, tol=tol).fit(X, y) for tol in (1e-3, 1e-10))
    expected = tight.decision_function(X)
    assert_allclose(model.decision_function(X), expected, atol=0.05 * np.abs(expected).max())


def test_nu_svc_says_when_there_is_no_margin():
    X, y = blobs(20)
    with pytest.warns(ConvergenceWarning, match="no margin"):
        model = svm_xp.NuSVC().fit(np.vstack([X, X]), np.r_[y, 1 - y])
    assert_allclose(model.decision_function(X), 0, atol=1e-3)


def test_an_infinite_C_is_a_hard_margin_or_a_warning():
    X, y = blobs(60, spread=12)
    assert np.min(svm_xp.SVC(C=np.inf).fit(X, y).decision_function(X) * (2 * y - 1)) == pytest.approx(1, abs=2e-3)
    with pytest.warns(ConvergenceWarning, match="gap of"):
        model = svm_xp.SVC(C=np.inf).fit(np.vstack([X, X]), np.r_[y, 1 - y])
    assert np.isfinite(model.decision_function(X)).all()


@pytest.mark.usefixtures("as_if_large")
def test_many_steps_on_large_coefficients_keep_their_sum():
    X, y = np.array([[1058.60436158], [1117.20872316], [941.39563842], [1117.20872316]]), np.array([0.0, 100, 0, 100])
    model = svm_xp.SVR(C=1000, kernel="linear", tol=1e-8).fit(X, y)
    assert abs(model.dual_coef_.sum()) < 1e-11
    oracle.assert_optimal(model, X - X[1], y)


@pytest.mark.too_long_to_simulate
def test_a_gap_that_only_creeps_down_ends_the_fit():
    X, y = blobs(40, 3, n_features=2)
    with pytest.warns(ConvergenceWarning, match="Scale X"):
        model = svm_xp.NuSVC(kernel="poly", degree=9, gamma=100.0, coef0=1, nu=0.01).fit(60 * X, y)
    assert model.n_iter_.max() < 2e7


@pytest.mark.parametrize("n_rows, shift, C", [(600, 300, 1), (600, 400, 0.3), (1200, 300, 0.6)])
def test_the_gap_is_true_where_long_sums_of_one_class_round(n_rows, shift, C):
    X, y = blobs(n_rows)
    X, y = X + shift, y ^ (np.arange(n_rows) % 4 == 0)
    model = fit_noting_warnings(svm_xp.SVC(kernel="poly", degree=2, gamma=0.25, C=C), X, y)
    [problem] = oracle.binary_problems(model, y)
    sums = np.array([math.fsum(row) for row in oracle.kernel_matrix(model, X, X, 0.25) * problem.coef])
    assert oracle.gap_of(model, problem, sums, y, np.ones(n_rows)) <= 2 * max(model.tol, model.kkt_gap_[0])


@pytest.mark.usefixtures("as_if_large")
def test_small_errors_do_not_narrow_the_bounds_that_large_ones_have_widened(monkeypatch):
    recompute, seen = verification.Verifier._recompute, []

    def noting_safety(verifier, *arguments):
        if not seen:  # As if this hardware had rounded badly so far.
            verifier.iterate.gradient += 1000 * verifier.iterate.error * verifier.backend.array(np.cos(np.arange(300)))
        recompute(verifier, *arguments)
        seen.append(verifier.safety)

    monkeypatch.setattr(verification, "ENOUGH_TO_TRUST", 8)
    monkeypatch.setattr(verification.Verifier, "_recompute", noting_safety)
    X, y = blobs(300)
    oracle.assert_optimal(svm_xp.SVC(C=10, tol=1e-6).fit(X, y), X, y)
    assert len(seen) > 1 and min(seen) > 1000


def test_an_unreachable_tol_ends_with_a_good_model():
    X, y = blobs(2000)
    with pytest.warns(ConvergenceWarning, match="rounding.*raise tol"):
        model = svm_xp.SVC(tol=1e-18).fit(X, y)
    assert oracle.gaps(model, X, y)[0] < 1e-9


@pytest.mark.parametrize(
    "scale, params",
    [(1e200, {"kernel": "linear"}), (1e3, {"kernel": "poly", "degree": 90, "gamma": 1}), (1e200, {})],
)
def test_overflow_is_refused(scale, params):
    X, y = blobs(30)
    with pytest.raises(ValueError, match="overflow"):
        svm_xp.SVC(**params).fit(scale * X, y)


@pytest.mark.parametrize("n_rows", [300, 3000])
@pytest.mark.parametrize("max_iter", [0, 7, 200])
def test_max_iter_counts_steps_and_the_gap_is_real(n_rows, max_iter):
    X, y = blobs(n_rows, 3)
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        model = svm_xp.SVC(C=50, max_iter=max_iter, warm_start=True).fit(X, y)
    assert model.n_iter_.tolist() == [max_iter] * 3
    if max_iter:
        assert_allclose(model.kkt_gap_, oracle.gaps(model, X, y)[0], rtol=1e-3)
    oracle.assert_optimal(model.set_params(max_iter=-1).fit(X, y), X, y)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_max_time_ends_all_problems_with_a_feasible_model(monkeypatch, name):
    ticks = iter(range(10**9))
    X, y = blobs(3000, 4)
    model = getattr(svm_xp, name)(max_time=3, warm_start=True, tol=1e-5, gamma=1.0)
    with monkeypatch.context() as patch, pytest.warns(ConvergenceWarning, match="max_time"):
        patch.setattr(time, "monotonic", lambda: next(ticks))
        model.fit(X, y)
    assert oracle.gaps(model, X, y)[0].max() > 2 * model.tol
    oracle.assert_optimal(model.set_params(max_time=None).fit(X, y), X, y)


def noisy(n_rows, n_features, seed, noise):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_features))
    return X, 1 * (X[:, 0] + noise * rng.normal(size=n_rows) > 0)


@pytest.mark.parametrize("n_rows, factor, degree", [(1600, 1e4, 3), (300, 1e6, 3), (300, 1e5, 2)])
def test_a_few_huge_rows_do_not_stop_the_solver(n_rows, factor, degree):
    X, y = noisy(n_rows, 20, seed=0, noise=0.3)
    X[:3] *= factor
    model = fit_noting_warnings(svm_xp.SVC(kernel="poly", degree=degree, gamma=0.05, coef0=1), X, y)
    assert model.score(X[3:], y[3:]) > 0.94


def test_a_margin_too_small_to_resolve_takes_few_steps_and_is_named():
    X, y = noisy(1600, 2, seed=1, noise=1)
    with pytest.warns(ConvergenceWarning, match="too small to resolve.*lower tol"):
        model = svm_xp.NuSVC().fit(X[:800], y[:800])
    assert model.n_iter_[0] < 100 * 800 and model.kkt_gap_[0] < model.tol
    assert model.score(X[800:], y[800:]) > 0.6


@pytest.mark.parametrize("max_iter", [10, 100])
def test_a_few_steps_give_a_usable_model(max_iter):
    X, _ = blobs(4000, n_features=20)
    y = X[:, 0] + X[:, 1] > np.quantile(X[:, 0] + X[:, 1], 0.75)
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        assert svm_xp.SVC(max_iter=max_iter).fit(X, y).score(X, y) >= 0.74


def powers_of_ten(low, high):
    return st.one_of(st.just(0), st.integers(-3, 3), st.integers(low, high)).map(lambda power: 10.0**power)


@st.composite
def extreme_problems(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    n_rows, n_features = draw(st.sampled_from([4, 9, 40, 150])), draw(st.integers(1, 5))
    X = rng.normal(size=(n_rows, n_features))
    X = np.round(X) if draw(st.booleans()) else X
    y = np.arange(n_rows) % draw(st.integers(2, 3))
    X = (X + draw(st.sampled_from([0, 3])) * y[:, None]) * draw(powers_of_ten(-160, 160))
    X = X * draw(powers_of_ten(0, 6)) ** rng.random(n_features) + draw(st.sampled_from([0, 0, 1e3, 1e9]))
    weights = draw(powers_of_ten(-30, 30)) * draw(powers_of_ten(0, 12)) ** rng.random(n_rows)
    params = {
        "kernel": draw(st.sampled_from(["rbf", "linear", "poly", "sigmoid", "laplacian"])),
        "gamma": draw(st.one_of(st.just("scale"), powers_of_ten(-30, 30))),
        "degree": draw(st.integers(0, 9)),
        "coef0": draw(st.sampled_from([0, 1, -2])),
        "tol": draw(st.sampled_from([1e-3, 1e-3, 1e-8])),
        "C": draw(powers_of_ten(-30, 30)),
        "nu": draw(st.sampled_from([1e-9, 0.01, 0.3, 0.5, 1.0])),
    }
    model = getattr(svm_xp, draw(st.sampled_from(ESTIMATORS)))()
    model.set_params(**{key: value for key, value in params.items() if key in model.get_params()})
    return model, X, y if hasattr(model, "multiclass") else y * draw(powers_of_ten(-12, 12)), weights


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("large", [False, True])
def test_extreme_inputs_end_without_a_false_claim(request, large):
    if large:
        request.getfixturevalue("as_if_large")
    converged = []

    @settings(max_examples=settings().max_examples * 5)
    @given(extreme_problems())
    def check(problem):
        converged.append(converges_or_says_why_not(*problem))

    check()
    assert np.mean(converged) > 0.6  # Giving up on everything would be no false claim either.


def converges_or_says_why_not(model, X, y, weights):
    try:
        fit_noting_warnings(model, X, y, weights)
        values = outputs(model, X)
    except ValueError as error:
        assert "overflow" in str(error) or "nu is infeasible" in str(error)
        return False
    assert np.isfinite(values).all() and np.isfinite(model.dual_coef_).all()
    if model.fit_status_ == 0:
        with np.errstate(all="ignore"):
            # The oracle is naive, so it gets the help that the mathematics allows.
            centred = model.kernel == "linear" and not isinstance(model, svm_xp.OneClassSVM)
            oracle.assert_optimal(model, X - centred * np.sort(X, axis=0)[len(X) // 2], y, weights)
    return model.fit_status_ == 0
