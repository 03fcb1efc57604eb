"""Start a dual from the solution of a similar one, as on a path of rising C."""

import numpy as np

from svm_xp.backends import HostArray
from svm_xp.solver.duals import Duals, Solution
from svm_xp.solver.kkt import is_free

# Variables follow their bounds if they look set to go this share of the way. The estimate runs low.
FOLLOW_FROM_SHARE = 0.25


def carry_over(solution: Solution, solved: Duals, duals: Duals) -> HostArray:
    """A guess at the optimum of `duals`, which are on the same variables as those `solved`, each with one sum.

    A variable at its far bound is a row that the model gets wrong. Under a narrow kernel a little more weight mends
    that, so it stays where it is. Under a wide kernel the row remains an error, so it follows its bound.
    """
    beta, far_bound = solution.beta, duals.lower + duals.upper
    bounded = (beta != 0) & ~is_free(beta, solved.lower, solved.upper)
    slack = np.abs(solution.gradient + (duals.linear - solved.linear) - solution.biases)
    # They would move by about their slack over the curvature, for which that along `beta` stands in.
    curvature = np.vecdot(beta, solved.linear - solution.gradient) / np.vecdot(beta, beta)
    room = np.vecdot(np.abs(far_bound) - np.abs(beta), bounded)
    follows = np.vecdot(slack, bounded) > FOLLOW_FROM_SHARE * room * curvature
    return np.where(bounded & follows[:, None], far_bound, beta)
