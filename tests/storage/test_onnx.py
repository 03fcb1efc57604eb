"""skl2onnx takes our estimators as they are."""

import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import svm_xp
from tests.data import ESTIMATORS, blobs

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
skl2onnx, onnxruntime = (pytest.importorskip(name, reason="run `nox -s docs`") for name in ("skl2onnx", "onnxruntime"))
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
ALL, CLASSES = blobs(200, 3, seed=3)
X, UNSEEN, y = ALL[:100].astype("float32"), ALL[100:].astype("float32"), CLASSES[:100]


def through_onnx(model, **options):
    graph = skl2onnx.to_onnx(model, X[:1], **options)
    return onnxruntime.InferenceSession(graph.SerializeToString()).run(None, {"X": UNSEEN})


@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf", "sigmoid"])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_pipeline_is_exported(name, kernel):
    model = getattr(svm_xp, name)(kernel=kernel, gamma=0.1, coef0=0.5, **{"nu": 0.8} if name == "NuSVC" else {})
    pipeline = make_pipeline(StandardScaler(), model).fit(X, y)
    predicted, *scores = through_onnx(pipeline)
    clear = np.abs(pipeline.decision_function(UNSEEN)) > 1e-3 if name == "OneClassSVM" else slice(None)
    assert_allclose(predicted.ravel()[clear], pipeline.predict(UNSEEN)[clear], atol=1e-4)
    if scores:
        assert_allclose(scores[0].squeeze(), pipeline.decision_function(UNSEEN), atol=1e-3)


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_probabilities_are_exported(n_classes, form):
    model = svm_xp.SVC(probability=True).fit(form(X), np.array(["top", "low", "mid"])[y % n_classes])
    labels, chances = through_onnx(model, options={"zipmap": False})
    assert_array_equal(labels, model.predict(UNSEEN))
    assert_allclose(chances, model.predict_proba(UNSEEN), atol=6e-3)  # The runtime stops coupling the pairs early.


def test_an_option_that_would_be_lost_is_refused():
    with pytest.raises(ValueError, match=r"raw_scores=True.*to_sklearn"):
        through_onnx(svm_xp.SVC().fit(X, y), options={"raw_scores": True})


@pytest.mark.parametrize(
    "search", [svm_xp.SVCCV(Cs=2, gammas=2), svm_xp.SVRCV(Cs=2, gammas=2), GridSearchCV(svm_xp.SVC(), {"C": [1, 2]})]
)
def test_a_search_is_exported(search):
    assert_allclose(through_onnx(search.fit(X, y))[0].ravel(), search.predict(UNSEEN), atol=1e-4)


def test_a_search_is_exported_with_its_preprocessor():
    search = svm_xp.SVCCV(Cs=[1, 2], gammas=[0.2], probability=True, preprocessor=StandardScaler()).fit(X * 9, y)
    labels, chances = through_onnx(search)
    assert_array_equal(labels, search.predict(UNSEEN))
    assert_allclose(chances, search.predict_proba(UNSEEN), atol=6e-3)


@pytest.mark.parametrize(
    "model, message",
    [
        (svm_xp.SVC(kernel="laplacian"), "laplacian"),
        (svm_xp.SVC(kernel=np.inner), "callable"),
        (svm_xp.SVC(multiclass="ovr"), "ovr"),
        (svm_xp.SVC(break_ties=True), "break_ties"),
        (svm_xp.SVR(epsilon=9), "support vector"),
    ],
)
def test_what_onnx_lacks_is_refused(model, message):
    with pytest.raises(ValueError, match=f"no counterpart in ONNX.*{message}"):
        through_onnx(model.fit(X, y))


@pytest.mark.parametrize(
    "imports", ["import skl2onnx, svm_xp", "import sys, svm_xp; assert 'skl2onnx' not in sys.modules; import skl2onnx"]
)
def test_either_may_be_imported_first(imports):
    export = "import numpy; X = numpy.eye(2, dtype='float32'); skl2onnx.to_onnx(svm_xp.SVC().fit(X, [0, 1]), X)"
    assert subprocess.run([sys.executable, "-c", f"{imports}; {export}"]).returncode == 0
