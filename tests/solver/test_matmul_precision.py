"""`tol` and the predictions are true whatever a float32 matrix product is set to round its inputs to."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer

import svm_xp
from svm_xp.backends import Backend, backend_of
from svm_xp.backends.numba.backend import CompiledCpuBackend
from tests import oracle
from tests.data import blobs

pytestmark = pytest.mark.cpu_only


def keep_bits(count):
    return lambda a: (np.ascontiguousarray(a).view("uint32") >> (23 - count) << (23 - count)).view("float32")


ROUNDINGS = {"TF32": keep_bits(10), "bfloat16": keep_bits(7), "float16": lambda a: a.astype("f2").astype("f4")}


@pytest.fixture(params=ROUNDINGS)
def rounded_products(request, monkeypatch):
    exact, rounded = CompiledCpuBackend.matmul_into, ROUNDINGS[request.param]

    def matmul_into(self, left, right, out):
        exact(self, *(rounded(a) if a.dtype == "float32" else a for a in (left, right)), out)

    monkeypatch.setattr(CompiledCpuBackend, "matmul_into", matmul_into)
    monkeypatch.setattr(CompiledCpuBackend, "fused_shape", (0, 0))  # As on a GPU, all entries come from such products.


def test_rounding_is_noticed(rounded_products):
    assert not backend_of(None).has_true_float32()


def test_true_float32_is_recognised(library):
    assert library.backend.has_true_float32()


@pytest.mark.parametrize("noticed", [True, False], ids=["noticed", "in products that the probe misses"])
@pytest.mark.parametrize(
    "data, params",
    [
        (load_breast_cancer(return_X_y=True), {"gamma": 10}),
        (load_breast_cancer(return_X_y=True), {"gamma": 0.01}),
        (blobs(3000), {"gamma": 0.5}),
        (blobs(2000, n_features=2), {"gamma": 3000}),
        (blobs(2000, n_features=2), {"gamma": 100}),
        (blobs(2000, 3), {"kernel": "poly", "gamma": 0.3}),
    ],
    ids=["unscaled", "unscaled and wide", "plain", "huge gamma", "large gamma", "polynomial"],
)
def test_fits_and_predictions_stay_true(rounded_products, monkeypatch, noticed, data, params):
    if not noticed:
        monkeypatch.setattr(Backend, "has_true_float32", lambda _: True)
    X, y = data
    model = svm_xp.SVC(**params).fit(X, y)
    oracle.assert_optimal(model, X, y)
    exported = model.to_sklearn()
    assert_allclose(model.decision_function(X), exported.decision_function(X), atol=1e-6)
    assert_array_equal(model.predict(X), exported.predict(X))


def test_pytorchs_autocast_changes_nothing(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("SVM_XP_COMPILED", "0")
    X, y = blobs(800)
    expected = svm_xp.SVC(C=0.01).fit(torch.asarray(X), y).dual_coef_
    with torch.autocast("cpu", torch.bfloat16):
        assert_array_equal(svm_xp.SVC(C=0.01).fit(torch.asarray(X), y).dual_coef_, expected)


def test_a_device_that_has_only_rounded_float32_is_refused(monkeypatch):
    xp = pytest.importorskip("array_api_strict")
    monkeypatch.setattr(Backend, "has_true_float32", lambda _: False)
    with pytest.raises(ValueError, match=r"no float64.*TF32"):
        svm_xp.SVC().fit(xp.eye(2, dtype=xp.float32, device=xp.Device("no_float64")), [0, 1])
