"""Dask arrays with no cluster."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError

import svm_xp
from tests.data import blobs

da = pytest.importorskip("dask.array", reason="needs Dask: run `nox -s cluster`")

X, y = blobs(400)


def test_predictions_are_lazy_and_need_no_client():
    rows, labels = blobs(300, 3)
    names, computed = np.array(["a", "b", "c"])[labels], []
    lazy = da.from_array(rows, ((100, 0, 200), (2, 2)))
    watched = lazy.map_blocks(lambda chunk: computed.append(1) or chunk, meta=rows[:0, :0])
    models = {
        svm_xp.SVC(probability=True).fit(rows, names): "predict decision_function predict_proba predict_log_proba",
        svm_xp.SVC(kernel=np.inner).fit(rows, names): "predict",
        svm_xp.SVC(probability=True).fit(rows, np.c_[labels, labels > 0] % 2): "predict predict_proba",
        svm_xp.SVR().fit(rows, labels): "predict",
        svm_xp.OneClassSVM().fit(rows): "predict decision_function score_samples",
        svm_xp.SVCCV(Cs=[1], gammas=[0.2]).fit(rows, names): "predict decision_function",
    }
    for model, methods in models.items():
        for method in (getattr(model, name) for name in methods.split()):
            computed.clear()
            result, expected = method(watched), np.asarray(method(rows))
            result = da.stack(result) if isinstance(result, list) else result
            assert not computed and (result.shape, result.dtype) == (expected.shape, expected.dtype)
            (assert_allclose if expected.dtype == float else assert_array_equal)(result.compute(), expected)


def test_a_lazy_prediction_is_of_the_model_as_it_was():
    model = svm_xp.SVR()
    with pytest.raises(NotFittedError):
        model.predict(da.from_array(X))
    result, expected = model.fit(X[:100], y[:100]).predict(da.from_array(X)), model.predict(X)
    with pytest.raises(ValueError, match="has 3 features"):
        model.predict(da.from_array(X[:, :3]))
    model.fit(X[:100], -y[:100])
    assert_allclose(result.compute(), expected)


def test_without_a_client_the_fit_is_local_and_without_dask_it_is_not_imported():
    code = """
import sys, numpy as np, svm_xp
X = np.random.default_rng(0).normal(size=(50, 2))
local = svm_xp.SVR().fit(X, X[:, 0])
local.score(X, X[:, 0])
assert "dask" not in sys.modules
import dask.array as da, distributed
assert (svm_xp.SVR().fit(da.from_array(X), da.from_array(X[:, 0])).dual_coef_ == local.dual_coef_).all()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
