"""Every call keeps to what the device has free."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import svm_xp
from svm_xp.backends import backend_of
from tests import oracle
from tests.data import blobs, outputs

MEGABYTES = 100


@pytest.fixture(params=["taken by others", "CUPY_GPU_MEMORY_LIMIT"])
def small_device(request, cupy, leave_free):
    pool = cupy.get_default_memory_pool()
    limit = pool.get_limit()
    if request.param == "taken by others":
        leave_free(MEGABYTES)
    else:  # This is what CuPy does with that variable.
        leave_free(10 * MEGABYTES)
        pool.set_limit(pool.total_bytes() + MEGABYTES * 2**20)
    yield
    pool.set_limit(limit)


@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize("cache_size", ["auto", 1e6])
def test_a_fit_and_its_predictions(cupy, cache_size):
    X, y = blobs(9000, spread=1)
    assert backend_of(cupy.ones(1)).free_bytes() <= 1.1 * MEGABYTES * 2**20
    model = svm_xp.SVC(C=0.1, gamma=0.05, cache_size=cache_size).fit(cupy.asarray(X), y)
    assert 4 * len(X) * len(model.support_) > MEGABYTES * 2**20
    oracle.assert_optimal(model, X, y)
    expected = model.decision_function(X)
    assert_allclose(model.decision_function(cupy.asarray(X)).get(), expected, atol=1e-9)
    assert (model.predict(cupy.asarray(X)).get() == (expected > 0)).all()


@pytest.mark.parametrize(
    "model, n_classes, form",
    [
        (svm_xp.SVC(C=0.1, gamma=0.05, probability=True), 2, np.asarray),
        (svm_xp.SVC(C=0.1, gamma=0.05), 12, np.asarray),
        (svm_xp.SVR(C=0.01, kernel="laplacian", gamma=0.05), 2, np.asarray),
        (svm_xp.OneClassSVM(gamma=0.05), 2, sp.csr_array),
        (svm_xp.SVCCV(Cs=[0.01, 0.1], gammas=[0.05], cv=2), 2, np.asarray),
    ],
    ids=["probabilities", "class pairs", "regression", "sparse", "search"],
)
def test_each_kind_of_model(leave_free, model, n_classes, form):
    X, y = blobs(5000, n_classes, spread=1)
    leave_free(MEGABYTES)
    model.set_params(device="cuda").fit(form(X), y)
    fitted = getattr(model, "best_estimator_", model)
    oracle.assert_optimal(fitted, X, y)
    assert_allclose(outputs(fitted, form(X)), outputs(fitted.set_params(device="cpu"), X), atol=1e-9)


def test_cache_hits_are_gathered_a_tile_at_a_time(cupy, leave_free):
    table, rows, out = cupy.ones((8, 10_000)), cupy.arange(2000) % 8, cupy.zeros((1, 10_000))
    backend = backend_of(table)
    leave_free(MEGABYTES)
    with backend.running(None):
        backend.add_weighted_rows(cupy.ones((1, 2000)), table, rows, out)
    assert (out.get() == 2000).all()


def test_a_prediction_follows_the_memory_that_is_free_now(cupy, leave_free):
    X, y = blobs(4000, spread=0)
    model, data = svm_xp.SVC(C=0.01).fit(X, y), cupy.asarray(np.tile(X, (2, 1)))
    expected = model.decision_function(data[:9]).get()
    leave_free(20)
    assert_allclose(model.decision_function(data).get()[:9], expected, atol=1e-9)


@pytest.mark.parametrize("kernel", ["rbf", "linear", "precomputed"])
def test_host_rows_that_outweigh_the_device_are_predicted(leave_free, kernel):
    X, y = blobs(200, n_features=200)
    X = X @ X.T if kernel == "precomputed" else X
    model, many = svm_xp.SVC(kernel=kernel).fit(X, y), np.tile(X, (100, 1))
    expected = model.decision_function(many)
    leave_free(20)
    assert_allclose(model.set_params(device="cuda").decision_function(many), expected, atol=1e-8)


def test_training_data_that_outweighs_it_is_refused_with_a_way_out(leave_free):
    leave_free(20)
    with pytest.raises(MemoryError, match="device='cpu'"):
        svm_xp.SVC(device="cuda").fit(*blobs(20_000, n_features=200))
