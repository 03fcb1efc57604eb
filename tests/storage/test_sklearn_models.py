"""Fitted models, to and from scikit-learn."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from sklearn import svm
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import svm_xp
from tests.data import ESTIMATORS, blobs, outputs

ALL, CLASSES = blobs(300, 4)
X, UNSEEN, y = ALL[:100], ALL[100:], CLASSES[:100]
FORMS = {
    "dense": np.asarray,
    "sparse": lambda rows: sp.csr_array(np.where(rows > 0, rows, 0)),
    "frame": lambda rows: pd.DataFrame(rows, columns=list("abcd")),
    "gram": lambda rows: rows @ X.T,
}
with_probabilities = pytest.mark.skipif("probability" not in svm.SVC().get_params(), reason="scikit-learn has none")
pytestmark = pytest.mark.filterwarnings("ignore:.*probability.*deprecated:FutureWarning")


def through_file(model):
    model.save(file := io.BytesIO())
    return svm_xp.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "kernel, form",
    [
        ("rbf", "dense"),
        ("rbf", "sparse"),
        ("linear", "sparse"),
        ("linear", "frame"),
        ("poly", "frame"),
        ("sigmoid", "dense"),
        ("precomputed", "gram"),
        (np.inner, "dense"),
    ],
)
@pytest.mark.parametrize("name, n_classes", [*((name, 4) for name in ESTIMATORS), ("SVC", 2)])
def test_from_sklearn_predicts_the_same(name, n_classes, kernel, form):
    source = getattr(svm, name)(kernel=kernel, coef0=0.5).fit(FORMS[form](X), y % n_classes)
    model, unseen = svm_xp.from_sklearn(source), FORMS[form](UNSEEN)
    assert type(model) is getattr(svm_xp, name)
    for attribute in "classes_", "feature_names_in_", "support_", "n_support_", "intercept_", "n_iter_", "offset_":
        assert_equal(getattr(model, attribute, None), getattr(source, attribute, None))
    stored = [pickle.loads(pickle.dumps(model)), model.to_sklearn()] + (
        [] if callable(kernel) else [through_file(model)]
    )
    for twin in model, *stored:
        assert_allclose(outputs(twin, unseen), outputs(source, unseen), atol=1e-9)
        assert_allclose(twin.predict(unseen), source.predict(unseen), atol=1e-9)


@with_probabilities
@pytest.mark.parametrize("n_classes", [2, 4])
def test_probabilities_go_both_ways(n_classes):
    labels = np.array(["d", "a", "c", "b"])[y % n_classes]
    theirs, ours = (library.SVC(probability=True, random_state=0).fit(X, labels) for library in (svm, svm_xp))
    imported = through_file(svm_xp.from_sklearn(theirs))
    # scikit-learn stops coupling the pairs early, which only an imported model imitates.
    for source, twin, tolerance in (theirs, imported, 1e-9), (ours, ours.to_sklearn(), 6e-3):
        assert_array_equal(twin.predict(UNSEEN), source.predict(UNSEEN))
        assert_allclose(twin.predict_proba(UNSEEN), source.predict_proba(UNSEEN), atol=tolerance)


def test_parameters_come_along_and_no_array_is_shared():
    params = {"C": 3, "gamma": "auto", "class_weight": {0: 2}, "break_ties": True, "max_iter": 20}
    with pytest.warns(ConvergenceWarning):
        source = svm.SVC(**params).fit(X, y)
    model, expected = svm_xp.from_sklearn(source), source.predict(UNSEEN)
    for array in vars(source).values():
        if isinstance(array, np.ndarray) and array.flags.writeable:
            array[...] = 0
    assert_array_equal(model.predict(UNSEEN), expected)
    assert model.get_params() == svm_xp.SVC(**params).get_params() and model.fit_status_ == 1
    assert model.set_params(max_iter=-1, warm_start=True).fit(X, y).kkt_gap_.max() <= model.tol


def test_a_pipeline_is_converted_and_the_source_left_as_it_was():
    source = make_pipeline(StandardScaler(), svm.SVR()).fit(X, y)
    pipeline = svm_xp.from_sklearn(source)
    assert (type(source["svr"]), type(pipeline["svr"])) == (svm.SVR, svm_xp.SVR)
    assert_allclose(pipeline.predict(UNSEEN), source.predict(UNSEEN), atol=1e-9)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_a_model_without_support_vectors_is_converted(kernel):
    source = svm.SVR(kernel=kernel, epsilon=9).fit(X, y)
    assert_allclose(svm_xp.from_sklearn(source).predict(UNSEEN), source.intercept_[0])


def test_from_sklearn_refuses_what_it_cannot_convert():
    with pytest.raises(TypeError, match=r"LinearSVC. It must be one of SVC.*best_estimator_"):
        svm_xp.from_sklearn(svm.LinearSVC())
    with pytest.raises(NotFittedError):
        svm_xp.from_sklearn(svm.SVC())
    with pytest.raises(ValueError, match="4 classes but machines for 3"):
        svm_xp.from_sklearn(svm.SVC().fit(X, y, y > 0))


@pytest.mark.parametrize(
    "name, value", [("multiclass", "ovr"), *(("kernel", name) for name in ("laplacian", "cosine", "tanimoto", "chi2"))]
)
def test_to_sklearn_refuses_what_it_lacks(name, value):
    with pytest.raises(ValueError, match=f"no counterpart in scikit-learn.*{value}"):
        svm_xp.SVC(**{name: value}).fit(np.abs(X), y).to_sklearn()
