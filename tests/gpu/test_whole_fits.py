"""Fits on CuPy, with the settings and at the sizes that users have."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import svm_xp
from benchmarks.measure import true_gap
from benchmarks.workloads import WORKLOADS
from tests import oracle
from tests.data import blobs


def run_python(code, **environment):
    subprocess.run([sys.executable, "-c", f"if True:{code}"], check=True, env=os.environ | environment)


@pytest.mark.timeout(1200)
def test_all_of_magic_in_400_megabytes(cupy, leave_free):
    """Or, without the data folder, generated data of its shape."""
    workload = WORKLOADS["magic"]
    X, y = workload.load()
    leave_free(400)
    data, expected = cupy.asarray(X), svm_xp.SVC(**workload.params).fit(X, y)
    model = svm_xp.SVC(**workload.params).fit(data, cupy.asarray(y))
    assert model.fit_status_ == 0 and true_gap(model, X, y)[0] <= 2 * model.tol
    assert model.score(data, y) == pytest.approx(expected.score(X, y), abs=2e-4)
    assert_allclose(model.decision_function(data).get(), expected.decision_function(X), atol=0.01)


def test_device_cuda_takes_and_returns_host_arrays(cupy):
    X, y = blobs(500, 3)
    values = svm_xp.SVR(device="cuda", tol=1e-5).fit(X, y).predict(X)
    assert type(values) is np.ndarray
    assert_allclose(values, svm_xp.SVR(tol=1e-5).fit(X, y).predict(X), atol=1e-3)


def test_cupy_sparse_input_on_the_current_stream(cupy):
    X, y = blobs(4000, 3)
    with cupy.cuda.Stream(non_blocking=True):
        data = pytest.importorskip("cupyx.scipy.sparse").csr_matrix(cupy.asarray(X * (X > 0)))
        model = svm_xp.SVC().fit(data, y)
        assert type(model.predict(data)) is cupy.ndarray
        oracle.assert_optimal(model, data, y)


def test_tol_is_true_under_cupys_tf32_setting(cupy):
    code = """
        import cupy, svm_xp
        from sklearn.datasets import load_breast_cancer
        from tests import oracle
        X, y = load_breast_cancer(return_X_y=True)
        for gamma in 10, 1e-4:
            model = svm_xp.SVC(gamma=gamma).fit(cupy.asarray(X), y)
            oracle.assert_optimal(model, X, y)
            assert abs(model.decision_function(cupy.asarray(X)).get() - model.decision_function(X)).max() < 1e-6
    """
    run_python(code, CUPY_TF32="1")


def test_a_second_device(simulator):
    code = """
        import cupy, svm_xp
        from tests import data, oracle
        X, y = data.blobs(200, 3)
        with cupy.cuda.Device(1):
            there = cupy.asarray(X)
        for device in None, "cuda:0":
            model = svm_xp.SVC(device=device).fit(there, y)
            oracle.assert_optimal(model, X, y)
            assert model.predict(there).device.id == 1 and cupy.cuda.Device().id == 0
    """
    run_python(code, CUPY_SIM_DEVICES="2")
