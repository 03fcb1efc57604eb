"""Fits on real worker processes, beside local ones."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import svm_xp
from svm_xp.cluster import gram, rounds, trainer
from svm_xp.solver import acceleration
from tests import oracle
from tests.data import ESTIMATORS, blobs, outputs

da = pytest.importorskip("dask.array", reason="needs Dask: run `nox -s cluster`")
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


@pytest.fixture
def shapes(client, monkeypatch):
    """Those of the rounds that the workers took part in."""
    seen, choose = [], rounds.ClusterSelector.choose
    monkeypatch.setattr(rounds.ClusterSelector, "choose", lambda self, *a: seen.append(a[1]) or choose(self, *a))
    return seen


def assert_same_fit(model, X, y, lazy=None, weights=None, atol=5e-3):
    """Hold out the last 200 rows."""
    unseen, X, y = X[-200:], X[:-200], y[:-200]
    weights = None if weights is None else weights[:-200]
    local = clone(model).fit(X, y, sample_weight=weights)
    lazy_weights = None if weights is None else da.from_array(weights, 1234)
    model.fit((lazy or (lambda X: da.from_array(X, (700, 3))))(X), da.from_array(y, 999), sample_weight=lazy_weights)
    assert model.fit_status_ == 0 and model.gamma_ == pytest.approx(local.gamma_, rel=1e-9)
    assert_allclose(outputs(model, unseen), outputs(local, unseen), atol=atol)
    return local


@pytest.mark.parametrize("name", ESTIMATORS)
def test_each_estimator_gives_the_local_model(shapes, name):
    X, y = blobs(2600)
    weights = np.random.default_rng(0).choice([0, 1, 2.5], len(y), p=[0.05, 0.7, 0.25])
    model = getattr(svm_xp, name)(tol=1e-4)
    assert_same_fit(model, X, y, weights=weights)
    assert shapes
    oracle.assert_optimal(model, X[:-200], y[:-200], weights[:-200])
    assert_array_equal(model.support_vectors_, X[model.support_])


@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
def test_sorted_and_rare_classes_with_probabilities(shapes, multiclass):
    X, y = blobs(4400, 3)
    y[0], order = 3, np.r_[np.argsort(y[:-200]), 4200:4400]
    options = {"multiclass": multiclass, "decision_function_shape": multiclass, "class_weight": {1: 2}}
    model = svm_xp.SVC(probability=True, tol=1e-4, **options)
    local = assert_same_fit(model, X[order], y[order])
    assert shapes
    assert_allclose(model.predict_proba(X[-200:]), local.predict_proba(X[-200:]), atol=5e-3)


@pytest.mark.parametrize("kernel", ["linear", "poly", "laplacian", "cosine", "tanimoto", "chi2"])
@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_each_kernel_on_dense_and_sparse_chunks(shapes, kernel, form):
    X, y = blobs(2500, n_features=8)
    chunked = lambda X: da.from_array(X, (900, -1), asarray=False)  # noqa: E731
    assert_same_fit(svm_xp.SVC(kernel=kernel, C=0.3, tol=1e-4), form(np.maximum(X, 0)), y, chunked)
    assert shapes


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_more_columns_than_entries(shapes, kernel):
    X, y = blobs(2500, n_features=3)
    rare = sp.random_array((2500, 10**6), density=2e-6, rng=np.random.default_rng(0))
    X = sp.hstack([rare, sp.csr_array(X + 5)], format="csr")
    model = svm_xp.SVC(kernel=kernel, gamma=0.3, tol=1e-4)
    assert_same_fit(model, X, y, lambda X: da.from_array(X, (900, -1), asarray=False))
    assert shapes


def test_wide_rows_are_cached_and_go_from_worker_to_worker(shapes, monkeypatch):
    monkeypatch.setattr(gram, "PARCEL_ROWS", 300)
    monkeypatch.setattr(gram, "MAX_NUMBERS_IN_TASK", 10_000)
    X, y = blobs(2500, n_features=150, spread=0.3)
    model = svm_xp.SVC(C=5)
    assert_same_fit(model, X.astype(np.float32), y, lambda X: da.from_array(X, (900, 70)))
    assert shapes
    oracle.assert_optimal(model, X[:-200].astype(np.float32).astype(float), y[:-200])


def test_an_outlier_on_one_worker_takes_all_to_full_precision(shapes):
    X, y = blobs(2500)
    X[7] *= 1e9
    assert_same_fit(svm_xp.SVC(kernel="laplacian", gamma=0.3, tol=1e-4), X, y)
    assert shapes


def test_several_sets_neighbourhoods_and_shrinking(shapes, as_if_large, monkeypatch):
    monkeypatch.setattr(gram.ClusterGram, "trip_nanoseconds", 1)  # So that shrunken problems stay on the workers too.
    X, y = blobs(1400, n_features=2)
    assert_same_fit(svm_xp.SVC(gamma=12, C=0.5, tol=1e-2), X, y, atol=5e-2)
    assert any(shape.n_sets > 1 for shape in shapes) and any(shape.is_neighbourhood for shape in shapes)


@pytest.mark.parametrize("name", ["SVC", "NuSVC", "SVR"])
def test_the_client_solves_a_pool_in_rounds_of_its_own(shapes, as_if_large, name):
    X, y = blobs(2200)
    model = getattr(svm_xp, name)(kernel="poly", degree=2, coef0=1, shrinking=False)
    assert_same_fit(model, X, y, atol=2e-2)
    assert max(shape.size for shape in shapes) > 200
    oracle.assert_optimal(model, X[:-200], y[:-200])


@pytest.mark.parametrize("params", [{"kernel": "linear", "C": 1e3}, {"kernel": "poly", "degree": 2, "C": 1e4}])
def test_a_hard_problem_takes_the_interior_point_method(client, monkeypatch, params):
    monkeypatch.setattr(gram.ClusterGram, "trip_nanoseconds", 1)  # So that it is tried soon.
    factors, method = [], acceleration.interior_point
    monkeypatch.setattr(acceleration, "interior_point", lambda *a: factors.append(type(a[0]).__name__) or method(*a))
    X, y = blobs(2200, spread=0.7)
    assert_same_fit(svm_xp.SVC(**params), X * [1, 30, 0.1, 5], y, atol=1e-2)
    assert "ClusterFactor" in factors


def test_rows_of_mostly_zeros_under_a_narrow_kernel_are_dealt_in_cells(shapes, monkeypatch):
    monkeypatch.setattr(trainer, "CELL_ROWS", 32)
    dealt, deal = [], trainer.ClusterRows.deal
    monkeypatch.setattr(trainer.ClusterRows, "deal", lambda self, lots: dealt.append(lots) or deal(self, lots))
    X, y = blobs(2600, n_features=2)
    X = np.c_[X, np.eye(12)[np.arange(2600) % 12]]
    model = svm_xp.SVC(gamma=8, tol=1e-4)
    assert_same_fit(model, X, y)
    assert shapes and [lots.max() + 1 for lots in dealt] == [2400, 2400 // 32]
    assert_array_equal(model.support_vectors_, X[model.support_], strict=True)


def test_several_outputs(shapes):
    X, y = blobs(2200, 3)
    assert_same_fit(svm_xp.SVC(tol=1e-4), X, np.column_stack([y == 0, y == 1]))
    assert shapes


def test_uneven_empty_and_unknown_chunks(shapes):
    X, y = blobs(3000)
    lazy_X, lazy_y = da.from_array(X, ((1, 0, 999, 500, 1500), -1)), da.from_array(y, ((1, 0, 999, 500, 1500),))
    kept = (np.arange(3000) < 1000) | (np.arange(3000) >= 1500)
    mask = da.from_array(kept, lazy_y.chunks)
    model, local = svm_xp.SVC(tol=1e-4).fit(lazy_X[mask], lazy_y[mask]), svm_xp.SVC(tol=1e-4).fit(X[kept], y[kept])
    assert shapes and model.shape_fit_ == (2500, 4)
    assert_allclose(model.decision_function(lazy_X[mask]).compute(), local.decision_function(X[kept]), atol=5e-3)


def test_a_frame_with_named_classes(shapes):
    X, y = blobs(2200)
    frame = pd.DataFrame(X, columns=list("abcd")).assign(e=y + (X[:, 0] > 0) > 0, label=np.array(["no", "yes"])[y])
    lazy = pytest.importorskip("dask.dataframe").from_pandas(frame, npartitions=3)
    model, local = (svm_xp.SVC(tol=1e-4).fit(own[list("abcde")], own["label"]) for own in (lazy, frame))
    assert shapes and model.feature_names_in_.tolist() == list("abcde")
    assert_array_equal(model.predict(lazy[list("abcde")]).compute(), local.predict(frame[list("abcde")]))
    assert model.score(lazy[list("abcde")], lazy["label"]) == local.score(frame[list("abcde")], frame["label"])
    with pytest.raises(ValueError, match="feature names"):
        model.predict(lazy[list("bacde")])


def test_a_problem_of_one_working_set_is_solved_on_the_client(shapes):
    assert_same_fit(svm_xp.SVC(), *blobs(300, 3), atol=1e-2)
    assert not shapes


def test_a_model_without_support_vectors(client):
    X, y = blobs(2000)
    model = svm_xp.SVR(epsilon=5).fit(da.from_array(X), y)
    assert model.support_vectors_.shape == (0, 4)
    assert_allclose(model.predict(X[:5]), svm_xp.SVR(epsilon=5).fit(X, y).predict(X[:5]))


def test_a_warm_start_resumes(client):
    X, y = blobs(2000)
    model = svm_xp.SVC(warm_start=True).fit(da.from_array(X), y)
    steps = model.n_iter_[0]
    assert model.fit(da.from_array(X), y).n_iter_[0] < steps / 10
