"""Several metrics, refit, training scores, error_score and a preprocessor, against GridSearchCV."""

import pickle
import warnings

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.compose import make_column_transformer
from sklearn.exceptions import FitFailedWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.metrics import accuracy_score, make_scorer, max_error
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, KernelCenterer, OneHotEncoder, StandardScaler

import svm_xp
from tests.data import blobs

pytestmark = pytest.mark.cpu_only

ALL_X, ALL_Y = blobs(220, 3)
X, y, NEW_X, NEW_Y = ALL_X[:150], ALL_Y[:150], ALL_X[150:], ALL_Y[150:]
CS, GAMMAS = [3, 0.1], [0.1, 1]
SOMETIMES_SET = "best_index_", "best_params_", "best_score_", "best_estimator_", "refit_time_", "n_features_in_"


def searches(kind="SVC", preprocessor=None, kernel="rbf", **options):
    """Ours, and the GridSearchCV that it stands for."""
    params, options = {"kernel": kernel, "tol": 1e-8}, {"cv": 3} | options
    own = {"epsilons": [0.1]} if kind == "SVR" else {}
    ours = getattr(svm_xp, f"{kind}CV")(Cs=CS, gammas=GAMMAS, preprocessor=preprocessor, **own, **params, **options)
    model, grid = getattr(svm, kind)(**params), {"C": CS, "gamma": GAMMAS} | ({"epsilon": [0.1]} if own else {})
    if preprocessor is not None:
        model = Pipeline([("preprocessor", preprocessor), ("svm", model)])
        grid = {f"svm__{name}": values for name, values in grid.items()}
    return ours, GridSearchCV(model, grid, **options)


def assert_same(ours, theirs):
    expected = {key.replace("svm__", ""): values for key, values in theirs.cv_results_.items()}
    assert ours.cv_results_.keys() == expected.keys()
    for key in [key for key in expected if "_test_" in key or "_train_" in key]:
        assert_allclose(ours.cv_results_[key], expected[key], atol=1e-5, err_msg=key)
    for name in *SOMETIMES_SET, "predict", "decision_function", "classes_", "feature_names_in_":
        assert hasattr(ours, name) == hasattr(theirs, name), name
    assert getattr(ours, "best_index_", None) == getattr(theirs, "best_index_", None)
    assert getattr(ours, "best_score_", None) == pytest.approx(getattr(theirs, "best_score_", None), abs=1e-5)
    assert ours.multimetric_ == theirs.multimetric_


def margin(model, X, y):
    return np.abs(model.decision_function(X)).mean()


def two_metrics(model, X, y):
    return {"accuracy": model.score(X, y), "margin": margin(model, X, y)}


def worst_cell(results):
    return results["mean_test_accuracy" if "mean_test_accuracy" in results else "mean_test_score"].argmin()


@pytest.mark.parametrize("preprocessor", [None, StandardScaler()], ids=["plain", "scaled"])
@pytest.mark.parametrize(
    "scoring, refit",
    [
        (None, False),
        ("roc_auc", "roc_auc"),
        (None, worst_cell),
        (["accuracy", "f1", "roc_auc"], "roc_auc"),
        (("accuracy",), "accuracy"),
        (["accuracy", "f1"], False),
        (["accuracy", "f1"], worst_cell),
        ({"score": "f1", "margin": margin}, "margin"),
        (two_metrics, "margin"),
        (two_metrics, False),
    ],
)
def test_metrics_and_refit(scoring, refit, preprocessor, tmp_path):
    ours, theirs = searches("SVC", preprocessor, scoring=scoring, refit=refit, return_train_score=True)
    assert_same(ours.fit(X, y % 2), theirs.fit(X, y % 2))
    copies = [pickle.loads(pickle.dumps(ours))]
    if preprocessor is None and isinstance(scoring, str | list | None) and not callable(refit):
        ours.save(tmp_path / "search.npz")
        copies.append(svm_xp.load(tmp_path / "search.npz"))
    for search in ours, *copies:
        assert_same(search, theirs)
        if isinstance(theirs.scorer_, dict):
            assert search.scorer_.keys() == theirs.scorer_.keys()
        else:
            model = make_pipeline(StandardScaler(), svm.SVC()).fit(X, y % 2)
            assert search.scorer_(model, X, y % 2) == theirs.scorer_(model, X, y % 2)
        if not refit:
            with pytest.raises(AttributeError, match="refit=False"):
                search.score(NEW_X, NEW_Y % 2)
            continue
        assert_array_equal(search.predict(NEW_X), theirs.predict(NEW_X))
        if callable(refit) and theirs.multimetric_:
            with pytest.raises(ValueError, match="refit names none"):
                search.score(NEW_X, NEW_Y % 2)
        else:
            assert search.score(NEW_X, NEW_Y % 2) == pytest.approx(theirs.score(NEW_X, NEW_Y % 2), abs=1e-5)


