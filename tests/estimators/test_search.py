"""SVCCV and SVRCV give the table of GridSearchCV."""

import signal
import threading
import time

import joblib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.datasets import load_breast_cancer
from sklearn.exceptions import FitFailedWarning
from sklearn.metrics import make_scorer
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, ShuffleSplit, TimeSeriesSplit
from sklearn.pipeline import make_pipeline

import svm_xp
from svm_xp.backends.numba.backend import CompiledCpuBackend
from svm_xp.solver import acceleration
from tests.data import blobs

X, y = blobs(240, 3)
CS, GAMMAS = [10, 0.1, 1], [0.1, 1]


def assert_same_search(ours, theirs, atol=1e-4):
    assert ours.cv_results_["params"] == theirs.cv_results_["params"]
    assert ours.cv_results_.keys() == theirs.cv_results_.keys()
    for key in [key for key in theirs.cv_results_ if key.endswith("test_score") and "rank" not in key]:
        assert_allclose(ours.cv_results_[key], theirs.cv_results_[key], atol=atol)
    assert ours.best_params_ == theirs.best_params_
    assert ours.best_score_ == pytest.approx(theirs.best_score_, abs=atol)


@pytest.mark.parametrize("cv", [4, ShuffleSplit(3, random_state=0), TimeSeriesSplit(3)])
@pytest.mark.parametrize(
    "scoring", [None, "roc_auc", lambda model, X, y: -np.abs(model.decision_function(X) - y).mean()]
)
def test_classification_matches_scikit_learn(cv, scoring):
    ours = svm_xp.SVCCV(Cs=CS, gammas=GAMMAS, cv=cv, scoring=scoring, tol=1e-7).fit(X, y % 2)
    theirs = GridSearchCV(svm.SVC(tol=1e-7), {"C": CS, "gamma": GAMMAS}, cv=cv, scoring=scoring).fit(X, y % 2)
    assert_same_search(ours, theirs, 1e-3)
    assert_array_equal(ours.predict(X), theirs.predict(X))
    assert ours.score(X, y % 2) == pytest.approx(theirs.score(X, y % 2), abs=1e-3)


@pytest.mark.parametrize("n_jobs, large", [(None, False), (None, True), (3, False)])
def test_regression_matches_scikit_learn(request, n_jobs, large):
    if large:
        request.getfixturevalue("as_if_large")
    ours = svm_xp.SVRCV(Cs=CS, gammas=GAMMAS, epsilons=[0.1, 0.4], tol=1e-7, n_jobs=n_jobs).fit(X, y)
    grid = {"C": CS, "gamma": GAMMAS, "epsilon": [0.1, 0.4]}
    assert_same_search(ours, GridSearchCV(svm.SVR(tol=1e-7), grid).fit(X, y))


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("form", [np.asarray, sp.csr_array, lambda X: pd.DataFrame(X, columns=list("abcd"))])
@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
def test_nothing_leaks_from_a_held_out_fold(request, large, form, multiclass):
    """Weights, "balanced" and "scale" are each fold's own, also where equal rows span folds."""
    if large:
        request.getfixturevalue("as_if_large")
    data, labels, groups = np.vstack([X, X[:60]]), np.r_[y, y[:60]], np.arange(300) % 7
    data[groups == 0] *= 3
    options = {"sample_weight": 1.0 + (labels == 0), "groups": groups}
    params = {"class_weight": "balanced", "multiclass": multiclass, "tol": 1e-7}
    ours = svm_xp.SVCCV(Cs=CS, gammas=["scale", 0.2], cv=GroupKFold(3), **params).fit(form(data), labels, **options)
    with sklearn.config_context(enable_metadata_routing=True):  # Without it, version 1.6 scores without weights.
        model = svm_xp.SVC(**params).set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        theirs = GridSearchCV(model, {"C": CS, "gamma": ["scale", 0.2]}, cv=GroupKFold(3)).fit(data, labels, **options)
    assert_same_search(ours, theirs)


@pytest.mark.usefixtures("as_if_large")
def test_a_scorer_is_called_by_one_thread_at_a_time_with_the_callers_settings():
    inside, seen = threading.Lock(), []

    def scorer(model, X, y):
        assert inside.acquire(blocking=False)
        time.sleep(0.005)
        seen.append(sklearn.get_config()["working_memory"])
        inside.release()
        return model.score(X, y)

    with sklearn.config_context(working_memory=77):
        search = svm_xp.SVCCV(Cs=CS, gammas=4, scoring=scorer, n_threads=3, tol=1e-7).fit(X, y % 2)
    assert seen == [77] * 60
    assert_same_search(search, svm_xp.SVCCV(Cs=CS, gammas=4, n_threads=1, tol=1e-7).fit(X, y % 2), atol=1e-12)


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("params", [{"Cs": [0.1, 1]}, {"Cs": [1], "max_iter": 20}], ids=["converged", "stopped"])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_held_out_values_are_those_of_the_models(params):
    """With scikit-learn's scorers, they come from one product for the whole path."""
    values = []
    scorer = make_scorer(lambda _, predicted: values.append(predicted) or 0.0)
    for scoring in scorer, lambda model, X, y: scorer(model, X, y):  # The second makes each model predict.
        svm_xp.SVRCV(gammas=[0.5], cv=3, scoring=scoring, **params).fit(X, y)
    read, predicted = np.split(np.array(values), 2)
    assert_allclose(read, predicted, rtol=0, atol=1e-9)


