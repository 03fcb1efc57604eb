"""Another library's arrays work wherever NumPy's do."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GroupKFold

import svm_xp
from tests.data import blobs
from tests.oracle import to_numpy

X, y = blobs(36, 2, spread=3)
WEIGHTS, ROWS = 1.0 + np.arange(36) % 2, np.arange(36)
SPLITS = [(ROWS[12:], ROWS[:12]), (ROWS[:24], ROWS[24:])]


class Splitter:
    def __init__(self, array):
        self.array = array

    def get_n_splits(self, *_, **__):
        return 2

    def split(self, *_, **__):
        return ((self.array(side == ROWS % 2), self.array(side != ROWS % 2)) for side in (0, 1))


SEARCHES = {
    "grids": lambda array: {"gammas": array(np.array([0.1, 0.3])), "epsilons": array(np.array([0.1]))},
    "lists of scalars": lambda array: {"gammas": [array(np.array(0.1)), "scale"], "tol": array(np.array(1e-6))},
    "splits": lambda array: {"cv": [tuple(map(array, split)) for split in SPLITS]},
    "a generator of splits": lambda array: {"cv": (tuple(map(array, split)) for split in SPLITS)},
    "a table of splits": lambda array: {"cv": array(np.array([ROWS, ROWS[::-1]]).reshape(2, 2, 18))},
    "masks from a splitter": lambda array: {"cv": Splitter(array)},
}


@pytest.mark.parametrize("case", SEARCHES)
def test_each_argument_of_a_search(library, case):
    def search(array):
        params = {"Cs": array(np.logspace(-1, 0, 2)), "gammas": 1, "cv": GroupKFold(2), "tol": 1e-6}
        model = svm_xp.SVRCV(**params | SEARCHES[case](array), scoring="r2")
        return model.fit(array(X), array(y), sample_weight=array(WEIGHTS), groups=array(ROWS % 3))

    found, expected = search(library.array), search(np.asarray)
    assert library.holds(found.Cs)
    # The default gamma comes from a variance, which each library sums in its own order.
    for cell, same in zip(found.cv_results_["params"], expected.cv_results_["params"], strict=True):
        gamma = same["gamma"]
        assert cell == same | {"gamma": gamma if gamma == "scale" else pytest.approx(gamma, rel=1e-15, abs=0)}
    assert_allclose(found.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"], atol=1e-4)
    scored = map(library.array, (X, y, WEIGHTS))
    assert found.score(*scored) == pytest.approx(expected.score(X, y, WEIGHTS), abs=1e-4)


def test_parameters_that_were_computed_on_the_device(library, tmp_path):
    def fitted(array):
        C, gamma, weight = (array(np.array(value)) for value in (2.0, 0.2, 3.0))
        model = svm_xp.SVC(C=C, gamma=gamma, class_weight={0: weight}, tol=1e-6)
        return model.fit([array(row) for row in X], [array(np.array(label)) for label in y])

    model, expected = fitted(library.array), svm_xp.SVC(C=2, gamma=0.2, class_weight={0: 3}, tol=1e-6).fit(X, y)
    assert library.holds(model.gamma)
    model.save(tmp_path / "model")
    for found in model, svm_xp.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)), model.to_sklearn():
        assert_allclose(found.decision_function(X), expected.decision_function(X), atol=1e-4)
        assert found is model or isinstance(found.gamma, float)


@pytest.mark.cpu_only
@pytest.mark.parametrize("compiled", ["0", "1"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn"])
def test_torch_tensors_of_few_bits_and_with_gradients(monkeypatch, dtype, compiled):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("SVM_XP_COMPILED", compiled)
    data, targets, weights = (torch.asarray(a).to(getattr(torch, dtype)).requires_grad_() for a in (X, y, WEIGHTS))
    same = data.detach().double().numpy()
    found = svm_xp.SVR(tol=1e-6).fit(data, targets, weights).predict(data)
    assert_allclose(to_numpy(found), svm_xp.SVR(tol=1e-6).fit(same, y, WEIGHTS).predict(same), atol=1e-4)


@pytest.mark.cpu_only
@pytest.mark.parametrize("module", ["jax.numpy", "dask.array"])
def test_arrays_that_cannot_be_written_to_are_fitted_in_numpy(module):
    array = pytest.importorskip(module, reason="run `nox -s docs`").asarray
    data = X.astype("float32")
    search = svm_xp.SVCCV(Cs=array(np.array([1, 4])), gammas=1, cv=GroupKFold(2))
    search.fit(array(data), array(y), array(WEIGHTS), groups=array(ROWS % 3))
    expected = svm_xp.SVC(**search.best_params_).fit(data, y, WEIGHTS)
    assert type(search.best_estimator_.support_vectors_) is np.ndarray
    assert type(search.predict(array(data))) is (type(array(data)) if module == "dask.array" else np.ndarray)
    assert_array_equal(np.asarray(search.decision_function(array(data))), expected.decision_function(data), strict=True)
