"""Weights, many classes and warm starts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import svm_xp
from tests import oracle
from tests.data import ESTIMATORS, blobs, outputs

each_scheme = pytest.mark.parametrize("multiclass", ["ovo", "ovr"])


@pytest.mark.parametrize("n_rows", [60, 1200])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_weight_repeats_its_row_or_leaves_it_out(name, n_rows):
    X, y = blobs(n_rows, 3)
    counts = np.random.default_rng(0).integers(4, size=n_rows)
    X[counts == 0] *= 50
    params = {"tol": 1e-7} | ({"class_weight": "balanced", "decision_function_shape": "ovo"} if "SVC" in name else {})
    weighted = getattr(svm_xp, name)(**params).fit(X, y, counts)
    repeated = getattr(svm_xp, name)(**params).fit(X.repeat(counts, axis=0), y.repeat(counts))
    assert_allclose(outputs(weighted, X), outputs(repeated, X), atol=1e-3)
    assert_array_equal(X[weighted.support_], weighted.support_vectors_)
    oracle.assert_optimal(repeated, X.repeat(counts, axis=0), y.repeat(counts))


@each_scheme
@pytest.mark.parametrize("name", ["SVC", "NuSVC"])
@pytest.mark.parametrize("gone", [[0], [1, 3]])
def test_a_class_without_weight_keeps_its_column_and_is_never_predicted(name, multiclass, gone):
    X, y = blobs(120, 4)
    model = getattr(svm_xp, name)(multiclass=multiclass, probability=True, class_weight=dict.fromkeys(gone, 0))
    chances = model.fit(X, y).predict_proba(5 * X)
    assert chances.shape == model.decision_function(X).shape == (120, 4)
    assert not np.isin(model.predict(5 * X), gone).any() and chances[:, gone].max() < 1e-3


def test_one_vs_rest_is_a_binary_fit_for_each_class():
    X, y = blobs(1700, 3)
    columns = [svm_xp.SVC(tol=1e-6).fit(X, y == k).decision_function(X) for k in range(3)]
    model = svm_xp.SVC(tol=1e-6, multiclass="ovr").fit(X, y)
    assert_allclose(model.decision_function(X).T, columns, atol=1e-3)
    assert_array_equal(model.predict(X), np.argmax(columns, axis=0))


def test_classes_of_very_different_sizes():
    X, _ = blobs(2600)
    y = np.repeat(np.arange(9), [1, 2, 30, 1500, 7, 900, 100, 59, 1])
    oracle.assert_optimal(svm_xp.SVC(cache_size=1).fit(X + y[:, None], y), X + y[:, None], y)


@pytest.mark.too_long_to_simulate
def test_a_thousand_classes():
    X, y = blobs(3000, 1000, n_features=8, spread=60)
    model = svm_xp.SVC(gamma=1e-3, C=100).fit(X, y)
    assert model.kkt_gap_.shape == (499_500,) and model.score(X[:40], y[:40]) == 1


@pytest.mark.parametrize("change", [{"C": 5}, {"C": 0.2}, {"nu": 0.3}, {"nu": 0.7}, {"gamma": 0.6}, {"tol": 1e-6}])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_warm_start_reaches_the_same_optimum(name, change):
    X, y = blobs(300, 3)
    model = getattr(svm_xp, name)(warm_start=True).fit(X, y)
    cold_steps = np.sum(model.n_iter_)
    assert np.sum(model.fit(X, y).n_iter_) <= cold_steps / 20
    model.set_params(**{key: value for key, value in change.items() if key in model.get_params()})
    oracle.assert_optimal(model.fit(X, y), X, y)


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize("other", [blobs(100, 3, seed=1), blobs(50, 3), blobs(100, 2, n_features=2)])
def test_a_warm_start_on_other_data_is_cold(name, other):
    warm = getattr(svm_xp, name)(warm_start=True).fit(*blobs(100, 3)).fit(*other)
    assert_array_equal(warm.dual_coef_, getattr(svm_xp, name)().fit(*other).dual_coef_)
