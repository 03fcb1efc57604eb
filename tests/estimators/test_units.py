"""Defaults follow the units of the data."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits

import svm_xp
from tests import oracle
from tests.data import blobs


@pytest.mark.parametrize("factor", [1e-6, 1, 16])
@pytest.mark.parametrize("kernel", ["laplacian", "rbf"])
def test_the_default_gamma(kernel, factor):
    X, y = load_digits(return_X_y=True)
    X, y, weights = X[:400], y[:400], np.arange(200) % 3
    expected = svm_xp.SVC(kernel=kernel).fit(X[:200].repeat(weights, axis=0), y[:200].repeat(weights))
    assert expected.score(X[200:], y[200:]) > 0.8
    for form in np.asarray, sp.csr_array:
        model = svm_xp.SVC(kernel=kernel).fit(form(factor * X[:200]), y[:200], weights)
        oracle.assert_optimal(model, factor * X[:200], y[:200], weights)
        assert np.mean(model.predict(factor * X[200:]) == expected.predict(X[200:])) > 0.98


@pytest.mark.parametrize("unit", [1e-2, 1e-4, 1e-12])
@pytest.mark.parametrize("outlier", [0, 1e4])
@pytest.mark.parametrize("name", ["SVR", "NuSVR"])
def test_small_targets_with_a_small_C(name, outlier, unit):
    X, _ = blobs(200)
    y = 100 + np.sin(X[:, 0]) + X[:, 1] + outlier * (np.arange(200) == 0)
    plain = getattr(svm_xp, name)(tol=1e-6).fit(X, y)
    model = getattr(svm_xp, name)(C=unit, **{"epsilon": unit / 10} if name == "SVR" else {}).fit(X, unit * y)
    assert_allclose(model.predict(X) / unit, plain.predict(X), atol=0.02)


@pytest.mark.parametrize("y", [np.zeros(50), np.full(50, 0.1), 0.1 + 1e-17 * np.arange(50)])
def test_constant_targets_converge(y):
    X, _ = blobs(50)
    assert_allclose(svm_xp.NuSVR().fit(X, y).predict(X), y, atol=1e-9)


@pytest.mark.parametrize("nu", [0.01, 0.05, 0.5])
@pytest.mark.parametrize(
    "X, params",
    [
        (np.random.default_rng(13).integers(0, 2, (500, 3)), {}),
        (np.random.default_rng(0).integers(0, 3, (2500, 3)), {}),
        (blobs(2500)[0], {}),
        (blobs(200)[0], {"gamma": 1e3}),
        (blobs(200)[0] + 5, {"kernel": "linear"}),
        (np.zeros((50, 2)), {"kernel": "linear"}),
    ],
    ids=["bits", "merged rows", "large", "narrow kernel", "linear", "zeros"],
)
def test_one_class_flags_at_most_nu_of_the_weight(X, params, nu):
    weights = 1 + np.arange(len(X)) % 3
    model = svm_xp.OneClassSVM(nu=nu, **params).fit(X, sample_weight=weights)
    assert np.average(model.predict(X) == -1, weights=weights) <= nu
    assert np.average(model.decision_function(X) <= 0, weights=weights) <= nu
