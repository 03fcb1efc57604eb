"""Start a dual from the solution of a similar one, as on a path of rising C."""

from typing import NamedTuple

import numpy as np

from svm_xp.backends import HostArray
from svm_xp.solver.duals import Duals, Solution
from svm_xp.solver.optimality import is_free


class Start(NamedTuple):
    """A guess at the optimum. It need not be feasible."""

    beta: HostArray
    slack: HostArray | None = None  # Each gradient's expected distance from the level: the least will move.


def carry_over(solution: Solution, solved: Duals, duals: Duals) -> Start:
    """For `duals` on the same variables as those `solved`, each with one sum.

    A variable at its far bound is an error of the model. Where errors are common, it most likely remains
    one, so it follows the bound. That makes the function wild, and violators then say little about who
    should move: the variables that were near the margin do.
    """
    beta = solution.beta
    free = is_free(beta, solved.lower, solved.upper)
    bounded = (beta != 0) & ~free
    follows = free.sum(axis=1, keepdims=True) < bounded.sum(axis=1, keepdims=True)
    slack = np.abs(solution.gradient + (duals.linear - solved.linear) - solution.levels)
    slack[duals.lower == duals.upper] = np.inf
    return Start(np.where(bounded & follows, duals.lower + duals.upper, beta), slack if follows.any() else None)
