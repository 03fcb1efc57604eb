"""A two-dimensional y gives what a loop over its columns gives."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.base import clone, is_classifier
from sklearn.exceptions import ConvergenceWarning, DataConversionWarning
from sklearn.metrics import accuracy_score, r2_score, roc_auc_score
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import KFold, cross_val_predict, cross_val_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor

import svm_xp
from svm_xp import SVC, SVR, NuSVC, NuSVR
from svm_xp.backends import to_host
from svm_xp.problems import columns, trainer
from tests.data import outputs

cpu_only = pytest.mark.cpu_only
NAMES = ["SVC", "NuSVC", "SVR", "NuSVR"]
TOL = 1e-7
PROBABILITY_TOL = 2e-3  # A sigmoid is fitted to three digits.


def problem(class_counts=(2, 3, 2, 4), n_rows=72):
    """Training rows, a column of equally large classes for each count, and held-out rows."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows + 70, 4))
    noisy = X[:n_rows] @ rng.normal(size=(4, len(class_counts))) + rng.normal(size=(n_rows, len(class_counts))) / 2
    return X[:n_rows], noisy.argsort(axis=0).argsort(axis=0) * np.array(class_counts) // n_rows, X[n_rows:]


def by_column(result):
    return result if isinstance(result, list) else list(result.T)


def assert_equals_a_loop(estimator, X, Y, unseen, **options):
    model = clone(estimator).fit(X, Y, **options)
    alone = [clone(estimator).fit(X, y, **options) for y in Y.T]
    methods = "predict", "decision_function", "predict_proba"
    for method in filter(lambda name: hasattr(model, name), methods):
        for ours, own in zip(by_column(getattr(model, method)(unseen)), alone, strict=True):
            assert_allclose(
                ours, getattr(own, method)(unseen), atol=PROBABILITY_TOL if "proba" in method else 1e-4, strict=True
            )
    assert model.n_outputs_ == Y.shape[1]
    assert model.fit_status_ == 0
    assert model.kkt_gap_.max() <= 2 * model.tol
    assert_allclose(model.intercept_, np.concatenate([own.intercept_ for own in alone]), atol=1e-4)
    return model


@pytest.mark.parametrize("name", NAMES)
def test_it_agrees_with_scikit_learn(name):
    X, Y, unseen = problem()
    model = getattr(svm_xp, name)(tol=1e-6).fit(X, Y)
    for ours, y in zip(by_column(outputs(model, unseen)), Y.T, strict=True):
        assert_allclose(ours, outputs(getattr(svm, name)(tol=1e-6).fit(X, y), unseen), atol=1e-3)


@cpu_only
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("form", ["rbf", "linear", "sparse", "sparse linear", "precomputed", "callable"])
def test_every_form_of_kernel_and_data(name, form):
    X, Y, unseen = problem()
    kernel = {"sparse": "rbf", "sparse linear": "linear", "callable": rbf_kernel}.get(form, form)
    if "sparse" in form:
        X, unseen = (sp.csr_array(rows * (abs(rows) > 0.2)) for rows in (X, unseen))
    if form == "precomputed":
        X, unseen = rbf_kernel(X), rbf_kernel(unseen, X)
    options = {"nu": 0.8} if name == "NuSVC" else {}
    weights = np.random.default_rng(1).uniform(0.8, 1.2, len(Y)) * (np.arange(len(Y)) > 1)
    estimator = getattr(svm_xp, name)(kernel=kernel, tol=TOL, **options)
    assert_equals_a_loop(estimator, X, Y, unseen, sample_weight=weights)


@cpu_only
@pytest.mark.parametrize("shares", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"multiclass": "ovr"},
        {"decision_function_shape": "ovo"},
        {"break_ties": True},
        {"class_weight": {0: 3.0}},
        {"class_weight": "balanced"},
    ],
    ids=str,
)
def test_classifier_options(options, shares, monkeypatch):
    monkeypatch.setattr(columns, "ROUNDS_FOR_A_BATCH", 1000 * shares)
    X, Y, unseen = problem()
    Y[:15] = 0
    assert_equals_a_loop(SVC(tol=TOL, probability=True, random_state=3, **options), X, Y, unseen)


