"""Start a dual from the solution of a similar one, as on a path of rising C."""

from typing import NamedTuple

import numpy as np

from svm_xp.backends import HostArray
from svm_xp.solver.duals import Duals, Solution
from svm_xp.solver.optimality import is_free

# Variables follow their bounds if they look set to go this share of the way. The estimate runs low.
FOLLOW_FROM_SHARE = 0.25


class Start(NamedTuple):
    """A guess at the optimum. It need not be feasible."""

    beta: HostArray
    slack: HostArray | None = None  # Each gradient's expected distance from the level: the least will move.


def carry_over(solution: Solution, solved: Duals, duals: Duals) -> Start:
    """For `duals` on the same variables as those `solved`, each with one sum.

    A variable at its far bound is an error of the model. Under a narrow kernel a little more weight mends it,
    so it stays where it is. Under a wide one it remains an error, so it follows its bound. That makes the
    function wild, and violators then say less about who should move than the old distances from the margin do.
    """
    beta, far_bound = solution.beta, duals.lower + duals.upper
    bounded = (beta != 0) & ~is_free(beta, solved.lower, solved.upper)
    slack = np.abs(solution.gradient + (duals.linear - solved.linear) - solution.levels)
    # They would move by about their slack over the curvature, for which that along `beta` stands in.
    curvature = np.vecdot(beta, solved.linear - solution.gradient) / np.vecdot(beta, beta)
    room = np.vecdot(np.abs(far_bound) - np.abs(beta), bounded)
    follows = np.vecdot(slack, bounded) > FOLLOW_FROM_SHARE * room * curvature
    if not follows.any():
        return Start(beta)
    return Start(np.where(bounded & follows[:, None], far_bound, beta), np.where(far_bound != 0, slack, np.inf))