@pytest.mark.parametrize("kernel", ["rbf", "linear", "precomputed"])
@pytest.mark.parametrize("kind, scoring", [("SVC", ["accuracy", "f1_macro"]), ("SVR", ["r2", "explained_variance"])])
def test_training_scores(kind, scoring, kernel):
    cv = [(np.arange(130) % 100, np.arange(100, 150)), (np.arange(150)[:40:-1], np.arange(40))]
    ours, theirs = searches(kind, kernel=kernel, scoring=scoring, refit=False, return_train_score=True, cv=cv)
    data = X @ X.T if kernel == "precomputed" else X
    ours.fit(data, y), theirs.fit(data, y)
    for key in [key for key in theirs.cv_results_ if "_train_" in key]:
        assert_allclose(ours.cv_results_[key], theirs.cv_results_[key], atol=1e-5)


@pytest.mark.parametrize("preprocessor", [None, StandardScaler()], ids=["plain", "scaled"])
@pytest.mark.parametrize("own_scorer", [False, True])
def test_only_the_metrics_that_take_weights_get_them(preprocessor, own_scorer):
    scoring = {"r2": "r2", "max": make_scorer(max_error), "default": None}
    scoring |= {"own": lambda model, X, y: model.score(X, y)} if own_scorer else {}
    weights, (train, test) = 1.0 + 3 * y, (np.arange(100), np.arange(100, 150))
    search, _ = searches("SVR", preprocessor, scoring=scoring, refit="r2", cv=[(train, test)])
    search.fit(X, y, weights)
    model = make_pipeline(preprocessor, svm.SVR(tol=1e-8, **search.best_params_))
    model.fit(X[train], y[train], svr__sample_weight=weights[train])
    weighted = model.score(X[test], y[test], weights[test])
    expected = {"r2": weighted, "default": weighted, "own": model.score(X[test], y[test])}
    expected["max"] = max_error(y[test], model.predict(X[test]))
    for name in scoring:
        assert search.cv_results_[f"mean_test_{name}"][search.best_index_] == pytest.approx(expected[name], abs=1e-5)


@pytest.mark.parametrize("form", [list, pd.Series, pd.Categorical, pl.Series])
def test_the_default_score_is_accuracy_for_labels_in_any_form(form):
    labels, weights = form(["abc"[label] for label in y]), pd.Series(1.0 + y, index=np.arange(150)[::-1])
    quick, _ = searches()
    checked, _ = searches(scoring=make_scorer(accuracy_score))
    assert_same(quick.fit(X, labels, weights), checked.fit(X, labels, weights))


def fails_if_large(y, predicted):
    return 1 / int(predicted.std() < 0.4) - predicted.std()


@pytest.mark.filterwarnings("ignore:One or more of the")
@pytest.mark.parametrize("error_score", [np.nan, -7])
@pytest.mark.parametrize(
    "failing", [make_scorer(fails_if_large), lambda model, X, y: fails_if_large(y, model.predict(X))]
)
def test_a_failing_metric_gets_the_error_score_and_spares_the_others(failing, error_score):
    options = {"scoring": {"r2": "r2", "failing": failing}, "refit": "failing", "return_train_score": True}
    ours, theirs = searches("SVR", error_score=error_score, **options)
    for search in ours, theirs:
        with pytest.warns(UserWarning, match=r"(?s)Scoring failed.*ZeroDivisionError"):
            search.fit(X, y)
    assert_same(ours, theirs)
    with pytest.raises(ZeroDivisionError):
        ours.set_params(error_score="raise").fit(X, y)


@pytest.mark.parametrize("preprocessor", [None, StandardScaler()], ids=["plain", "scaled"])
@pytest.mark.parametrize("scoring, refit", [(None, True), (two_metrics, "margin")])
def test_a_failing_fit_gets_the_error_score(scoring, refit, preprocessor):
    cv = [(np.flatnonzero(y == 0), np.arange(50)), (np.arange(100), np.arange(100, 150))]
    options = {"scoring": scoring, "refit": refit, "cv": cv, "return_train_score": True}
    ours, theirs = searches("SVC", preprocessor, error_score=-1, **options)
    for search in ours, theirs:
        with pytest.warns(FitFailedWarning, match="4 fits failed out of a total of 8"):
            search.fit(X, y == 1)
    assert_same(ours, theirs)
    with pytest.raises(ValueError, match="class"):
        ours.set_params(error_score="raise").fit(X, y == 1)
    assert_same(ours, theirs)