@cpu_only
@pytest.mark.parametrize("shares", [True, False])
@pytest.mark.parametrize(
    "estimator", [SVC(probability=True), SVC(probability=True, multiclass="ovr"), NuSVC(probability=True)], ids=str
)
def test_a_class_without_weight_in_one_column(estimator, shares, monkeypatch):
    monkeypatch.setattr(columns, "ROUNDS_FOR_A_BATCH", 1000 * shares)
    X, Y, unseen = problem((3, 4))
    estimator = clone(estimator).set_params(tol=TOL, gamma=0.3, class_weight={2: 0})
    assert 2 not in assert_equals_a_loop(estimator, X, Y, unseen).predict(unseen)


@cpu_only
@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize(
    "estimator", [SVC(class_weight="balanced", probability=True), NuSVC(), SVR(), NuSVR()], ids=str
)
def test_large_problems_with_repeated_rows(estimator):
    X, Y, unseen = problem()
    X, Y = np.vstack([X, X[:30]]), np.vstack([Y, Y[:20], Y[40:50]])
    assert_equals_a_loop(clone(estimator).set_params(tol=TOL), X, Y, unseen)


@cpu_only
def test_columns_beyond_the_budget_are_solved_in_parts_on_one_matrix(monkeypatch):
    X, Y, unseen = problem((2,) * 7)
    expected, calls, make_gram = SVC(tol=TOL).fit(X, Y).decision_function(unseen), [], trainer.make_gram
    monkeypatch.setattr(columns, "max_variables", lambda *_: 2 * len(X))
    monkeypatch.setattr(trainer, "make_gram", lambda *given, **named: calls.append(1) or make_gram(*given, **named))
    assert_allclose(SVC(tol=TOL).fit(X, Y).decision_function(unseen), expected, atol=1e-5)
    assert len(calls) == 1


@cpu_only
@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("estimator", [SVC(probability=True, multiclass="ovr"), SVR()], ids=str)
def test_columns_of_many_rows_are_solved_in_turn(estimator):
    assert_equals_a_loop(clone(estimator).set_params(tol=TOL), *problem((2, 3), n_rows=520))


@cpu_only
@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_many_permutations_of_wide_data(kernel):
    rng = np.random.default_rng(0)
    X, unseen = rng.normal(size=(2, 24, 100))
    Y = rng.permuted(np.tile(np.arange(24) % 3, (30, 1)), axis=1).T
    assert_equals_a_loop(SVC(kernel=kernel, tol=TOL), X, Y, unseen)


@cpu_only
def test_each_column_has_its_own_class_weights():
    X, Y, unseen = problem((2, 2))
    weights = [{0: 5.0}, {1: 0.2}]
    model = SVC(tol=TOL, class_weight=weights).fit(X, Y)
    assert_array_equal(model.class_weight_, [[5, 1], [1, 0.2]])
    for ours, y, own in zip(model.decision_function(unseen).T, Y.T, weights, strict=True):
        assert_allclose(ours, SVC(tol=TOL, class_weight=own).fit(X, y).decision_function(unseen), atol=1e-5)


@cpu_only
def test_a_small_target_beside_a_large_one_has_its_own_unit_of_tol():
    X, Y, unseen = problem((9, 9))
    Y = Y * [1e-5, 1e3]
    small = SVR(epsilon=0, C=1e-5).fit(X, Y).predict(unseen)[:, 0]
    assert_allclose(small * 1e5, svm.SVR(epsilon=0, tol=1e-6).fit(X, Y[:, 0] * 1e5).predict(unseen), atol=0.02)


