"""The cosine, Tanimoto and chi-squared kernels: their entries, their stated errors, and the models that they give."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn import svm
from sklearn.metrics.pairwise import chi2_kernel, cosine_similarity
from sklearn.model_selection import GridSearchCV

import svm_xp
from svm_xp.backends import backend_of, to_host
from svm_xp.kernels import KernelSpec
from svm_xp.kernels.bits import BitPoints
from svm_xp.kernels.rounding import SAFETY
from tests import oracle
from tests.data import ESTIMATORS, outputs

each_kernel = pytest.mark.parametrize("kernel", ["cosine", "tanimoto", "chi2"])
each_form = pytest.mark.parametrize("form", [np.asarray, sp.csr_array], ids=["dense", "sparse"])


def counts(n_rows, n_classes=2, n_features=12, seed=0):
    """Mostly zeros, and every tenth row nothing else."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(n_rows) % n_classes
    X = rng.poisson(rng.uniform(0.1, 1, (n_classes, n_features))[y]).astype(float)
    X[::10] = 0
    return X, y


def definition(kernel, A, B, gamma=1.0):
    return oracle.kernel_matrix(SimpleNamespace(kernel=kernel), A, B, gamma)


def bound(backend, kernel, X, gamma=1.0):
    return KernelSpec(kernel, gamma, 3, 0).bind(backend, X, np.arange(X.shape[0]), training=True, zero_sum=True)


def embedded(kernel, X, dtype=np.float64):
    return kernel.embed(X, np.arange(X.shape[0]), dtype)


def assert_same_decisions(model, X, y, queries, given=None):
    """As scikit-learn's on the precomputed matrix. `given` is the queries as the model gets them."""
    gamma = oracle.numeric_gamma(model, X, None)
    peer = getattr(svm, type(model).__name__)(kernel="precomputed", tol=1e-8)
    peer.fit(definition(model.kernel, X, X, gamma), y)
    found = oracle.to_numpy(outputs(model, queries if given is None else given))
    assert_allclose(found, outputs(peer, definition(model.kernel, queries, X, gamma)), atol=2e-4)


@pytest.mark.cpu_only
def test_the_oracle_agrees_with_other_libraries():
    X, _ = counts(40)
    assert_allclose(definition("cosine", X, X), cosine_similarity(X))
    assert_allclose(definition("chi2", X, X, 0.3), chi2_kernel(X, gamma=0.3))
    assert_allclose(definition("tanimoto", np.sign(X), np.sign(X)), 1 - cdist(X > 0, X > 0, "jaccard"))


@each_kernel
@each_form
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("values", [np.sign, np.sqrt], ids=["bits", "reals"])
def test_entries(library, kernel, form, dtype, values):
    backend, X = library.backend, values(counts(70)[0])
    given = backend.array(X) if form is np.asarray else form(X)
    with backend.running(1):
        kernel_at_work = bound(backend, kernel, given, 0.2)
        points = embedded(kernel_at_work, given, getattr(backend.xp, dtype)).points
        found = to_host(kernel_at_work.entries(points.span(slice(3, 40)), points))
    assert_allclose(found, definition(kernel, X[3:40], X, 0.2), rtol=0, atol=8 * np.finfo(dtype).eps)


HARD_ROWS = {
    "equal values": lambda rng, shape: 0.1 * (rng.random(shape) < 0.5),
    "nearly equal rows": lambda rng, shape: rng.random(shape[1]) + 1e-3 * rng.random(shape),
    "of any length": lambda rng, shape: rng.random(shape) * rng.choice([0, 1e-9, 1e-3, 1, 1e3], (shape[0], 1)),
    "one huge feature": lambda rng, shape: rng.random(shape) + np.r_[1e3, np.zeros(shape[1] - 1)],
}


@pytest.mark.cpu_only
@each_kernel
@each_form
@pytest.mark.parametrize("n_features", [3, 100, 3000])
@pytest.mark.parametrize("kind", HARD_ROWS)
def test_quick_entries_keep_to_their_stated_error(kernel, form, n_features, kind):
    backend, X = backend_of(None), HARD_ROWS[kind](np.random.default_rng(0), (40, n_features))
    gamma = oracle.numeric_gamma(svm_xp.SVC(kernel="chi2"), X, None)
    with backend.running(1):
        kernel_at_work = bound(backend, kernel, form(X), gamma)
        points, _, noise = embedded(kernel_at_work, form(X), np.float32)
        errors = np.abs(kernel_at_work.entries(points, points) - definition(kernel, X, X, gamma))
    assert (errors / (points.eps * np.outer(noise, noise))).max() <= SAFETY


