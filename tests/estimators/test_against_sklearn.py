"""The same models as scikit-learn's, at home among its tools."""

import sys
from unittest import mock

import numpy as np
import pytest
import scipy.sparse as sp
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import BaggingClassifier
from sklearn.feature_selection import RFE
from sklearn.inspection import DecisionBoundaryDisplay
from sklearn.model_selection import GridSearchCV, cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import svm_xp
from benchmarks.workloads import DATA
from tests import oracle
from tests.data import ESTIMATORS, blobs, outputs

with mock.patch.dict("os.environ", SCIPY_ARRAY_API="1"):  # scikit-learn 1.6 needs it beside array-api-compat.
    from sklearn.utils.estimator_checks import parametrize_with_checks

# Two checks compare fits to seven digits, which takes a tol to match.
CHECKED = [getattr(svm_xp, name)(tol=1e-10) for name in ESTIMATORS if name != "NuSVC"] + [
    svm_xp.NuSVC(tol=1e-10, nu=0.3),  # Some checks have classes too unequal for 0.5.
    svm_xp.SVC(tol=1e-10, multiclass="ovr"),
    svm_xp.SVC(tol=1e-10, kernel="linear"),
    svm_xp.SVC(tol=1e-10, kernel="precomputed"),
    svm_xp.SVC(tol=1e-10, probability=True),
    svm_xp.SVCCV(Cs=[1, 10], gammas=["scale"], cv=2, tol=1e-10),
    svm_xp.SVRCV(Cs=[1, 10], gammas=["scale"], cv=2, tol=1e-10),
]


def expected_failures(estimator):
    equivalence = [f"check_sample_weight_equivalence_on_{form}_data" for form in ("dense", "sparse")]
    if getattr(estimator, "probability", False):
        return dict.fromkeys(equivalence, "calibration folds are drawn over rows, so repeating a row changes them") | {
            "check_classifier_multioutput": "near a boundary, the likelier class may not be that of predict"
        }
    if isinstance(estimator, svm_xp.NuSVC):
        return {"check_class_weight_classifiers": "class weights of ten million to one make nu infeasible"}
    return {}


@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks(CHECKED, expected_failed_checks=expected_failures)
def test_estimator_checks(estimator, check, device):
    is_simulated = device == "cuda" and "cupy_sim" in sys.modules
    if is_simulated and isinstance(estimator, svm_xp.NuSVC) and "equivalence" not in repr(check):
        # Random labels leave no margin, and chasing it to 1e-10 takes the simulated device minutes for one check.
        estimator = sklearn.clone(estimator).set_params(tol=1e-3)
    check(estimator)


@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly", "sigmoid"])
@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_the_model_is_scikit_learns(name, n_classes, kernel):
    X, y = blobs(160, n_classes, spread=3)
    X = X + 2 * (name == "OneClassSVM")
    params = {"kernel": kernel, "tol": 1e-6, "coef0": 0.1, "gamma": 0.005 if kernel == "sigmoid" else "scale"}
    params |= {"decision_function_shape": "ovo"} if name.endswith("SVC") else {}
    ours, theirs = (getattr(library, name)(**params).fit(X, y) for library in (svm_xp, svm))
    scale = np.abs(outputs(theirs, X)).max()
    assert_allclose(outputs(ours, X), outputs(theirs, X), atol=2e-3 * scale)
    assert_allclose(ours.intercept_, theirs.intercept_, atol=2e-3 * scale)
    if kernel == "rbf":  # Its coefficients are unique.
        assert_array_equal(ours.support_, theirs.support_, strict=True)
        assert_array_equal(ours.n_support_, theirs.n_support_, strict=True)
        assert_allclose(ours.dual_coef_, theirs.dual_coef_, atol=0.02 * np.abs(theirs.dual_coef_).max())
    if kernel == "linear":
        assert_allclose(ours.coef_, theirs.coef_, atol=2e-3 * scale)


def test_the_objective_is_scikit_learns():
    X, y = blobs(3000)

    def objective(model):
        coef, vectors = model.dual_coef_[0], model.support_vectors_
        return np.abs(coef).sum() - coef @ oracle.kernel_matrix(model, vectors, vectors, 0.5) @ coef / 2

    ours, theirs = (objective(library.SVC(C=10, gamma=0.5).fit(X, y)) for library in (svm_xp, svm))
    assert ours == pytest.approx(theirs, rel=1e-6)


