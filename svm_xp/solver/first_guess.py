"""Find a good start by solving a small part of the dual roughly, where rounds are cheap."""

from dataclasses import replace

import numpy as np

from svm_xp.backends import HostArray, to_host
from svm_xp.backends.smo_rules import in_group
from svm_xp.kernels import Gram
from svm_xp.solver.duals import Duals
from svm_xp.solver.limits import Limits
from svm_xp.solver.rounds import descend
from svm_xp.solver.state import State

MIN_VARIABLES = 4000
PART = 8  # The whole is at least this many times as large.
ROUGH_TOL = 0.05
ROUGH_EFFORT = 5  # For each variable of the part.


def first_guess(duals: Duals, layouts: HostArray, start: HostArray | None, gram: Gram, limits: Limits) -> HostArray:
    """A feasible `beta`. Its pair steps are not counted, so none are taken under a limit on them."""
    if start is None and not duals.sums.any():
        return np.zeros_like(duals.linear)
    is_large = gram.n_variables >= MIN_VARIABLES and gram.n_variables > gram.working_set_size
    if not is_large or len(gram.layouts.rows) > 1 or limits.max_steps < ROUGH_EFFORT * gram.n_variables:
        return duals.nearest_feasible(np.zeros_like(duals.linear) if start is None else start)
    if start is None:
        return _from_a_sample(duals, layouts, gram, limits)
    # After new bounds or a new kernel, a start is a wild function, which its own support vectors can mostly calm.
    beta = duals.nearest_feasible(start)
    support = np.flatnonzero(beta.any(axis=0))
    if 2 <= len(support) * PART <= gram.n_variables:
        beta[:, support] = _solve_roughly(
            _part(duals, support), layouts, beta[:, support], gram.restricted(support), limits
        )
    return beta


def _from_a_sample(duals: Duals, layouts: HostArray, gram: Gram, limits: Limits) -> HostArray:
    """For the nu forms, whose start must put a share `nu` of the variables at a bound.

    Each wrong choice costs two kernel rows: one to bring it in, and one to take it out.
    """
    positions = np.arange(0, gram.n_variables, PART)
    groups = np.array([in_group(duals.upper, group, duals.n_groups) for group in range(duals.n_groups)])
    room = groups * (duals.upper - duals.lower)
    share = np.nan_to_num(room[:, :, positions].sum(axis=2) / room.sum(axis=2)).T
    sample = _part(duals, positions)._replace(sums=duals.sums * share)
    beta = sample.nearest_feasible(np.zeros_like(sample.linear))
    beta = _solve_roughly(sample, layouts, beta, gram.restricted(positions), limits)
    gradient = duals.linear - to_host(gram.product(layouts, np.broadcast_to(positions, beta.shape), beta))

    # Fill first the variables that the sample's model would push furthest from zero.
    order = np.argsort(np.where(duals.upper > 0, -gradient, gradient), axis=1)
    ordered = duals.rearranged(lambda array: np.take_along_axis(array, order, axis=1))
    return np.take_along_axis(ordered.nearest_feasible(np.zeros_like(gradient)), np.argsort(order, axis=1), axis=1)


def _part(duals: Duals, positions: HostArray) -> Duals:
    return duals.rearranged(lambda array: array.take(positions, axis=1))


def _solve_roughly(duals: Duals, layouts: HostArray, beta: HostArray, gram: Gram, limits: Limits) -> HostArray:
    problems = np.arange(len(layouts))
    state = State(duals, layouts, np.ascontiguousarray(beta), np.full(len(layouts), ROUGH_TOL))
    state.allowance[:] = ROUGH_EFFORT * gram.n_variables
    state.restart_gradient(problems, gram, limits)
    descend(state, problems, gram, replace(limits, report=None))
    return state.beta
