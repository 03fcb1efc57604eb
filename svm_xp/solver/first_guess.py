"""A start for the duals in which zero is infeasible: the nu forms.

Their start must put a share `nu` of the variables at a bound, and each wrong choice costs two
kernel rows: one to bring it in, one to take it out. A sample's solution tells the likely ones.
"""

from dataclasses import replace

import numpy as np

from svm_xp.backends import HostArray, to_host
from svm_xp.backends.smo_rules import in_group
from svm_xp.kernels import Gram
from svm_xp.solver.duals import Duals
from svm_xp.solver.limits import Limits
from svm_xp.solver.rounds import descend
from svm_xp.solver.state import State

SAMPLE_STRIDE = 8
MIN_VARIABLES = 4000
SAMPLE_TOL = 0.01
SAMPLE_EFFORT = 5  # For each variable of the sample.


def first_guess(duals: Duals, layouts: HostArray, gram: Gram, limits: Limits) -> HostArray:
    zeros = np.zeros_like(duals.linear)
    if len(gram.layouts.rows) > 1 or gram.n_variables < MIN_VARIABLES or limits.max_steps < gram.n_variables:
        return duals.nearest_feasible(zeros)
    positions = np.arange(0, gram.n_variables, SAMPLE_STRIDE)
    beta = _solve_sample(_sample(duals, positions), layouts, gram.restricted(positions), limits)
    gradient = duals.linear - to_host(gram.product(layouts, np.broadcast_to(positions, beta.shape), beta))

    # Fill first the variables that the sample's model would push furthest from zero.
    order = np.argsort(np.where(duals.upper > 0, -gradient, gradient), axis=1)
    ordered = Duals(*(np.take_along_axis(array, order, axis=1) for array in duals[:3]), duals.sums)
    return np.take_along_axis(ordered.nearest_feasible(zeros), np.argsort(order, axis=1), axis=1)


def _sample(duals: Duals, positions: HostArray) -> Duals:
    """The dual on some variables, whose sums shrink with their room."""
    members = np.array([in_group(duals.upper, group, duals.n_groups) for group in range(duals.n_groups)])
    room = members * (duals.upper - duals.lower)
    share = np.nan_to_num(room[:, :, positions].sum(axis=2) / room.sum(axis=2)).T
    return Duals(*(np.ascontiguousarray(array[:, positions]) for array in duals[:3]), duals.sums * share)


def _solve_sample(duals: Duals, layouts: HostArray, gram: Gram, limits: Limits) -> HostArray:
    problems = np.arange(len(layouts))
    state = State(
        duals, layouts, duals.nearest_feasible(np.zeros_like(duals.linear)), np.full(len(layouts), SAMPLE_TOL)
    )
    state.allowance[:] = SAMPLE_EFFORT * gram.n_variables
    state.restart_gradient(problems, gram, limits)
    descend(state, problems, gram, replace(limits, report=None))
    return state.beta
