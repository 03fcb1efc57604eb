"""Data as users hold it gives the result of clean data, and bad data a clear error."""

import copy
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import svm_xp
from tests import oracle
from tests.data import ESTIMATORS, blobs, outputs

X, y = blobs(60, 3)
X = np.round(np.abs(X) * 2) * (np.abs(X) > 0.6)
X[7] = 0


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def untidy_csr(dense):
    """64-bit indices in falling order, with each entry split in two."""
    rows, columns = (np.repeat(index, 2) for index in np.nonzero(dense[:, ::-1]))
    columns = dense.shape[1] - 1 - columns
    matrix = sp.csr_matrix(
        (dense[rows, columns].astype("float32") / 2, columns, np.searchsorted(rows, range(len(dense) + 1)))
    )
    matrix.indices, matrix.indptr = matrix.indices.astype("int64"), matrix.indptr.astype("int64")
    return matrix


FORMS = {
    "list": np.ndarray.tolist,
    "pandas": lambda X: pd.DataFrame(X, columns=list("abcd")).astype({"a": "Int64", "b": "float32"}),
    "polars": lambda X: pl.DataFrame(X, schema=list("abcd"), orient="row"),
    "fortran": np.asfortranarray,
    "strided": lambda X: X.repeat(2, axis=1)[::-1][::-1, ::2],
    "read-only": read_only,
    "untidy csr": untidy_csr,
    **{dtype: lambda X, dtype=dtype: X.astype(dtype) for dtype in ("uint8", "int64", "float16", ">f8", "object")},
    **{form.__name__: form for form in (sp.csr_array, sp.csc_matrix, sp.coo_array, sp.lil_matrix, sp.dok_array)},
}


@pytest.mark.parametrize("kernel", ["rbf", "linear", "laplacian"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_X(form, kernel):
    data = FORMS[form](X)
    before = pickle.dumps(vars(data) if form == "untidy csr" else 0), copy.deepcopy(data)
    clean, model = (svm_xp.SVC(kernel=kernel, tol=1e-7, decision_function_shape="ovo").fit(a, y) for a in (X, data))
    assert_allclose(model.decision_function(data), clean.decision_function(X), atol=1e-4)
    assert hasattr(model, "feature_names_in_") == (form in ("pandas", "polars"))
    if not hasattr(model, "feature_names_in_"):
        assert_allclose(model.decision_function(X), clean.decision_function(data), atol=1e-4)
    assert before[0] == pickle.dumps(vars(data) if form == "untidy csr" else 0)
    assert_array_equal(oracle.to_numpy(data), oracle.to_numpy(before[1]))


def test_boolean_and_memory_mapped_data(tmp_path):
    np.save(tmp_path / "X.npy", X > 1)
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    assert_array_equal(svm_xp.SVR().fit(mapped, y).predict(mapped), svm_xp.SVR().fit(1.0 * (X > 1), y).predict(X > 1))


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize("kernel", ["rbf", "poly", "linear", "laplacian"])
def test_a_billion_empty_columns_cost_nothing(name, kernel):
    rng = np.random.default_rng(0)
    dense = rng.random((1700, 40)) * (rng.random((1700, 40)) < np.geomspace(0.9, 0.02, 40))
    labels, narrow = dense[:, 0] > dense[:, 1], sp.csr_array(dense)
    wide = sp.csr_array((narrow.data, narrow.indices * 25_000_000, narrow.indptr), shape=(1700, 10**9))
    model = getattr(svm_xp, name)(kernel=kernel, gamma=0.3, coef0=1).fit(narrow, labels)
    tracemalloc.start()
    values = outputs(model.fit(wide, labels), wide)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6
    assert_allclose(values, outputs(model.fit(narrow, labels), dense), atol=0.02)
    oracle.assert_optimal(model, dense, 1 * labels)


def test_mostly_zero_dense_data_and_unseen_columns():
    rng = np.random.default_rng(0)
    dense = 1.0 * (rng.random((2000, 200)) < 0.03)
    dense[:, 0], dense[:, -1] = 1e6 + rng.random(2000), 0
    labels = dense[:, 1:20].sum(axis=1) > 0
    model = svm_xp.SVC(gamma=0.1).fit(dense, labels)
    oracle.assert_optimal(model, dense, labels)
    dense[:, -1] = 2
    expected = oracle.kernel_matrix(model, dense, model.support_vectors_, 0.1) @ model.dual_coef_[0] + model.intercept_
    assert_allclose(model.decision_function(sp.csr_array(dense)), expected, atol=1e-9)
    assert_array_equal(model.predict(dense), expected > 0)


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["pear", "fig", "apple"]),
        np.array(["pear", "fig", "apple"], object),
        np.array([2**63 + 1, 2**63, 3], "uint64"),
        np.array([3, -1, 2], "float32"),
        np.array(["2001-01-01", "1999-05-05", "2020-02-02"], "datetime64[D]"),
    ],
)
def test_labels_come_back_exactly(library, labels):
    model = svm_xp.SVC(C=1e3, gamma=1.0).fit(library.array(np.eye(3)), labels)
    assert_array_equal(oracle.to_numpy(model.predict(library.array(np.eye(3)))), labels, strict=True)


