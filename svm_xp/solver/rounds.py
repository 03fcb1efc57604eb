"""The decomposition method: improve a working set by pair steps, update the gradient, repeat."""

from dataclasses import replace

import numpy as np

from svm_xp.backends import HostArray
from svm_xp.backends.smo_rules import can_fall, can_rise
from svm_xp.kernels import Gram
from svm_xp.solver import precision, shrinking
from svm_xp.solver.batch import Batch, Round
from svm_xp.solver.duals import Status
from svm_xp.solver.limits import Limits
from svm_xp.solver.state import State

# Within this factor of its goal, a problem may be done after any round.
NEAR_GOAL = 5


def descend(state: State, problems: HostArray, gram: Gram, limits: Limits) -> None:
    """Take rounds until each problem reaches its goal, stands still, or uses up its allowance."""
    batch = Batch(state, problems, gram)
    state.idle[problems] = False
    may_be_done = bool(state.beta.any())
    while True:
        if may_be_done:  # Otherwise the gap is left to come with the round's one read.
            state.gap[batch.problems] = batch.gap()
        goal, steps_left = precision.goal(state, gram), state.steps_left(limits)
        batch.keep_only(
            ((state.gap > goal) & (steps_left > 0) & ~state.idle)[batch.problems] & (not limits.expired())
        )
        if not (problems := batch.problems).size:
            return

        done = batch.optimise(
            goal[problems], steps_left[problems], by_neighbourhood=_is_crowded(state, problems, gram)
        )
        batch.update_gradient(done.positions, _record(state, problems, done, gram))

        may_be_done = batch.is_whole or bool((done.gap_before < NEAR_GOAL * goal[problems]).any())
        _report(state, float(done.gap_before.max()), limits)
        if limits.shrinking and shrinking.is_due(state.effort[problems], done.violators_before, gram):
            may_be_done |= _descend_shrunken(batch, limits)


def _is_crowded(state: State, problems: HostArray, gram: Gram) -> bool:
    """Whether the free variables outnumber a working set, under a kernel with neighbourhoods."""
    if not gram.has_neighbourhoods or gram.working_set_size == gram.n_variables:
        return False
    beta, _, lower, upper = state.iterate(problems)
    return bool(
        np.count_nonzero(can_rise(beta, upper) & can_fall(beta, lower))
        > len(problems) * gram.working_set_size
    )


def _record(state: State, problems: HostArray, done: Round, gram: Gram) -> HostArray:
    """Bring the host's record up to date, and return the changes to `beta`."""
    places = problems[:, None], done.positions
    changes = done.beta - state.beta[places]
    state.beta[places], state.gap[problems] = done.beta, done.gap_before
    state.least_gap[problems] = np.minimum(state.least_gap[problems], done.gap_before)
    state.steps[problems] += done.steps
    state.effort[problems] += done.steps + gram.working_set_size
    state.idle[problems] = ~changes.any(axis=1)
    precision.record_changes(state, problems, done.positions, changes, gram)
    if gram.working_set_size < gram.n_variables:
        free = can_rise(done.beta, state.duals.upper[places]) & can_fall(done.beta, state.duals.lower[places])
        gram.expect(state.layouts[problems], done.positions, free)
    return changes


def _descend_shrunken(batch: Batch, limits: Limits) -> bool:
    """Descend on the variables that matter now, if they are few, then bring the rest up to date."""
    state, problems, gram = batch.state, batch.problems, batch.gram
    batch.download(np.arange(len(problems)))
    positions = shrinking.active_positions(state, problems, gram)
    if positions is None:
        return False
    inner = shrinking.inner_state(state, problems, positions, gram)
    inner_limits = replace(limits, report=limits.report and (lambda gap, *_: _report(state, gap, limits)))
    descend(inner, np.arange(len(problems)), gram.restricted(positions), inner_limits)
    changes = shrinking.absorb(state, problems, positions, inner, gram)
    batch.upload()
    batch.update_gradient(np.broadcast_to(positions, changes.shape), changes)
    return True


def _report(state: State, gap: float, limits: Limits) -> None:
    if limits.report is not None:
        n_done = np.count_nonzero((state.status != Status.OPEN) | (state.gap <= state.tol))
        limits.report(gap, int(n_done), int(np.count_nonzero(state.beta)))