@pytest.mark.parametrize(
    "params, error, message",
    [
        ({"scoring": ["f1_macro", "accuracy"]}, ValueError, r"refit=True.*\['f1_macro', 'accuracy'\]"),
        ({"scoring": ["accuracy"], "refit": "f1"}, ValueError, "refit='f1'"),
        ({"scoring": two_metrics}, ValueError, r"refit=True.*\['accuracy', 'margin'\]"),
        ({"scoring": []}, ValueError, "Empty list"),
        ({"refit": None}, ValueError, "'refit'.*None"),
        ({"refit": lambda results: 0.5}, TypeError, "refit returned 0.5"),
        ({"refit": lambda results: -1}, IndexError, "from 0 to 3"),
        ({"error_score": "ignore"}, ValueError, "'error_score'.*'ignore'"),
        ({"return_train_score": "yes"}, ValueError, "'return_train_score'.*'yes'"),
        ({"preprocessor": StandardScaler}, ValueError, r"'preprocessor'.*StandardScaler\(\)"),
        ({"preprocessor": svm.SVC()}, ValueError, "'preprocessor'.*transform"),
    ],
)
def test_a_bad_option_is_refused(params, error, message):
    search = svm_xp.SVCCV(Cs=CS, gammas=GAMMAS, **params)
    with pytest.raises(error, match=message):
        search.fit(X, y)
    assert not hasattr(search, "cv_results_")


def test_a_second_fit_keeps_nothing_of_the_first():
    search = svm_xp.SVCCV(Cs=CS, gammas=GAMMAS).fit(X, y)
    search.set_params(scoring=["accuracy", "f1_macro"], refit=False).fit(X, y)
    assert not any(hasattr(search, name) for name in SOMETIMES_SET)


def test_a_pickle_from_before_these_options_still_works():
    state = svm_xp.SVCCV(Cs=CS, gammas=GAMMAS).fit(X, y).__getstate__()
    for name in "refit", "preprocessor", "error_score", "return_train_score", "multimetric_":
        for part in "params", "fitted", "other":
            state[part].pop(name, None)
    old = object.__new__(svm_xp.SVCCV)
    old.__setstate__(state)
    assert old.score(X, y) == sklearn.clone(old).fit(X, y).score(X, y)


@pytest.mark.parametrize("form", [np.asarray, pd.DataFrame, sp.csr_array])
def test_several_columns_of_y_are_refused_with_a_way_out(form):
    targets, search = np.c_[y, 2.0 * y], svm_xp.SVRCV(Cs=CS, gammas=GAMMAS)
    with pytest.raises(ValueError, match=r"shape \(150, 2\).*MultiOutputRegressor\(SVRCV\(\)\)"):
        search.fit(X, form(targets))
    assert MultiOutputRegressor(search).fit(X, targets).predict(NEW_X).shape == (70, 2)


def frame():
    data = pd.DataFrame(ALL_X * [1, 100, 0.01, 1], columns=list("abcd"), index=np.arange(220)[::-1])
    data["kind"] = np.where(ALL_X[:, 0] > 0, "up", "down")
    data.iloc[::9, 1] = np.nan
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    return data, make_column_transformer((numbers, list("abcd")), (OneHotEncoder(), ["kind"]))


def text():
    rng, words = np.random.default_rng(0), [f"word{i}" for i in range(300)]
    return [" ".join(rng.choice(words[40 * label :][:200], 12)) for label in ALL_Y], TfidfVectorizer()


def noise():
    return np.random.default_rng(0).normal(size=(220, 300)), SelectKBest(k=5)


def in_place():
    return ALL_X * [1, 100, 0.01, 1], StandardScaler(copy=False)


@pytest.mark.parametrize("kind", ["SVC", "SVR"])
@pytest.mark.parametrize("case", [frame, text, noise, in_place])
def test_a_preprocessor_gives_the_search_over_a_pipeline(case, kind):
    data, preprocessor = case()
    ours, theirs = searches(kind, preprocessor, return_train_score=True, cv=KFold(3, shuffle=True, random_state=0))
    ours.fit(data[:150], y)
    assert not hasattr(preprocessor, "n_features_in_") and str(data) == str(case()[0])
    if case is in_place:  # GridSearchCV would scale the training rows twice before it scores them.
        theirs.set_params(estimator__preprocessor__copy=True)
    assert_same(ours, theirs.fit(data[:150], y))
    expected = theirs.predict(case()[0][150:])
    for model in ours, pickle.loads(pickle.dumps(ours)), ours.to_sklearn():
        assert_allclose(model.predict(case()[0][150:]), expected, atol=1e-4)


