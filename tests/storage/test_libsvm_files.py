"""Model files, to and from LIBSVM's own programs."""

import gzip
import os
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.preprocessing import StandardScaler

import svm_xp
from tests import oracle
from tests.data import blobs, outputs
from tests.storage.libsvm_tools import libsvm, read_chances, write_problem

TYPES = ["SVC", "NuSVC", "OneClassSVM", "SVR", "NuSVR"]
KERNELS = ["linear", "poly", "rbf", "sigmoid", "precomputed"]
PROBLEMS = [(name, 2) for name in TYPES] + [("SVC", 4), ("NuSVC", 3)]
X, y = blobs(60, 3, seed=3)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name, n_classes", PROBLEMS)
def test_libsvm_predicts_the_same_with_our_model(name, n_classes, kernel):
    X, y, unseen = write_problem(n_classes, precomputed=kernel == "precomputed")
    model = getattr(svm_xp, name)(kernel=kernel, degree=2, gamma=0.05, coef0=0.25).fit(X, y)
    model.to_libsvm("model")
    libsvm("predict", "test", "model", "out")
    assert_allclose(np.loadtxt("out"), model.predict(unseen), atol=1e-9)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name, n_classes", PROBLEMS)
def test_we_predict_the_same_with_a_model_of_libsvm(name, n_classes, kernel):
    X, _, unseen = write_problem(n_classes, precomputed=kernel == "precomputed")
    libsvm("train", "-s", TYPES.index(name), "-t", KERNELS.index(kernel), "-d", 2, "-r", 0.25, "train", "model")
    libsvm("predict", "test", "model", "out")
    model = svm_xp.from_libsvm("model", n_features=X.shape[1])
    assert type(model).__name__ == name
    assert_allclose(model.predict(unseen), np.loadtxt("out"), atol=1e-9)
    assert_array_equal(getattr(model, "classes_", []), np.sort(getattr(model, "classes_", [])))


@pytest.mark.parametrize("n_classes, tolerance", [(2, 1e-6), (4, 5e-3)])  # LIBSVM stops coupling the pairs early.
def test_probabilities_go_both_ways(n_classes, tolerance):
    X, y, unseen = write_problem(n_classes)
    ours = svm_xp.SVC(probability=True).fit(X, y)
    ours.to_libsvm("ours")
    libsvm("train", "-b", 1, "train", "theirs")
    for model, path, allowed in (ours, "ours", tolerance), (svm_xp.from_libsvm("theirs"), "theirs", 1e-6):
        libsvm("predict", "-b", 1, "test", path, "out")
        assert_allclose(model.predict_proba(unseen), read_chances("out"), atol=allowed)


def test_tied_votes_follow_the_order_of_the_file_on_any_device(library):
    _, _, unseen = write_problem(4)
    libsvm("train", "-b", 1, "-c", 100, "train", "theirs")
    svm_xp.from_libsvm("theirs").save("model.npz")
    model = svm_xp.load("model.npz")
    model.to_libsvm("ours")
    for path in "theirs", "ours":
        libsvm("predict", "test", path, "out")
        assert_array_equal(oracle.to_numpy(model.predict(library.array(unseen))), np.loadtxt("out"))
        libsvm("predict", "-b", 1, "test", path, "chances")
        assert_allclose(oracle.to_numpy(model.predict_proba(library.array(unseen))), read_chances("chances"), atol=1e-6)
    assert (model.classes_[model.decision_function(unseen).round().argmax(axis=1)] != np.loadtxt("out")).any()


def test_a_regressor_keeps_the_scale_of_its_errors():
    write_problem(4)
    libsvm("train", "-s", 3, "-b", 1, "train", "theirs")
    svm_xp.from_libsvm("theirs").save("model.npz")
    svm_xp.load("model.npz").to_libsvm("ours")
    theirs, ours = (libsvm("predict", "-b", 1, "test", path, "out") for path in ("theirs", "ours"))
    assert "sigma=" in ours and ours == theirs


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("form", [np.asarray, lambda X: sp.csr_array(np.pad(X, ((0, 0), (50, 0))))])
@pytest.mark.parametrize("name", TYPES)
def test_a_round_trip_loses_no_digits(name, form, kernel):
    model = getattr(svm_xp, name)(kernel=kernel, **{"nu": 0.8} if name == "NuSVC" else {}).fit(form(X), y)
    model.to_libsvm("model")
    svm_xp.from_libsvm("model").save("model.npz")
    assert_allclose(outputs(svm_xp.load("model.npz"), form(X)), outputs(model, form(X)), atol=1e-11)


def test_a_model_from_any_device_is_written(library):
    model = svm_xp.SVC().fit(library.array(X), library.array(y))
    model.to_libsvm("model")
    expected = oracle.to_numpy(model.decision_function(library.array(X)))
    assert_allclose(svm_xp.from_libsvm("model").decision_function(X), expected, atol=1e-9)