@each_kernel
@each_form
def test_every_library_fits_and_predicts(library, kernel, form):
    (X, y), (queries, _) = counts(60, 3), counts(20, 3, seed=1)
    given = library.array if form is np.asarray else form
    device = "cuda" if "cupy" in library.name else None
    model = svm_xp.SVC(kernel=kernel, tol=1e-6, device=device).fit(given(X), y)
    oracle.assert_optimal(model, X, y)
    assert_same_decisions(model, X, y, queries, given(queries))


@each_kernel
@each_form
def test_every_library_takes_the_paths_of_large_problems(library, as_if_large, kernel, form):
    X, y = counts(70)
    given = library.array if form is np.asarray else form
    model = svm_xp.SVC(kernel=kernel, device="cuda" if "cupy" in library.name else None).fit(given(X), y)
    oracle.assert_optimal(model, X, y)
    assert_array_equal(oracle.to_numpy(model.predict(given(X))), oracle.to_numpy(outputs(model, given(X))) > 0)


@pytest.mark.cpu_only
@each_kernel
@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize("values", [np.sign, np.sqrt], ids=["bits", "reals"])
def test_each_estimator_decides_as_scikit_learn_does(kernel, name, values):
    X, y = counts(190, n_features=70)
    X, y, queries = values(X[:150]), y[:150], values(X[150:])
    assert_same_decisions(getattr(svm_xp, name)(kernel=kernel, tol=1e-8).fit(X, y), X, y, queries)


@pytest.mark.cpu_only
@each_kernel
@each_form
@pytest.mark.parametrize("params", [{"C": 1e3}, {"C": 10, "tol": 1e-8}, {"gamma": 1e-6, "C": 1e5}, {"gamma": 1e6}])
@pytest.mark.parametrize("kind", [*HARD_ROWS, "bits", "out of float32's range"])
def test_tol_is_true_in_hard_regimes(as_if_large, kernel, form, params, kind):
    rng = np.random.default_rng(0)
    if kind in HARD_ROWS:
        X = HARD_ROWS[kind](rng, (120, 70))
    else:
        X = (rng.random((120, 70)) < 0.2) * (1.0 if kind == "bits" else rng.choice([1e-30, 1, 1, 1e30], (120, 1)))
    y = rng.integers(2, size=120)
    model = svm_xp.SVC(kernel=kernel, **params).fit(form(X), y)
    oracle.assert_optimal(model, X, y)
    assert_array_equal(model.predict(form(X)), model.decision_function(form(X)) > 0)


@pytest.mark.cpu_only
@each_kernel
@pytest.mark.parametrize("n_classes, params", [(2, {}), (4, {}), (3, {"multiclass": "ovr"}), (2, {"cache_size": 1})])
@pytest.mark.parametrize("share", [0.05, 0.5])
def test_large_fingerprints(kernel, n_classes, params, share):
    rng = np.random.default_rng(0)
    X = rng.random((2200, 70)) < share
    y = (X @ rng.normal(size=(70, n_classes))).argmax(axis=1)
    model = svm_xp.SVC(kernel=kernel, **params).fit(X, y)
    oracle.assert_optimal(model, X, y)
    assert_array_equal(model.predict(X)[:40], model.predict(X[:40]))


@pytest.mark.cpu_only
@each_kernel
@each_form
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
def test_any_dtype_gives_the_same_model(kernel, form, dtype):
    """Sums and products of these counts would overflow in uint8."""
    X, y = counts(60)
    X = np.minimum(100 * X, 255).astype(dtype)
    expected = svm_xp.SVC(kernel=kernel, tol=1e-8).fit(X.astype(float), y).decision_function(X.astype(float))
    assert_allclose(svm_xp.SVC(kernel=kernel, tol=1e-8).fit(form(X), y).decision_function(form(X)), expected, atol=1e-6)


