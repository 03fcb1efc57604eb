"""The start that one value of C hands to the next."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import svm_xp
from svm_xp.backends.cuda.compiled import CompiledCudaBackend
from svm_xp.problems import trainer
from svm_xp.solver import carry_over
from tests.data import blobs, exact_product


@pytest.fixture(autouse=True)
def one_step_at_a_time(monkeypatch):
    """As on a GPU that a single step of the path fills."""
    monkeypatch.setattr(CompiledCudaBackend, "costs", replace(CompiledCudaBackend.costs, side_by_side=2))


def hand_over(monkeypatch, gamma, Cs):
    """The solution at the first C, the start made of it, and the solution at the second, in three folds."""
    calls = []
    monkeypatch.setattr(trainer, "carry_over", lambda *a: calls.append((a[0].beta, carry_over(*a))) or calls[-1][1])
    X, y = blobs(150, 2)
    noisy = y ^ (np.arange(150) % 5 == 0)
    svm_xp.SVCCV(Cs=[*Cs, Cs[-1]], gammas=[gamma], cv=3).fit(X, noisy)
    (first, start), (second, _) = calls
    return first, start, second


def test_errors_follow_their_bounds_under_a_wide_kernel(monkeypatch):
    first, start, second = hand_over(monkeypatch, 0.02, [1, 4])
    assert_array_equal(start, np.where(abs(first) == 1, 4 * first, first))
    assert np.linalg.norm(start - second) < np.linalg.norm(first - second) / 2


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize(
    "search", [svm_xp.SVCCV(gammas=[0.02, 30]), svm_xp.SVRCV(gammas=[0.02, 30], epsilons=[0.05, 0.2])]
)
@pytest.mark.parametrize("first_weight", [1, 1e200], ids=["equal weights", "a bound that cannot grow"])
def test_the_gradient_stays_within_its_bounds_along_a_path(monkeypatch, search, first_weight):
    solve, checked = trainer.solve, []

    def checked_solve(duals, *rest):
        solution, gram = solve(duals, *rest)
        exact = duals.linear - exact_product(gram, solution.beta)
        checked.append((abs(solution.gradient - exact) <= solution.error_bounds + 1e-9).all())
        return solution, gram

    monkeypatch.setattr(trainer, "solve", checked_solve)
    X, y = blobs(120, 2)
    labels, weights = y ^ (np.arange(120) % 5 == 0), np.r_[first_weight, np.ones(119)]
    search.set_params(Cs=[0.01, 0.1, 0.3, 1, 3, 1000], cv=3, scoring=lambda *_: 0.0).fit(X, labels, weights)
    assert len(checked) > 12 and all(checked)


@pytest.mark.parametrize("gamma, Cs", [(100, [0.9, 4]), (0.5, [1, 1e6])], ids=["narrow kernel", "distant bound"])
def test_errors_stay_where_a_little_more_weight_mends_them(monkeypatch, gamma, Cs):
    first, start, second = hand_over(monkeypatch, gamma, Cs)
    assert (abs(first) == Cs[0]).any() and not (abs(second) == Cs[1]).any()
    assert_array_equal(start, first)
