"""Each stage of a round alone, and whole solves under a plan that is handed in."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics.pairwise import rbf_kernel

import svm_xp
from svm_xp.backends import backend_of, to_host
from svm_xp.gram import IndexMap, Plan, Source, make_gram
from svm_xp.kernels import KernelSpec
from svm_xp.kernels.places import order_by_place, skippable_share
from svm_xp.problems.formulations import CClassification, NuClassification, OneClass
from svm_xp.runtime.budget import Budget
from svm_xp.solver import Limits, Status, decomposition, solve
from svm_xp.solver.iterate import Iterate
from svm_xp.solver.kkt import Variables, final_biases
from svm_xp.solver.progress import Progress
from svm_xp.solver.schedule import Schedule, Shape
from svm_xp.solver.start import feasible_start
from svm_xp.solver.step_lengths import step_lengths
from svm_xp.solver.verification import Verifier
from svm_xp.solver.working_set import Selector
from tests import oracle

rngs = st.integers(0, 2**16).map(np.random.default_rng)
FORMULATIONS = [CClassification(C=5), NuClassification(nu=0.3), OneClass(nu=0.2)]
each_formulation = pytest.mark.parametrize("formulation", FORMULATIONS, ids=lambda f: type(f).__name__)
ONE = np.zeros(1, int)


def islands(rng, n_rows):
    """Eight clouds along a line, too far apart to interact."""
    X = rng.normal(size=(n_rows, 3))
    X[:, 0] += 8 * (np.arange(n_rows) % 8)
    return X, np.where(X[:, 1] + rng.normal(size=n_rows) > 0, 1.0, -1.0)


def set_up(backend, formulation, X, signs, plan, weights=1.0):
    rows, data, limits = np.arange(len(X)), backend.array(X), Limits(Budget.of(backend, None), 2**62)
    kernel = KernelSpec("rbf", 0.5, 3, 0).bind(backend, data, rows, training=True, zero_sum=formulation.zero_sum)
    gram = make_gram(Source(kernel, data, rows), IndexMap.identity(len(X)), limits.budget, whole=False, plan=plan)
    signs = signs if formulation.zero_sum else np.abs(signs)
    return formulation.duals(signs[None], 0 * signs[None], weights + 0 * signs[None]), gram, limits


def sides(duals, beta, gradient):
    """For each group, the gradient on its up set and on its low set."""
    groups = [True] if duals.n_groups == 1 else [duals.upper > 0, duals.lower < 0]
    return [
        (np.where(g & (beta < duals.upper), gradient, -np.inf), np.where(g & (beta > duals.lower), gradient, np.inf))
        for g in groups
    ]


def assert_feasible(duals, beta):
    assert np.all((duals.lower <= beta) & (beta <= duals.upper))
    sums = [beta.sum()] if duals.n_groups == 1 else [beta[beta > 0].sum(), beta[beta < 0].sum()]
    assert_allclose(sums, duals.sums[0], atol=1e-10)


@each_formulation
@pytest.mark.usefixtures("as_if_large")
@given(rngs, st.sampled_from([40, 300]), st.sampled_from([None, 0.01, 1e3]))
def test_the_start_is_feasible(library, formulation, rng, n_rows, guess_scale):
    with library.backend.running(1):
        weights, plan = rng.choice([0, 0.5, 3], n_rows), Plan("streamed", 16)
        duals, gram, limits = set_up(library.backend, formulation, *islands(rng, n_rows), plan, weights)
        guess = guess_scale and guess_scale * rng.normal(size=(1, n_rows))
        assert_feasible(duals, feasible_start(duals, ONE, guess, gram, limits))


@each_formulation
@pytest.mark.parametrize("shape", [Shape(1, 16), Shape(1, 64, is_neighbourhood=True), Shape(4, 16)], ids=str)
@given(rngs)
def test_selection(library, formulation, shape, rng):
    backend, (X, signs) = library.backend, islands(rng, 160)
    with backend.running(1):
        duals, gram, limits = set_up(backend, formulation, X, signs, Plan("streamed", 64, 4))
        beta = duals.nearest_feasible((duals.lower + duals.upper) * rng.choice([0, 0.5, 1], 160))
        iterate = Iterate(duals, ONE, beta, gram)
        iterate.recompute_gradient(ONE, limits)
        selector, gradient = Selector(iterate), to_host(iterate.gradient)
        for _ in range(2):  # Each is another draw.
            sets = selector.select(ONE, shape)
            [positions] = to_host(sets.positions)
            assert len(set(positions)) == shape.n_sets * shape.size
            assert_array_equal(to_host(sets.beta), beta[:, positions])
            for up, low in sides(duals, beta, gradient):
                assert (up[0, positions].max(), low[0, positions].min()) == (up.max(), low.min())
            gap = max(up.max() - low.min() for up, low in sides(duals, beta, gradient))
            assert_allclose(to_host(sets.gap), gap)
    places = X[positions, 0].reshape(shape.n_sets, -1)
    if shape.n_sets > 1:
        assert places.std(axis=1).mean() < X[:, 0].std() / 2


@pytest.mark.parametrize("n_free", [10, 150])
def test_selection_retains_the_free_variables_or_a_draw_of_them(library, n_free):
    backend, (X, signs) = library.backend, islands(np.random.default_rng(0), 400)
    with backend.running(1):
        duals, gram, limits = set_up(backend, FORMULATIONS[0], X, signs, Plan("streamed", 64))
        iterate = Iterate(duals, ONE, signs[None] * (np.arange(400) < n_free), gram)
        iterate.recompute_gradient(ONE, limits)
        selector = Selector(iterate)
        first, second = (set(to_host(selector.select(ONE, Shape(1, 64)).positions)[0]) for _ in range(2))
    assert first != second and len(first & set(range(n_free))) >= min(n_free, 48)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "interactions, lengths, kept",
    [([[1, 0], [0, 1]], [1, 1], 1), ([[1, 1], [1, 1]], [1, 0], 0.5), ([[1, 0.5], [0.5, 1]], [2 / 3] * 2, 2 / 3)],
    ids=["independent", "equal", "overlapping"],
)
def test_step_lengths(interactions, lengths, kept):
    found = step_lengths(np.ones(2), np.array(interactions, float))
    assert_allclose([*found[0], found[1]], [*lengths, kept], atol=1e-4)


@pytest.mark.cpu_only
@pytest.mark.parametrize("beta, bias", [([1, -1, 0, 0], 0.5), ([1 - 1e-16, -1, 0, 0], 0.5)])
def test_without_free_variables_the_bias_is_the_middle_of_its_range(beta, bias):
    lower, upper, gradient = np.array([[[0, -1, 0, -1]], [[1, 0, 1, 0]], [[2, -1, 0, 1]]], float)
    with np.errstate(all="ignore"):
        found = final_biases(Variables(np.array([beta]), gradient, lower, upper), np.zeros((1, 1)), np.ones(1, bool))
    assert found.tolist() == [[bias]]


@each_formulation
@pytest.mark.parametrize(
    "plan",
    [Plan("streamed", 24, max_sets=4), Plan("cached", 24, max_sets=4, cache_rows=50)],
    ids=["streamed", "cached"],
)
def test_several_sets_reach_the_optimum(library, monkeypatch, formulation, plan):
    monkeypatch.setattr("svm_xp.solver.driver.break_even_effort", lambda _: 2**60)  # No interior point.
    combine, shapes = decomposition.read_and_combine, []
    monkeypatch.setattr(decomposition, "read_and_combine", lambda *a: shapes.append(a[3]) or combine(*a))
    X, signs = islands(np.random.default_rng(0), 400 if library.is_compiled else 120)
    with library.backend.running(2):
        duals, gram, limits = set_up(library.backend, formulation, X, signs, plan)
        solution, _ = solve(duals, ONE, None, 1e-3, 1.0, gram, limits)
    assert solution.status.tolist() == [Status.CONVERGED] and max(shapes).n_sets == 4
    assert_feasible(duals, solution.beta)
    gradient = duals.linear - solution.beta @ rbf_kernel(X, gamma=0.5)
    assert max(up.max() - low.min() for up, low in sides(duals, solution.beta, gradient)) <= 2e-3


@pytest.mark.cpu_only
@pytest.mark.parametrize("n_free, size", [(0, 256), (100, 256), (300, 600), (700, 1000), (900, 256)])
def test_a_set_grows_if_it_can_then_hold_the_free_variables(n_free, size):
    X, signs = islands(np.random.default_rng(0), 2000)
    _, gram, _ = set_up(backend_of(None), FORMULATIONS[0], X, signs, Plan("streamed", 256, max_size=1000))
    schedule = Schedule(gram)
    schedule.record(Shape(1, 256), np.array([2000]), np.array([n_free]), np.array([500]), 1.0)
    assert schedule.next_shape(gram, np.array([10**6])) == (1, size, n_free > size)


@pytest.mark.cpu_only
@each_formulation
@pytest.mark.parametrize("steps_each", [25, 0], ids=["solved", "left open"])
def test_a_small_problem_takes_rounds_only_if_left_open(monkeypatch, formulation, steps_each):
    monkeypatch.setattr("svm_xp.solver.direct.MAX_STEPS_PER_VARIABLE", steps_each)
    monkeypatch.setattr("svm_xp.solver.direct.SMALL_SCALE", 1e-9)
    combine, rounds = decomposition.read_and_combine, []
    monkeypatch.setattr(decomposition, "read_and_combine", lambda *a: rounds.append(1) or combine(*a))
    X, signs = islands(np.random.default_rng(0), 80)
    with backend_of(None).running(1):
        duals, gram, limits = set_up(backend_of(None), formulation, X, signs, Plan("whole", 80))
        solution, _ = solve(duals, ONE, None, 1e-3, 1.0, gram, limits)
    assert solution.status.tolist() == [Status.CONVERGED] and bool(rounds) == (steps_each == 0)
    assert_feasible(duals, solution.beta)
    gradient = duals.linear - solution.beta @ rbf_kernel(X, gamma=0.5)
    assert max(up.max() - low.min() for up, low in sides(duals, solution.beta, gradient)) <= 1e-3
    assert np.all(np.abs(gradient - solution.gradient) <= solution.error_bounds + 1e-13)


@pytest.mark.cpu_only
def test_rows_are_ordered_by_place_only_where_tiles_are_negligible():
    backend, (X, _), rows = backend_of(None), islands(np.random.default_rng(0), 4000), np.arange(4000)
    narrow, wide = (
        KernelSpec("rbf", g, 3, 0).bind(backend, X, rows, training=True, zero_sum=True) for g in (0.5, 1e-3)
    )
    order = order_by_place(X, rows)
    assert skippable_share(narrow, X, rows) > 0.5 and skippable_share(wide, X, rows) == 0
    assert sorted(order) == rows.tolist() and np.median(X[order, 0].reshape(-1, 100).std(axis=1)) < 2


@pytest.mark.cpu_only
@pytest.mark.parametrize("name, n_classes", [("SVC", 2), ("SVC", 3), ("SVR", 2), ("NuSVC", 2), ("OneClassSVM", 2)])
def test_fits_and_predictions_that_skip_far_tiles_are_true(name, n_classes):
    rng = np.random.default_rng(0)
    X, _ = islands(rng, 6000)
    y = np.digitize(X[:, 1] + rng.normal(size=6000), [-0.4, 0.4][: n_classes - 1])
    model = getattr(svm_xp, name)(gamma=0.5).fit(X, y)
    oracle.assert_optimal(model, X, y)
    if name != "SVR":
        queries, _ = islands(rng, 3000)
        assert_array_equal(model.predict(queries), model.to_sklearn().predict(queries))


@pytest.mark.cpu_only
@pytest.mark.parametrize("distance, recompute, least_error", [(5.54, False, 0.05), (8, True, 5e-9)])
def test_skipped_entries_of_one_sign_are_within_the_error_bounds(distance, recompute, least_error):
    """Heavy rows of one class lie just beyond the distance at which entries are left out, in rounds or the check."""
    backend, rng = backend_of(None), np.random.default_rng(0)
    X = np.repeat([[0.0], [distance], [40.0]], 512, axis=0) + 1e-3 * rng.random((1536, 1))
    signs, beta = np.repeat([1.0, 1.0, -1.0], 512), np.repeat([[0.0, 1e3, -1e3]], 512, axis=1)
    with backend.running(1):
        duals, gram, limits = set_up(backend, CClassification(C=1e3), X, signs, Plan("streamed", 64))
        source = gram.source._replace(skippable_share=0.5)
        iterate = Iterate(duals, ONE, beta, make_gram(source, gram.index, gram.budget, whole=False, plan=gram.plan))
        iterate.recompute_gradient(ONE, limits)
        verifier = Verifier(iterate, Progress(np.full(1, 1e-3), 0, 0))
        verifier.has_enough_samples = True  # As if the errors seen so far had been small.
        verifier.verify(ONE, recompute=recompute)
    errors = np.abs(iterate.gradient - (signs - beta @ rbf_kernel(X, gamma=0.5)))[0, :512]
    assert errors.min() > least_error and np.all(errors <= verifier.bounds[0, :512])
    assert not recompute or verifier.bounds[0, :512].max() < 5e-5
