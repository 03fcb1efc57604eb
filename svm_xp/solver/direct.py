"""A small problem needs no rounds: SMO runs on its whole Gram matrix, and one product checks the answer.

This is the method of the textbooks. The rest of the solver is for matrices too large to hold in full precision, and
for problems that this leaves open.
"""

import numpy as np

from svm_xp.backends import HostArray
from svm_xp.backends.portable.smo import Blocks
from svm_xp.gram import Gram
from svm_xp.kernels.rounding import SAFETY
from svm_xp.solver.duals import Duals, Solution, Status
from svm_xp.solver.kkt import Slopes, Variables, final_biases
from svm_xp.solver.limits import Limits
from svm_xp.solver.stopping import SMALL_SCALE, scale_of_biases
from svm_xp.solver.subproblems import GOAL_MARGIN, MAX_STEPS_PER_VARIABLE


def can_solve_directly(gram: Gram, n_problems: int) -> bool:
    """Whether all the matrices are in full precision, and fit in one tile on the host."""
    fits = gram.is_whole and n_problems * gram.n_variables**2 <= gram.backend.tile_entries
    return fits and gram.is_precise and gram.backend.xp is np


def solve_directly(
    duals: Duals, views: HostArray, beta: HostArray, tol: HostArray, gram: Gram, limits: Limits
) -> Solution:
    """From the feasible `beta`. A problem is left open unless it meets its `tol` beyond doubt."""
    linear, lower, upper, sums = duals
    K = gram.blocks(views, None)
    max_steps = np.full(len(views), min(limits.max_steps, MAX_STEPS_PER_VARIABLE * gram.n_variables))
    gradient = linear - (K @ beta[..., None])[..., 0]
    beta, steps = gram.backend.smo(
        Blocks(K, gradient, beta, lower, upper, GOAL_MARGIN * tol, max_steps, duals.n_groups)
    )

    gradient = linear - (K @ beta[..., None])[..., 0]
    variables, noise = Variables(beta, gradient, lower, upper), gram.noise[views]
    gap = Slopes.at(variables, duals.n_groups, np).gap(np)
    # The worst case, in which all the rounding errors of a sum have one sign.
    bounds = SAFETY * gram.rounding.entry_eps * (noise * np.vecdot(np.abs(beta), noise)[:, None] + np.abs(gradient))
    worst_gap = gap + 2 * bounds.max(axis=1)
    biases = final_biases(variables, sums, worst_gap <= tol)
    if not linear.any():  # Leave open those that `Stopping` would give a tighter tol.
        tol = tol * np.minimum(scale_of_biases(biases.T) / SMALL_SCALE, 1)
    status = np.where(worst_gap <= tol, Status.CONVERGED.value, Status.OPEN.value)
    return Solution(beta, gradient, bounds, biases, gap, worst_gap, steps, status)