@pytest.mark.parametrize("break_ties", [False, True])
def test_votes_and_class_scores_are_scikit_learns(break_ties):
    (X, y), grid = blobs(200, 5), np.random.default_rng(0).normal(size=(4000, 4)) * 2
    ours, theirs = (lib.SVC(tol=1e-8, break_ties=break_ties, class_weight={0: 2}).fit(X, y) for lib in (svm_xp, svm))
    assert_array_equal(ours.predict(grid), theirs.predict(grid))
    assert_allclose(ours.decision_function(grid), theirs.decision_function(grid), atol=1e-4)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_the_defaults_are_scikit_learns(name):
    ours, theirs = (getattr(library, name)().get_params() for library in (svm_xp, svm))
    assert {key for key in theirs if ours[key] != theirs[key]} <= {"cache_size", "probability"}
    assert not hasattr(getattr(svm_xp, name)(**theirs).fit(*blobs(20)), "predict_proba")


@pytest.mark.parametrize("params", [{"gamma": "auto"}, {"gamma": 8, "multiclass": "ovr"}])
def test_published_iris_result(params):
    X, X_test, y, y_test = train_test_split(*datasets.load_iris(return_X_y=True), test_size=0.3, random_state=2022)
    assert make_pipeline(StandardScaler(), svm_xp.SVC(**params)).fit(X, y).score(X_test, y_test) == 44 / 45


@pytest.mark.skipif(not (DATA / "libsvm").exists(), reason="needs the data folder")
@pytest.mark.parametrize(
    "name, tuned, correct, correct_at_optimum",
    [
        # One row ends 0.0002 on the wrong side. At the default tol its side depends on rounding, in LIBSVM too.
        ("svmguide1", {"C": 2, "gamma": 2}, [2677, 3846, 3875], [2677, 3845, 3875]),
        ("svmguide3", {"C": 128, "gamma": 0.125}, [1, 5, 36], [1, 5, 36]),
    ],
)
def test_published_results_of_hsu_chang_and_lin(name, tuned, correct, correct_at_optimum):
    X, y, X_test, y_test = datasets.load_svmlight_files([DATA / "libsvm" / f"{name}{end}" for end in ("", ".t")])
    X, X_test = X.toarray(), X_test.toarray()
    scale = MinMaxScaler((-1, 1)).fit(X).transform
    settings = [(np.asarray, {"gamma": "auto"}), (scale, {"gamma": "auto"}), (scale, tuned)]
    for (prepare, params), published, optimal in zip(settings, correct, correct_at_optimum, strict=True):
        models = svm_xp.SVC(**params), svm_xp.SVC(tol=1e-7, **params), svm.SVC(tol=1e-7, **params)
        default, exact, libsvm = (np.sum(m.fit(prepare(X), y).predict(prepare(X_test)) == y_test) for m in models)
        assert exact == libsvm == optimal
        assert default in (published, optimal)


@pytest.mark.parametrize("name", ["SVC", "NuSVC"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: GridSearchCV(make_pipeline(StandardScaler(), model), {"standardscaler__with_std": [True, False]}),
        lambda model: CalibratedClassifierCV(model, ensemble=False),
        lambda model: BaggingClassifier(model, n_estimators=3, random_state=0),
        lambda model: RFE(model.set_params(kernel="linear"), n_features_to_select=3),
    ],
)
def test_meta_estimators(name, wrap):
    X, y = blobs(120, 3, spread=6)
    assert wrap(getattr(svm_xp, name)()).fit(X, y).score(X, y) > 0.9


@pytest.mark.parametrize("name", ESTIMATORS)
def test_metadata_routing(name):
    (X, y), weights = blobs(60), np.arange(60) % 3
    with sklearn.config_context(enable_metadata_routing=True):
        step = getattr(svm_xp, name)().set_fit_request(sample_weight=True)
        routed = make_pipeline(step).fit(X, y, sample_weight=weights)
    assert_array_equal(outputs(routed, X), outputs(getattr(svm_xp, name)().fit(X, y, weights), X))


@pytest.mark.parametrize("name", ESTIMATORS)
def test_decision_boundary_display(name):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    X, y = blobs(60, n_features=2)
    model = getattr(svm_xp, name)().fit(X, y)
    display = DecisionBoundaryDisplay.from_estimator(model, X, grid_resolution=9, ax=figure.subplots())
    assert_allclose(display.response.ravel(), outputs(model, np.c_[display.xx0.ravel(), display.xx1.ravel()]))


@pytest.mark.parametrize("name", ["SVC", "NuSVC", "SVR", "NuSVR"])
def test_supplied_kernels_cross_validate_like_the_built_in_one(name):
    X, y = blobs(90, 3)
    make = getattr(svm_xp, name)
    expected = cross_val_score(make(kernel="poly", degree=2, gamma=1.0, coef0=1, tol=1e-7), X, y)
    assert_allclose(cross_val_score(make(kernel="precomputed", tol=1e-7), (X @ X.T + 1) ** 2, y), expected, atol=1e-4)
    supplied = make(kernel=lambda A, B: ((A @ B.T).toarray() + 1) ** 2, tol=1e-7)
    assert_allclose(cross_val_score(supplied, sp.csr_array(X), y), expected, atol=1e-4)