def test_a_scorer_may_change_the_rows_that_it_asks_about():
    def without_first_feature(model, X, y):
        X[:, 0] = 0
        return model.score(X, y)

    ours = svm_xp.SVRCV(Cs=CS, gammas=GAMMAS, epsilons=[0.1], scoring=without_first_feature, tol=1e-7).fit(X, y)
    grid = {"C": CS, "gamma": GAMMAS, "epsilon": [0.1]}
    assert_same_search(ours, GridSearchCV(svm.SVR(tol=1e-7), grid, scoring=without_first_feature).fit(X, y))


@pytest.mark.cpu_only
@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_error_in_one_gamma_ends_them_all(monkeypatch, error):
    steps, calls, threads = CompiledCpuBackend.smo, [], threading.active_count()

    def fail_once(*arguments):
        calls.append(threading.current_thread())
        if len(calls) == 10 and error is MemoryError:
            raise error
        if len(calls) == 10:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.005)
        return steps(*arguments)

    monkeypatch.setattr(CompiledCpuBackend, "smo", fail_once)
    search, handler = svm_xp.SVRCV(n_threads=2), signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(error):
        search.fit(X, y)
    signal.signal(signal.SIGINT, handler)
    assert len(set(calls)) == 2 and len(calls) < 50  # A whole search takes over a thousand.
    assert threading.active_count() == threads and not hasattr(search, "best_estimator_")


def test_a_fold_that_lacks_a_class():
    order = np.argsort(y)
    ours = svm_xp.SVCCV(Cs=CS, gammas=GAMMAS, cv=KFold(3)).fit(X[order], y[order])
    assert ours.best_score_ == 0  # Each fold holds out the very class that it never saw.


@pytest.mark.parametrize(
    "params, cv",
    [
        ({}, 3),
        ({"multiclass": "ovr", "class_weight": {0: 3}}, ShuffleSplit(2, random_state=0)),
        ({"random_state": np.random.RandomState(3)}, [(np.arange(300) % 150, np.arange(150, 240))]),
    ],
    ids=["plain", "shuffled", "repeated rows"],
)
def test_probabilities_score_as_in_a_grid_search(params, cv):
    params, options = params | {"probability": True, "tol": 1e-5}, {"cv": cv, "scoring": "neg_log_loss"}
    theirs = GridSearchCV(svm_xp.SVC(**params), {"C": CS, "gamma": GAMMAS}, **options).fit(X, y)
    search = svm_xp.SVCCV(Cs=CS, gammas=GAMMAS, **params, **options).fit(X, y)
    assert_same_search(search, theirs, 2e-3)
    assert_allclose(search.predict_proba(X), theirs.predict_proba(X), atol=1e-9)


@pytest.mark.too_long_to_simulate
def test_folds_share_the_factor_of_a_hard_problem(monkeypatch):
    factor, factored = acceleration.low_rank_factor, []
    monkeypatch.setattr(acceleration, "low_rank_factor", lambda *a: factored.append(len(a[1])) or factor(*a))
    data, labels = load_breast_cancer(return_X_y=True)  # Unscaled, so pair steps crawl.
    params = {"kernel": "linear", "tol": 1e-5}
    ours = svm_xp.SVCCV(Cs=[1], scoring="roc_auc", **params).fit(data, labels)
    assert factored == [len(data)] * 2  # For the five folds, and for the refit.
    assert_same_search(ours, GridSearchCV(svm_xp.SVC(**params), {"C": [1]}, scoring="roc_auc").fit(data, labels))


def test_a_precomputed_kernel():
    linear, precomputed = (svm_xp.SVCCV(Cs=CS, kernel=kernel, tol=1e-7) for kernel in ("linear", "precomputed"))
    assert_same_search(precomputed.fit(X @ X.T, y), linear.fit(X, y))


def test_a_callable_kernel_on_objects():
    def shared_letters(words, others):
        return np.array([[len(set(word) & set(other)) for other in others] for word in words])

    words = ["".join(letters) for letters in np.random.default_rng(0).choice(list("abcdefgh"), (60, 4))]
    targets, params = [word.count("a") for word in words], {"Cs": CS, "tol": 1e-7}
    expected = svm_xp.SVRCV(kernel="precomputed", **params).fit(shared_letters(words, words), targets)
    assert_same_search(svm_xp.SVRCV(kernel=shared_letters, **params).fit(words, targets), expected)


def test_every_library(library):
    params = {"Cs": [0.3, 1], "gammas": [0.2], "cv": 3, "tol": 1e-5, "scoring": "neg_mean_absolute_error"}
    search = svm_xp.SVRCV(**params).fit(library.array(X[:30]), library.array(y[:30]))
    expected = svm_xp.SVRCV(**params).fit(X[:30], y[:30])
    assert_same_search(search, expected)
    assert library.holds(search.predict(library.array(X)))
    assert search.score(library.array(X), library.array(y)) == pytest.approx(expected.score(X, y), abs=1e-4)