@each_kernel
@each_form
@pytest.mark.parametrize("query_form", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("n_unseen", [5, 2000])
def test_queries_may_have_any_form_and_unseen_columns(kernel, form, query_form, n_unseen):
    """The model has seen only bits, and the queries are counts."""
    (X, y), (queries, _) = counts(50), counts(20, n_features=17, seed=1)
    X, queries = np.pad(np.sign(X), ((0, 0), (0, n_unseen))), np.pad(queries, ((0, 0), (0, n_unseen - 5)))
    model = svm_xp.SVC(kernel=kernel, tol=1e-8).fit(form(X), y)
    for some in queries, queries[1:2], queries[:1], np.sign(queries):
        assert_same_decisions(model, X, y, some, query_form(some))


@pytest.mark.cpu_only
@each_form
def test_bits_meet_other_rows_on_either_side(form):
    backend, (X, _) = backend_of(None), counts(30, n_features=70)
    with backend.running(1):
        kernel = bound(backend, "tanimoto", form(np.sign(X)))
        bits, numbers = (embedded(kernel, form(rows)).points for rows in (np.sign(X), X - 1))
        assert isinstance(bits, BitPoints) and not isinstance(numbers, BitPoints)
        assert_allclose(kernel.entries(bits, numbers), definition("tanimoto", np.sign(X), X - 1), atol=1e-15)
        assert_allclose(kernel.entries(numbers, bits), definition("tanimoto", X - 1, np.sign(X)), atol=1e-15)


@pytest.mark.cpu_only
def test_one_count_among_bits_is_not_lost(as_if_large):
    X, y = counts(400, n_features=70)
    X = np.sign(X)
    for row in range(1, 5):  # The sample that suggests bits misses some of these.
        changed = X.copy()
        changed[row, 0] = 9
        oracle.assert_optimal(svm_xp.SVC(kernel="tanimoto", C=100).fit(changed, y), changed, y)


@pytest.mark.cpu_only
@each_kernel
@each_form
@pytest.mark.parametrize("unit", [1e-200, 1e-20, 7.0, 1e200])
def test_the_units_of_x_do_not_matter(as_if_large, kernel, form, unit):
    X, y = counts(80)
    model = svm_xp.SVC(kernel=kernel, tol=1e-8).fit(form(unit * X), y)
    assert_same_decisions(model, X, y, X, form(unit * X))


@pytest.mark.cpu_only
@pytest.mark.parametrize("rate", [0.01, 1, 1e4])
def test_scale_makes_the_exponent_of_chi2_about_one(rate):
    X = np.random.default_rng(0).poisson(rate, (60, 500)).astype(float)
    model = svm_xp.OneClassSVM(kernel="chi2").fit(X)
    assert 0.4 < -np.log(chi2_kernel(X, gamma=model.gamma_)).mean() < 2


@each_kernel
@each_form
def test_nothing_but_zeros(kernel, form):
    X, y = np.zeros((10, 3)), np.arange(10) % 2
    model = svm_xp.SVC(kernel=kernel).fit(form(X), y)
    assert_same_decisions(model, X, y, np.eye(3), form(np.eye(3)))


@each_form
@pytest.mark.parametrize("gamma", ["scale", 0.0])
def test_chi2_refuses_negative_values(library, form, gamma):
    (X, y), given = counts(30), library.array if form is np.asarray else form
    model, wrong = svm_xp.SVC(kernel="chi2", gamma=gamma).fit(given(X), y), X.copy()
    wrong[7, 2] = -1e-60
    for call in (
        lambda: model.fit(given(wrong), y),
        lambda: model.fit(given(np.r_[X[:15], -X[:15]]), y),
        lambda: model.predict(given(wrong)),
        lambda: model.decision_function(given(wrong[7:8])),
    ):
        with pytest.raises(ValueError, match=r"Negative values .* kernel='chi2': X holds -\d"):
            call()


@each_kernel
@each_form
@pytest.mark.parametrize("value, word", [(np.nan, "NaN"), (np.inf, "infinity"), (-np.inf, "infinity")])
def test_queries_must_be_finite(kernel, form, value, word):
    X, y = counts(30)
    model = svm_xp.SVC(kernel=kernel).fit(form(np.sign(X)), y)
    X[3, 3] = value
    with pytest.raises(ValueError, match=f"contains {word}"):
        model.predict(form(X))


@pytest.mark.cpu_only
@each_kernel
@each_form
def test_a_stored_model_predicts_the_same(tmp_path, kernel, form):
    X, y = counts(60, 3)
    model = svm_xp.SVC(kernel=kernel, probability=True, random_state=0).fit(form(X > 0), y)
    model.save(tmp_path / "model.npz")
    assert_array_equal(svm_xp.load(tmp_path / "model.npz").predict_proba(X), model.predict_proba(X))
    assert not hasattr(model, "coef_")


@pytest.mark.cpu_only
@each_kernel
@each_form
@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_search_scores_as_a_loop_of_fits_does(kernel, form, n_classes):
    X, y = counts(150, n_classes, n_features=30)
    X, grid = form(X > 0), {"C": [0.3, 3], "gamma": [0.02, 0.2]}
    search = svm_xp.SVCCV(kernel=kernel, Cs=grid["C"], gammas=grid["gamma"], cv=3, tol=1e-8).fit(X, y)
    loop = GridSearchCV(svm_xp.SVC(kernel=kernel, tol=1e-8), grid, cv=3).fit(X, y)
    assert_allclose(search.cv_results_["mean_test_score"], loop.cv_results_["mean_test_score"])