@cpu_only
def test_the_attributes_describe_the_shared_model():
    X, Y, unseen = problem((2, 2, 2))
    model = SVC(kernel="linear").fit(X, Y)
    assert_array_equal(model.support_vectors_, X[model.support_])
    assert_array_equal(model.classes_, [0, 1, 2])
    assert_array_equal(SVC().fit(X, 2 * Y - 1).classes_, [[-1, 1]] * 3)
    assert [list(own) for own in SVC().fit(*problem((2, 3))[:2]).classes_] == [[0, 1], [0, 1, 2]]
    assert model.n_iter_.shape == model.kkt_gap_.shape == (3,)
    assert_allclose(model.coef_, model.dual_coef_ @ model.support_vectors_, atol=1e-12)
    assert_allclose(model.decision_function(unseen), unseen @ model.coef_.T + model.intercept_, atol=1e-12)


@cpu_only
@pytest.mark.parametrize(
    "held_as",
    [
        lambda Y: Y.astype(bool),
        lambda Y: 2.0 * Y - 1,
        lambda Y: np.array(["no", "yes"])[Y],
        lambda Y: Y + np.array([0, 5, 10]),
        lambda Y: Y.tolist(),
        sp.csr_array,
        lambda Y: pd.DataFrame(Y).astype({0: bool, 1: "Int64"}),
        lambda Y: pd.DataFrame({"a": Y[:, 0], "b": np.array(["no", "yes"])[Y[:, 1]], "c": Y[:, 2] > 0}),
    ],
)
def test_labels_as_users_hold_them(held_as):
    X, Y, _ = problem((2, 2, 2))
    plain, model = SVC().fit(X, Y), SVC().fit(X, held_as(Y))
    expected = held_as(plain.predict(X))
    assert_array_equal(model.predict(X), expected.toarray() if sp.issparse(expected) else expected)
    assert model.score(X, held_as(Y)) == accuracy_score(Y, plain.predict(X)) < 1
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))


@cpu_only
def test_scores_and_cross_validation():
    X, Y, _ = problem((2, 2, 2))
    weights, folds = np.arange(len(Y)), KFold(3)
    classifier, regressor = SVC().fit(X, Y), SVR().fit(X, Y)
    assert classifier.score(X, Y, weights) == accuracy_score(Y, classifier.predict(X), sample_weight=weights)
    assert regressor.score(X, Y, weights) == r2_score(Y, regressor.predict(X), sample_weight=weights)
    for ours, loop, scoring in (SVC(), MultiOutputClassifier, "f1_macro"), (SVR(), MultiOutputRegressor, "r2"):
        scores = [cross_val_score(each, X, Y, cv=folds, scoring=scoring) for each in (ours, loop(ours))]
        assert_allclose(*scores, atol=1e-3)
    assert cross_val_score(SVC(), X, Y, cv=folds, scoring="roc_auc").min() > 0.8
    assert roc_auc_score(Y, cross_val_predict(SVC(), X, Y, cv=folds, method="decision_function")) > 0.8
    estimators = SVC(probability=True, tol=TOL), OneVsRestClassifier(SVC(probability=True, tol=TOL))
    assert_allclose(
        *(cross_val_predict(each, X, Y, cv=folds, method="predict_proba") for each in estimators), atol=PROBABILITY_TOL
    )


@cpu_only
@pytest.mark.parametrize("name", NAMES)
def test_one_column_is_a_vector(name):
    X, Y, unseen = problem((3,))
    with pytest.warns(DataConversionWarning):
        model = getattr(svm_xp, name)().fit(X, Y)
    assert model.n_outputs_ == 1
    assert_array_equal(model.predict(unseen), clone(model).fit(X, Y[:, 0]).predict(unseen), strict=True)