def test_a_preprocessor_of_a_gram_matrix_sees_no_held_out_column():
    gram = (X @ X.T + 1) ** 2 / 10
    ours, theirs = searches("SVC", KernelCenterer(), "precomputed", scoring="roc_auc")
    assert_allclose(*(search.fit(gram, y % 2).cv_results_["mean_test_score"] for search in (ours, theirs)), atol=1e-3)
    assert_allclose(*(cross_val_score(search, gram, y % 2, cv=2) for search in (ours, theirs)), atol=1e-3)


@pytest.mark.parametrize("n_jobs, n_fits", [(None, 3), (3, 3), (2, 4)])
def test_a_preprocessor_is_fitted_once_for_each_fold_of_a_task(n_jobs, n_fits):
    sizes = []

    class Counting(StandardScaler):
        def fit(self, X, y=None):
            sizes.append(len(X))
            return super().fit(X, y)

    with joblib.parallel_config("threading"):
        ours = searches("SVR", Counting(), n_jobs=n_jobs)[0].fit(X, y)
    assert sizes == [150] + [100] * n_fits
    assert_same(ours, searches("SVR", StandardScaler())[1].fit(X, y))


def test_the_default_gammas_are_of_the_transformed_data():
    search = svm_xp.SVCCV(Cs=[1], gammas=1, preprocessor=StandardScaler(), probability=True).fit(1e3 * X, y)
    assert search.best_params_["gamma"] == pytest.approx(1 / X.shape[1])
    assert_allclose(search.predict_proba(1e3 * NEW_X).sum(axis=1), 1)
    with sklearn.config_context(enable_metadata_routing=True):
        assert search.score(1e3 * X, y, sample_weight=y == 0) == (search.predict(1e3 * X)[y == 0] == 0).mean()


@pytest.mark.filterwarnings("ignore:One or more of the")
def test_a_category_that_a_fold_never_saw_fails_its_scores():
    data = np.c_[y, np.arange(150) == 0]
    ours, theirs = searches("SVR", OneHotEncoder(), error_score=0)
    for search in ours, theirs:
        with pytest.warns(UserWarning, match=r"(?s)Scoring failed.*unknown categories"):
            search.fit(data, y)
    assert_allclose(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"], atol=1e-5)
    assert not ours.cv_results_["split0_test_score"].any()


def test_a_search_with_a_preprocessor_is_not_saved_but_pickled(tmp_path):
    search = svm_xp.SVCCV(Cs=[1], gammas=1, preprocessor=StandardScaler()).fit(X, y)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"preprocessor is StandardScaler\(\).*pickle"):
            search.save(tmp_path / "search.npz")
        search.set_params(preprocessor=None)
    assert not list(tmp_path.iterdir())


def test_the_options_on_every_library(library):
    options = {"scoring": ["r2", "explained_variance"], "refit": "r2", "return_train_score": True, "cv": 2}
    for preprocessor in None, FunctionTransformer(lambda X: 2 * X):
        ours, theirs = searches("SVR", preprocessor, **options)
        ours.set_params(tol=1e-7).fit(library.array(X[:30]), library.array(y[:30]))
        assert_same(ours, theirs.fit(X[:30], y[:30]))
        assert library.holds(ours.predict(library.array(NEW_X)))


def peaked_at(C, gamma):
    return lambda model, X, y: -abs(np.log(model.C / C)) - abs(np.log(model.gamma / gamma))


@pytest.mark.parametrize(
    "params, message",
    [
        ({"scoring": peaked_at(100, 0.25)}, r": C=4 is the highest tried\..*Cs=\[1.0, 4.0, 16.0, 64.0\]\.$"),
        ({"scoring": peaked_at(1, 1e-3)}, r": gamma=0.0625 is the lowest tried\..*gammas=\[0.00391, 0.0156, "),
        ({"scoring": peaked_at(1e-3, 9)}, "C=0.25 is the lowest tried and gamma=1 is the highest"),
        ({"scoring": peaked_at(1, 0.25)}, None),
        ({"scoring": peaked_at(100, 0.25), "Cs": [0.25, 1, 4]}, None),
        ({"scoring": peaked_at(100, 0.25), "Cs": 2}, None),
        ({"scoring": lambda model, X, y: 1.0}, None),
    ],
    ids=["high", "low", "corner", "inside", "given", "short", "tied"],
)
def test_a_best_cell_on_the_edge_of_a_default_grid_is_reported(params, message):
    search = svm_xp.SVCCV(**{"Cs": 3, "gammas": 3, "cv": 2} | params)
    with pytest.warns(UserWarning, match=message) if message else warnings.catch_warnings(action="error") as caught:
        search.fit(StandardScaler().fit_transform(X), y)
    assert not message or [warning.filename for warning in caught] == [__file__]