@pytest.mark.parametrize(
    "model, weights",
    [
        (svm_xp.SVR(epsilon=9), None),
        (svm_xp.SVR(kernel="linear", epsilon=9), None),
        (svm_xp.SVC(), y > 0),
        (svm_xp.SVCCV(Cs=2, gammas=2, cv=2), None),
    ],
)
def test_a_constant_an_absent_class_and_a_search_are_written(model, weights):
    model.fit(X, y, weights).to_libsvm("model")
    assert_allclose(svm_xp.from_libsvm("model", n_features=4).predict(X), model.predict(X))


def test_a_preprocessor_is_not_silently_left_out():
    search = svm_xp.SVCCV(Cs=[1], gammas=[1], cv=2, preprocessor=StandardScaler()).fit(X, y)
    with pytest.raises(ValueError, match=r"no preprocessor.*best_estimator_\[-1\]"):
        search.to_libsvm("model")


def test_the_caller_says_what_the_file_does_not():
    X, y, unseen = write_problem(2, zero_based=True)
    model = svm_xp.SVR().fit(X, y)
    model.to_libsvm("model", zero_based=True)
    libsvm("predict", "test", "model", "out")
    assert_allclose(np.loadtxt("out"), model.predict(unseen), atol=1e-9)
    wide = svm_xp.from_libsvm("model", zero_based=True, n_features=7)
    assert_allclose(wide.predict(np.pad(unseen, ((0, 0), (0, 2)))), model.predict(unseen), atol=1e-9)
    with pytest.raises(ValueError, match=r"index 0.*zero_based=True"):
        svm_xp.from_libsvm("model")
    with pytest.raises(ValueError, match=r"n_features=4 .* at least 5"):
        svm_xp.from_libsvm("model", zero_based=True, n_features=4)


@pytest.mark.parametrize(
    "name, resave",
    [
        ("model", lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n")),
        ("model", lambda text: text.replace(b" ", b"\t").replace(b"\n", b"\n\n").rstrip()),
        ("model.gz", gzip.compress),
    ],
)
def test_a_model_saved_again_is_the_same(name, resave):
    svm_xp.SVC(probability=True).fit(X, y).to_libsvm("clean")
    Path(name).write_bytes(resave(Path("clean").read_bytes()))
    assert_array_equal(svm_xp.from_libsvm(name).predict_proba(X), svm_xp.from_libsvm("clean").predict_proba(X))


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda text: "", "model is empty"),
        (lambda text: text[: text.index("SV")], "line 8 .*ends before the line 'SV'"),
        (lambda text: "1 1:0.5\n", r"line 1 .*'1' is not a field.*must be a model file"),
        (lambda text: text[: text.rindex("\n", 0, -1)], "truncated"),
        (lambda text: text + "0.5\n", r"line \d+ \('0.5'\)"),
        (lambda text: text.replace("gamma", "coef0"), "0 values for gamma"),
        (lambda text: text.replace("rbf", "laplace"), "kernel_type laplace"),
        (lambda text: text.replace("rho", "rho 1"), "4 values for rho, and needs 3"),
        (lambda text: text.replace("label 0 1 2", "label 0 1 1"), "repeats a label"),
        (lambda text: text.replace("nr_sv ", "nr_sv 1"), "does not add up"),
        (lambda text: text.replace("nr_class 3", "nr_class 1"), "at least 2"),
        (lambda text: text.rstrip() + " 9:nan", "nan or inf"),
    ],
)
def test_a_wrong_model_file_says_what_is_wrong(edit, message):
    svm_xp.SVC().fit(X, y).to_libsvm("model")
    Path("model").write_text(edit(Path("model").read_text()))
    with pytest.raises(ValueError, match=message):
        svm_xp.from_libsvm("model")


@pytest.mark.parametrize(
    "params, labels, message",
    [
        ({"kernel": "laplacian"}, y, "no laplacian kernel"),
        ({"kernel": "cosine"}, y, "no cosine kernel"),
        ({"kernel": np.inner}, y, "no callable kernel"),
        ({}, np.column_stack([y, y > 0]), "y had 2 columns"),
        ({"multiclass": "ovr"}, y, "multiclass='ovr'"),
        ({}, y.astype(str), "integers, and classes_ holds '0'.*LabelEncoder"),
        ({}, y * 2**31, "holds 2147483648"),
    ],
)
def test_what_libsvm_lacks_is_refused_and_leaves_the_old_file(params, labels, message):
    Path("model").write_text("old")
    with pytest.raises(ValueError, match=f"no counterpart in LIBSVM.*{message}"):
        svm_xp.SVC(**params).fit(X, labels).to_libsvm("model")
    with pytest.raises(NotFittedError):
        svm_xp.SVC().to_libsvm("model")
    assert os.listdir() == ["model"] and Path("model").read_text() == "old"