@cpu_only
def test_bad_targets_are_refused_by_column():
    X, Y, _ = problem((2, 2, 2))
    model = SVC().fit(X, Y)
    with pytest.raises(ValueError, match=r"column 1 \('b'\) of y.*1 class"):
        model.fit(X, pd.DataFrame(Y * [1, 0, 1], columns=list("abc")))
    with pytest.raises(ValueError, match=r"column 2 of y.*continuous"):
        model.fit(X, Y * [1, 1, 0.5])
    with pytest.raises(ValueError, match=r"column 1 of y.*same class"):
        model.fit(X, Y, sample_weight=Y[:, 1])
    with pytest.raises(ValueError, match=r"column 1 of y.*nu is infeasible"):
        NuSVC().fit(X, np.column_stack([Y[:, 0], np.arange(len(Y)) < 3]))
    with pytest.raises(ValueError, match=r"column 1 of y.*NaN"):
        SVR().fit(X, Y * [1, np.nan, 1])
    for shape in (len(Y), 0), (len(Y), 2, 2):
        with pytest.raises(ValueError, match="a column for each target"):
            SVR().fit(X, np.zeros(shape))
    with pytest.raises(ValueError, match="list of 2, and y has 3"):
        SVC(class_weight=[{}, {}]).fit(X, Y)
    with pytest.raises(ValueError, match="each output"):
        model.score(X, Y[:, :2])
    with pytest.raises(ValueError, match="3 columns"):
        model.to_sklearn()
    assert model.predict(X).shape == Y.shape


@cpu_only
@pytest.mark.parametrize("name", NAMES)
def test_a_warm_start_resumes_a_fit_that_was_cut_short(name):
    X, Y, unseen = problem()
    model = getattr(svm_xp, name)(warm_start=True, tol=1e-6)
    cold = clone(model).fit(X, Y)
    for limit in {"max_time": 1e-9}, {"max_time": None, "max_iter": 5}:
        with pytest.warns(ConvergenceWarning, match=list(limit)[-1]):
            model.set_params(**limit).fit(X, Y)
        assert model.predict(unseen).shape == (len(unseen), 4)
    model.set_params(max_iter=-1).fit(X, Y)
    assert_allclose(model.intercept_, cold.intercept_, atol=1e-4)
    assert model.fit(X, Y).n_iter_.sum() < cold.n_iter_.sum() / 10
    assert_allclose(model.fit(X, Y[::-1]).intercept_, cold.fit(X, Y[::-1]).intercept_, atol=1e-3)
    assert model.fit(X, Y[:, 0]).n_outputs_ == 1


@cpu_only
def test_the_progress_bar_counts_every_machine(capsys):
    SVC(verbose=True).fit(*problem()[:2])
    assert "11/11 problems" in capsys.readouterr().err


@cpu_only
@pytest.mark.parametrize(
    "estimator",
    [
        SVC(probability=True, multiclass="ovr", class_weight=[{0: 2.0}] * 4),
        NuSVC(probability=True),
        SVR(kernel="linear"),
    ],
    ids=["ovr", "ovo", "linear"],
)
def test_storage(estimator, tmp_path):
    X, Y, unseen = problem()
    model = clone(estimator).fit(X, Y.astype(str) if isinstance(estimator, NuSVC) else Y)
    model.save(tmp_path / "model.npz")
    for loaded in svm_xp.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model)):
        assert loaded.n_outputs_ == 4
        assert_array_equal(loaded.predict(unseen), model.predict(unseen), strict=True)
        if is_classifier(model):
            np.testing.assert_equal(loaded.predict_log_proba(unseen), model.predict_log_proba(unseen))
            np.testing.assert_equal([loaded.classes_, loaded.class_weight_], [model.classes_, model.class_weight_])


@cpu_only
def test_stored_class_counts_must_match_the_classes():
    state = SVC().fit(*problem()[:2]).__getstate__()
    state["fitted"]["class_counts"] = np.array([2, 2])
    with pytest.raises(ValueError, match="classes do not suit"):
        SVC().__setstate__(state)


def test_results_stay_in_the_library_of_the_data(library):
    X, Y, unseen = problem((2, 3, 2), n_rows=24)
    for estimator, method in (SVC(probability=True), "predict_proba"), (SVR(), "predict"):
        model, expected = clone(estimator).fit(library.array(X), library.array(Y)), clone(estimator).fit(X, Y)
        predicted = model.predict(library.array(unseen[:9]))
        assert library.holds(predicted)
        assert_allclose(to_host(predicted), expected.predict(unseen[:9]), atol=0.01)
        result = getattr(model, method)(library.array(unseen[:9]))
        assert library.holds(result[1] if isinstance(result, list) else result)
        assert model.score(library.array(X), library.array(Y)) == pytest.approx(expected.score(X, Y), abs=0.01)
