"""Probabilities are true frequencies."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_classification
from sklearn.metrics import log_loss, roc_auc_score

import svm_xp
from tests import oracle
from tests.data import blobs

each_scheme = pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
EVEN, RARE, THREE, FOUR = [0.5, 0.5], [0.95, 0.05], [0.34, 0.33, 0.33], [0.6, 0.28, 0.07, 0.05]


def split(shares, seed, n_rows=400):
    X, y = make_classification(
        n_rows + 2000, 10, n_informative=5, n_classes=len(shares), weights=shares, random_state=seed
    )
    return X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:]


@pytest.mark.filterwarnings("ignore::FutureWarning")  # scikit-learn is retiring probability=True.
@pytest.mark.parametrize(
    "name, shares, params",
    [
        *[("SVC", shares, {"C": C}) for shares in (EVEN, RARE, THREE, FOUR) for C in (0.01, 1, 100)],
        *[("SVC", shares, {"C": C, "class_weight": "balanced"}) for shares in (RARE, FOUR) for C in (0.01, 1, 100)],
        ("SVC", EVEN, {"class_weight": {0: 10}}),
        ("NuSVC", EVEN, {}),
        ("NuSVC", EVEN, {"nu": 0.1}),
        ("NuSVC", RARE, {"nu": 0.05}),
        ("NuSVC", THREE, {}),
    ],
    ids=str,
)
def test_log_loss_is_within_5_percent_of_scikit_learns_better_calibration(name, shares, params):
    ours, theirs = getattr(svm_xp, name), getattr(svm, name)
    models = [ours(probability=True, multiclass=scheme, **params) for scheme in ["ovo", "ovr"][: len(shares) - 1]]
    references = [CalibratedClassifierCV(theirs(**params), ensemble=False)]
    if "probability" in theirs().get_params():
        references.append(theirs(probability=True, random_state=0, **params))

    def mean_loss(model):
        data = (split(shares, seed) for seed in range(5))
        return np.mean([log_loss(y_new, model.fit(X, y).predict_proba(X_new)) for X, y, X_new, y_new in data])

    assert max(map(mean_loss, models)) < 1.05 * min(map(mean_loss, references))


def test_folds_are_solved_where_decision_values_span_little():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1800, 5))
    rare, overlapping = X[:, 0] + rng.normal(size=1800) > 1.8, X[:, 0] + 1.5 * rng.normal(size=1800) > 0
    model = svm_xp.SVC(C=0.01, probability=True).fit(X[:800], rare[:800])
    assert roc_auc_score(rare[800:], model.predict_proba(X[800:])[:, 1]) > 0.6
    model = svm_xp.NuSVC(probability=True).fit(X[:800], overlapping[:800])
    assert log_loss(overlapping[800:], model.predict_proba(X[800:])) < 0.7


@each_scheme
@pytest.mark.parametrize("n_classes", [2, 5])
def test_probabilities_leave_the_model_alone(multiclass, n_classes):
    X, y = blobs(6000, n_classes)
    train = (np.arange(6000) < 3000) & ((y != 1) | (X[:, 3] > 1))
    plain, model = (svm_xp.SVC(multiclass=multiclass, probability=on).fit(X[train], y[train]) for on in (False, True))
    chances = model.predict_proba(X)
    assert_array_equal(model.dual_coef_, plain.dual_coef_)
    assert_array_equal(model.predict(X), plain.predict(X))
    assert_allclose(chances.sum(axis=1), 1)
    assert_allclose(model.predict_log_proba(X), np.log(chances))
    assert not hasattr(plain, "predict_proba")


def test_two_classes_follow_the_sigmoid_also_where_it_disagrees_with_predict():
    X, y, X_new, _ = split(RARE, 1)
    model = svm_xp.SVC(class_weight="balanced", probability=True).fit(X, y)
    chances, decisions = model.predict_proba(X_new)[:, 1], model.decision_function(X_new)
    assert_allclose(chances, 1 / (1 + np.exp(model.probA_ * decisions - model.probB_)))
    assert ((chances > 0.5) != (decisions > 0)).any()


@pytest.mark.parametrize(
    "weights, class_weight, expected", [([1, 4], None, 0.8), ([1, 1], {1: 4}, 0.5), ([1, 4], "balanced", 0.8)]
)
def test_sample_weights_count_as_rows_and_class_weights_do_not(weights, class_weight, expected):
    X, y = np.random.default_rng(0).normal(size=(600, 2)), np.arange(600) % 2
    model = svm_xp.SVC(probability=True, class_weight=class_weight).fit(X, y, np.array(weights)[y])
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(expected, abs=0.02)


def test_data_of_few_distinct_rows_gives_their_frequencies():
    rng = np.random.default_rng(0)
    X = rng.integers(3, size=(4000, 1))
    y = rng.random(4000) < np.array([0.1, 0.1, 0.8])[X[:, 0]]
    chances = svm_xp.SVC(probability=True).fit(X, y).predict_proba([[0], [1], [2]])
    assert_allclose(chances[:, 1], [0.1, 0.1, 0.8], atol=0.03)


@each_scheme
def test_probabilities_on_every_library(library, multiclass):
    X, y = blobs(45, 3, spread=3)
    models = [svm_xp.SVC(multiclass=multiclass, probability=True).fit(data, y) for data in (X, library.array(X))]
    chances = models[1].predict_proba(library.array(X))
    assert library.holds(chances)
    assert_allclose(oracle.to_numpy(chances), models[0].predict_proba(X), atol=0.03)
