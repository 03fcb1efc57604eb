"""Start a dual from the solution of a similar one, as on a path of rising C."""

from typing import NamedTuple

import numpy as np

from svm_xp.backends import HostArray
from svm_xp.solver.duals import Duals, Solution
from svm_xp.solver.optimality import is_free
from svm_xp.solver.state import Landmark

# Variables follow their bounds if they look set to go this share of the way. The estimate runs low.
FOLLOW_FROM_SHARE = 0.25
# A gradient is handed on while its error is under this share of tol. Beyond, checking it costs more than a new one.
INHERITED_ERROR = 0.25


class Start(NamedTuple):
    """A guess at the optimum. It need not be feasible."""

    beta: HostArray
    slack: HostArray | None = None  # Each gradient's expected distance from the level: the least will move.
    landmark: Landmark | None = None  # It differs from `beta` in few variables.


def carry_over(solution: Solution, solved: Duals, duals: Duals, tol: float) -> Start:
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
    moved = bounded & follows[:, None]
    start = Start(np.where(moved, far_bound, beta), np.where(far_bound != 0, slack, np.inf) if moved.any() else None)

    # The gradient is linear in beta. Scaled with the bounds, the old one leaves only the free variables to correct.
    ratio = np.abs(far_bound).max() / np.abs(solved.lower + solved.upper).max()
    scale = np.where(follows, ratio, 1.0)[:, None]
    error = scale * solution.error
    if not error.max() < INHERITED_ERROR * tol:
        return start
    scaled, gradient = scale * beta, duals.linear - scale * (solved.linear - solution.gradient)
    arrived = np.abs(scaled - far_bound) <= 1e-15 * np.abs(far_bound)  # But for rounding.
    return start._replace(landmark=Landmark(np.where(arrived, far_bound, scaled), gradient, error))