@pytest.mark.parametrize("factor, tol", [(100, 0.1), (1e-4, 1e-3)])
@pytest.mark.filterwarnings("ignore:The best cell is on the edge")
def test_the_default_grids_follow_the_scale_of_the_data(factor, tol):
    targets = np.sin(2 * X[:, 0]) + X[:, 1]
    plain, scaled = svm_xp.SVRCV().fit(X, targets), svm_xp.SVRCV(tol=tol).fit(1e3 * X, factor * targets)
    assert plain.best_score_ > 0.9 and scaled.best_score_ == pytest.approx(plain.best_score_, abs=0.005)


def test_groups_are_routed():
    with sklearn.config_context(enable_metadata_routing=True):
        search = svm_xp.SVCCV(Cs=1, gammas=1, cv=GroupKFold(3))
        make_pipeline(search).fit(X, y, groups=np.arange(240) % 3)
    assert search.n_splits_ == 3


@pytest.mark.parametrize(
    "params, message",
    [({"Cs": []}, "Cs="), ({"gammas": [1, -1]}, "'gammas'.*-1"), ({"scoring": "r3"}, "r3")],
)
def test_a_bad_grid_is_refused(params, message):
    with pytest.raises(ValueError, match=message):
        svm_xp.SVRCV(**params).fit(X, y)


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.filterwarnings("ignore:One or more of the test scores", "ignore:invalid value")
def test_a_failing_cell_scores_nan_with_a_warning(request, large):
    if large:
        request.getfixturevalue("as_if_large")
    params, grid, cv = {"kernel": "poly"}, [0.1, 1e120], 2
    searches = (
        svm_xp.SVCCV(Cs=CS, gammas=grid, cv=cv, n_threads=3, tol=1e-6, **params),
        GridSearchCV(svm_xp.SVC(tol=1e-6, **params), {"C": CS, "gamma": grid}, cv=cv),
    )
    for search in searches:
        with pytest.warns(FitFailedWarning, match="6 fits failed out of a total of 12"):
            search.fit(X, y)
    assert_same_search(*searches)


def test_a_failing_scorer_scores_nan_with_a_warning():
    def score(model, X, y):
        return model.score(X, y) / (model.C != 10)

    with pytest.warns(UserWarning, match=r"(?s)Scoring failed.*ZeroDivisionError"):
        search = svm_xp.SVCCV(Cs=CS, gammas=1, scoring=score).fit(X, y)
    assert np.isnan(search.cv_results_["mean_test_score"]).tolist() == [True, False, False]


def test_a_fold_that_no_cell_can_fit_leaves_nothing_to_choose_by():
    cv = [(np.flatnonzero(y == 0), np.arange(50)), (np.arange(100), np.arange(100, 240))]
    with pytest.warns(FitFailedWarning, match=r"(?s)3 fits failed.*same class"), pytest.raises(ValueError, match="NaN"):
        svm_xp.SVCCV(Cs=CS, gammas=1, cv=cv).fit(X, y)


def test_a_search_in_which_every_fit_fails_says_why():
    with pytest.raises(ValueError, match=r"(?s)All the 5 fits failed.*overflow"):
        svm_xp.SVCCV(kernel="poly", Cs=1, gammas=[1e120]).fit(X, y)


@pytest.mark.skipif(sklearn.__version__.startswith("1.6."), reason="its GridSearchCV gives a scorer no weights")
@pytest.mark.parametrize("kernel", ["linear", "precomputed"])
def test_a_scorer_sees_what_it_would_in_a_grid_search(kernel):
    index = 1000 + np.arange(240)
    data = X @ X.T if kernel == "precomputed" else pd.DataFrame(X, index=index)
    labels, weights, seen = pd.Series(y, index=index), pd.Series(1.0 + y, index=index), []

    def score(model, X, y, sample_weight):
        rows = X.shape, type(X), y.index.tolist(), sample_weight.index.tolist()
        seen.append((*rows, model.shape_fit_, model.support_.max() < 120, model.predict(X).tolist()))
        return 0.0

    options = {"cv": ShuffleSplit(2, train_size=120, random_state=0), "scoring": score}
    svm_xp.SVCCV(Cs=[0.1], kernel=kernel, tol=1e-7, **options).fit(data, labels, weights)
    GridSearchCV(svm.SVC(kernel=kernel, tol=1e-7), {"C": [0.1]}, **options).fit(data, labels, sample_weight=weights)
    assert seen[:2] == seen[2:]


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("backend", ["loky", "multiprocessing", "threading", "sequential"])
def test_every_joblib_backend(backend):
    search = svm_xp.SVRCV(Cs=CS, gammas=GAMMAS, tol=1e-7)
    with joblib.parallel_config(backend):
        assert_same_search(sklearn.clone(search).set_params(n_jobs=2).fit(X, y), search.fit(X, y))
