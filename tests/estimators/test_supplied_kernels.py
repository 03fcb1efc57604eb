"""A callable kernel gets the caller's own data, and a matrix that is no kernel is named as such."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from sklearn.metrics.pairwise import rbf_kernel

import svm_xp
from svm_xp.backends import Backend
from tests import oracle
from tests.data import ESTIMATORS, blobs, outputs

X, y = blobs(60, 3)
K, IDS = rbf_kernel(X, gamma=0.3), np.arange(60)


class Path(list):
    def number(self):
        return self[0]


# Each holds the row's number in its own way, with a function that reads it back.
FORMS = {
    "digits as strings": (np.array([[f"{i:03}"] for i in IDS]), lambda A: np.char.lstrip(A[:, 0], "").astype(int)),
    "large integers": (2**60 + IDS[:, None], lambda A: A[:, 0] - 2**60),
    "bytes": (IDS[:, None].astype("uint8"), lambda A: A[:, 0] & 255),
    "NaN": (np.c_[IDS, np.full(60, np.nan)].astype("float32"), lambda A: np.nanmax(A, axis=1).astype(int)),
    "three axes": (IDS[:, None, None], lambda A: A[:, 0, 0]),
    "one axis": (IDS, lambda A: A),
    "masked": (np.ma.masked_array(np.c_[IDS, IDS], [[0, 1]] * 60), lambda A: A.sum(axis=1).data),
    "pandas": (pd.DataFrame({"id": IDS, "word": "oak"}, index=IDS + 7), lambda A: A.index - 7),
    "series": (pd.Series("oak", index=IDS[::-1]), lambda A: 59 - A.index),
    "polars": (pl.DataFrame({"id": IDS, "word": "oak"}), lambda A: A["id"].to_numpy()),
    "strings": (["x" * i for i in IDS], lambda A: [len(a) for a in A]),
    "lists": ([[i, 0] for i in range(60)], lambda A: [a[0] for a in A]),
    "objects": (tuple(Path([i, 0]) for i in range(60)), lambda A: [a.number() for a in A]),
    "coo_matrix": (sp.coo_matrix(IDS[:, None].astype("int8")), lambda A: A.toarray()[:, 0]),
    "csc_array": (sp.csc_array(IDS[:, None]), lambda A: A.toarray()[:, 0]),
}


class Lookup:
    def __init__(self, form):
        self.form = form

    def __call__(self, A, B):
        data, numbers = FORMS[self.form]
        for side in A, B:
            assert type(side) is type(data) and getattr(side, "dtype", None) == getattr(data, "dtype", None)
        return K[np.ix_(numbers(A), numbers(B))]


@pytest.fixture(params=["tabulated", "too large to tabulate"])
def either_way(request, monkeypatch):
    if request.param != "tabulated":
        request.getfixturevalue("as_if_large")
        monkeypatch.setattr("svm_xp.kernels.supplied.CallableKernel.tabulate", lambda *_: None)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("form", FORMS)
def test_a_callable_gets_the_callers_own_data(form):
    data, params = FORMS[form][0], {"tol": 1e-7, "decision_function_shape": "ovo"}
    model = svm_xp.SVC(kernel=Lookup(form), **params).fit(data, y)
    expected = svm_xp.SVC(gamma=0.3, **params).fit(X, y).decision_function(X)
    assert type(model.support_vectors_) is type(data)
    for found in model, pickle.loads(pickle.dumps(model)):
        assert_allclose(found.decision_function(data), expected, atol=1e-5)


@pytest.mark.parametrize("form", ["pandas", "objects", "coo_matrix", "three axes"])
def test_a_search_does_too(form):
    params = {"Cs": [0.5, 2], "cv": 2, "tol": 1e-7}
    found = svm_xp.SVCCV(kernel=Lookup(form), **params).fit(FORMS[form][0], y).cv_results_["mean_test_score"]
    assert_allclose(found, svm_xp.SVCCV(gammas=[0.3], **params).fit(X, y).cv_results_["mean_test_score"])


@pytest.mark.usefixtures("either_way")
def test_a_callable_gets_tiles_of_the_callers_arrays(library):
    data = library.array(X.astype("float32"))

    def kernel(A, B):
        assert library.holds(A) and library.holds(B) and A.dtype == B.dtype == data.dtype
        return A @ B.T

    model = svm_xp.SVC(kernel=kernel, C=0.05, tol=1e-5, multiclass="ovr").fit(data, y)
    expected = svm_xp.SVC(kernel="linear", C=0.05, tol=1e-5, multiclass="ovr").fit(X, y).decision_function(X)
    restored = svm_xp.SVC()
    restored.__setstate__(model.__getstate__())  # Its support vectors are now in NumPy.
    for found in model, restored:
        assert_allclose(oracle.to_numpy(found.decision_function(data)), expected, atol=1e-3)
    model.set_params(kernel="precomputed").fit(library.array(X @ X.T), y)
    assert_allclose(oracle.to_numpy(model.decision_function(library.array(X[:9] @ X.T))), expected[:9], atol=1e-3)


@pytest.mark.parametrize(
    "model, n_rows",
    [
        *[(getattr(svm_xp, name)(), 100) for name in ESTIMATORS],
        (svm_xp.SVC(), 600),
        (svm_xp.SVC(probability=True, C=0.1, cache_size=1), 2300),
    ],
)
def test_no_value_is_asked_for_twice(model, n_rows):
    (data, labels), asked = blobs(n_rows, 3), np.zeros((n_rows, n_rows), int)

    def kernel(A, B):
        asked[np.ix_(A, B)] += 1
        return rbf_kernel(data[A], data[B], gamma=0.3)

    model.set_params(kernel=kernel, gamma=0.3).fit(np.arange(n_rows), labels)
    assert asked.max() == 1 and (n_rows < 600 or asked.mean() < 2 / 3)
    oracle.assert_optimal(model.set_params(kernel="rbf"), data, labels)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("value, word", [(np.nan, "NaN"), (np.inf, "infinity")])
def test_a_value_that_is_not_finite_is_named(value, word):
    def kernel(A, B):
        return np.where(A[:, None] == 33, value, K[np.ix_(A, B)])

    with pytest.raises(ValueError, match=f"returned {word} for row 33 of X"):
        svm_xp.SVC(kernel=kernel).fit(IDS, y)
    with pytest.raises(ValueError, match=f"returned {word} for row 1 of X and a support vector"):
        svm_xp.SVC(kernel=kernel).fit(IDS[:30], y[:30]).predict(IDS[32:])


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("place", [np.s_[3, :], np.s_[:30, 30:], np.s_[5, 40]], ids=["a row", "a quarter", "a pair"])
def test_an_asymmetric_matrix_is_named(place):
    spoilt = K.copy()
    spoilt[place] += 0.01
    for kernel, data in ("precomputed", spoilt), (lambda A, B: spoilt[np.ix_(A, B)], IDS):
        with pytest.raises(ValueError, match=r"not symmetric.*differ by up to 0\.01"):
            svm_xp.SVC(kernel=kernel).fit(data, y)


@pytest.mark.cpu_only
def test_a_callable_whose_values_depend_on_the_tile_is_named(monkeypatch):
    monkeypatch.setattr(Backend, "tile_entries", 400)
    with pytest.raises(ValueError, match="depend on its two samples alone"):
        svm_xp.SVC(kernel=lambda A, B: rbf_kernel(A, B, gamma=1 / A.var())).fit(X, y)


@pytest.mark.parametrize("n_rows, n_classes", [(300, 2), (300, 3), (2500, 2)])
def test_tol_is_true_of_a_matrix_that_is_symmetric_but_for_rounding(n_rows, n_classes):
    data, labels = blobs(n_rows, n_classes)
    gram = rbf_kernel(data, gamma=1.0) + 1e-6 * np.random.default_rng(0).normal(size=(n_rows, n_rows))
    model = svm_xp.SVC(kernel="precomputed", C=10, tol=1e-5).fit(gram, labels)
    for problem in oracle.binary_problems(model, labels):
        sums = gram[np.ix_(problem.rows, problem.rows)] @ problem.coef
        assert oracle.gap_of(model, problem, sums, labels[problem.rows], np.ones(len(sums))) <= 2 * model.tol


def test_predictions_follow_the_kernel_of_the_fit():
    model = svm_xp.SVR(kernel=Lookup("strings")).fit(FORMS["strings"][0], y)
    expected = outputs(model, FORMS["strings"][0])
    assert_allclose(outputs(model.set_params(kernel="rbf"), FORMS["strings"][0]), expected)