@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
def test_wide_sparse_rows_in_columns_that_training_never_saw(kernel):
    wide, unseen = np.pad(X, ((0, 0), (0, 2000))), np.zeros((60, 2004))
    unseen[:, [50, 60]] = 1, -1
    model = svm_xp.SVR(kernel=kernel, gamma=0.2).fit(sp.csr_array(wide), y)
    K = oracle.kernel_matrix(model, wide + unseen, wide[model.support_], 0.2)
    assert_allclose(model.predict(sp.csr_array(wide + unseen)), K @ model.dual_coef_.toarray()[0] + model.intercept_)


def spoiled(array, value):
    array = array.astype(object if value is None else float)
    array.flat[5] = value
    return array


@pytest.mark.parametrize(
    "arguments, params, message",
    [
        ((spoiled(X, np.nan), y), {}, "X contains NaN"),
        ((sp.csr_array(spoiled(X, np.inf)), y), {}, "X contains infinity"),
        ((np.ma.masked_less(X, 1), y), {}, "masked"),
        ((X[:0], y[:0]), {}, "0 sample"),
        ((X[:, 0], y), {}, "2D"),
        ((X, spoiled(y, np.nan)), {}, "y contains NaN"),
        ((X, spoiled(y, None)), {}, "missing"),
        ((X, y + 0.5), {}, "continuous"),
        ((X, 0 * y), {}, "1 class"),
        ((X, y[1:]), {}, "X has 60, and y has 59"),
        ((X, y, y - 1), {}, "Negative values in sample_weight"),
        ((X, y, y[1:]), {}, "sample_weight has shape"),
        ((X, y, y == 1), {}, "at least 2 classes"),
        ((X, y), {"nu": 0}, "'nu'.*Got 0"),
        ((X, y), {"gamma": "big"}, "'gamma'.*'scale', 'auto'.*Got 'big'"),
        ((X, y), {"kernel": "gauss"}, "'kernel'.*rbf"),
        ((X, y), {"tol": np.nan}, "'tol'"),
        ((X, y), {"device": "gpu"}, "'cuda'"),
        ((X, y), {"class_weight": {"0": 2}}, "not in y"),
        ((X, y), {"class_weight": {0: 9}}, r"nu is infeasible.*nu <= 0\.2,"),
        ((X, y), {"kernel": "precomputed"}, "square"),
        ((X, y), {"kernel": lambda A, B: A}, "returned shape"),
        ((X, y), {"kernel": lambda A, B: np.nan * A @ B.T}, "returned NaN for row"),
        ((np.zeros((5000, 1)), np.arange(5000)), {}, "5000 classes.*regression"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(arguments, params, message):
    model = svm_xp.NuSVC().fit(X[:, :3] + y[:, None], y + 10).set_params(**params)
    before = dict(vars(model))
    with pytest.raises(ValueError, match=message):
        model.fit(*arguments)
    assert vars(model).keys() == before.keys() and all(vars(model)[key] is before[key] for key in before)


def test_bad_input_at_prediction(library):
    model = svm_xp.SVC().fit(X, y)
    for data, message in (X[:, :3], "3 features"), (spoiled(X, np.nan), "NaN"), (X[:0], "sample"):
        with pytest.raises(ValueError, match=message):
            model.predict(library.array(data))


def test_columns_in_another_order_are_refused():
    frame = FORMS["pandas"](X)
    with pytest.raises(ValueError, match="same order"):
        svm_xp.SVC().fit(frame, y).predict(frame[list("bacd")])


@pytest.mark.parametrize("row", [0, 777])
@pytest.mark.parametrize("value, words", [(np.nan, "contains NaN"), (np.inf, "contains infinity")])
def test_many_rows_under_a_narrow_kernel_are_checked_too(row, value, words):
    X, y = blobs(2500, n_features=2)
    model, queries = svm_xp.SVC(gamma=100).fit(X, y), np.tile(X, (2, 1))
    queries[row, 1] = value
    with pytest.raises(ValueError, match=words):
        model.predict(queries)
