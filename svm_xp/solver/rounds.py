"""The decomposition method: improve a working set by pair steps, update the gradient, repeat."""

from dataclasses import replace

import numpy as np

from svm_xp.backends import HostArray
from svm_xp.kernels import Gram
from svm_xp.solver import precision, shrinking
from svm_xp.solver.batch import Batch, Round
from svm_xp.solver.duals import Status
from svm_xp.solver.limits import Limits
from svm_xp.solver.optimality import is_free
from svm_xp.solver.state import State

# Within this factor of its goal, a problem may be done after any round.
NEAR_GOAL = 5
ROUND_SECONDS = 3e-4  # The modelled cost of a round's array calls, charged as effort.
# A smaller working set would call for too many rounds, the more so where free variables outnumber it.
MIN_SHARED_SIZE, CROWDED_SHARED_SIZE = 896, 1400
ROOM_PER_VIOLATOR, SPARE_ROOM = 1.4, 128  # Violators are not spread evenly over the ends.


def descend(state: State, problems: HostArray, gram: Gram, limits: Limits, slack: HostArray | None = None) -> None:
    """Take rounds until each problem reaches its goal, stands still, or uses up its allowance.

    The first round favours the variables of least `slack`.
    """
    batch = Batch(state, problems, gram)
    state.idle[problems] = False
    done: Round | None = None
    may_be_done, shrunk = bool(state.beta.any()), False
    while True:
        if may_be_done:  # Otherwise the gap is left to come with the round's one read.
            state.gap[batch.problems] = batch.gap()
        goal, steps_left = precision.goal(state, gram), state.steps_left(limits)
        batch.keep_only(((state.gap > goal) & (steps_left > 0) & ~state.idle)[batch.problems] & (not limits.expired()))
        if not (problems := batch.problems).size:
            return

        size, crowded = _plan_working_set(state, problems, done, gram)
        hint = slack[problems] if done is None and slack is not None else None
        done = batch.optimise(goal[problems], steps_left[problems], size, hint, by_neighbourhood=crowded)
        batch.update_gradient(done.positions, _record(state, problems, done, gram))
        if limits.deadline is None:  # What the operator does about it takes too long to fit between two looks.
            gram.expect_violators(int(done.violators_before.sum()))

        may_be_done = batch.is_whole or bool((done.gap_before < NEAR_GOAL * goal[problems]).any())
        _report(state, float(done.gap_before.max()), limits)
        inner_size = shrinking.size_that_pays(state.effort[problems], done.violators_before, gram, is_first=not shrunk)
        if limits.shrinking and inner_size and _descend_shrunken(batch, inner_size, limits):
            may_be_done = shrunk = True


def _plan_working_set(state: State, problems: HostArray, last: Round | None, gram: Gram) -> tuple[int, bool]:
    """Its size, and whether to pick it by neighbourhood because the free variables outnumber it.

    Each step scans the whole set, so once few variables violate, it is cut to little more than those.
    """
    size = largest = gram.working_set_size
    if size == gram.n_variables:
        return size, False
    # Problems on the same rows share the cost of a gradient update, but not that of their blocks.
    if len(state.layouts) >= 3 * len(gram.layouts.rows):
        size = min(size, max(size // 16 * 8, MIN_SHARED_SIZE))
    if last is None:
        return size, False
    enough = int(ROOM_PER_VIOLATOR * last.violators_before.max() + SPARE_ROOM) // 8 * 8
    size = min(size, enough)
    if gram.has_neighbourhoods:
        beta, _, lower, upper = state.iterate(problems)
        if np.count_nonzero(is_free(beta, lower, upper)) > len(problems) * size:
            return min(largest, enough, max(size, CROWDED_SHARED_SIZE)), True
    return size, False


def _record(state: State, problems: HostArray, done: Round, gram: Gram) -> HostArray:
    """Bring the host's record up to date, and return the changes to `beta`."""
    places, size = problems[:, None] * gram.n_variables + done.positions, done.positions.shape[1]
    changes = done.beta - state.beta.take(places)
    state.beta.put(places, done.beta)
    state.gap[problems] = done.gap_before
    state.least_gap[problems] = np.minimum(state.least_gap[problems], done.gap_before)
    state.steps[problems] += done.steps
    state.effort[problems] += done.steps + size + int(ROUND_SECONDS / len(problems) / gram.backend.step_seconds(size))
    state.idle[problems] = ~changes.any(axis=1)
    precision.record_changes(state, problems, done.positions, changes, gram)
    if gram.working_set_size < gram.n_variables:
        free = is_free(done.beta, state.duals.lower.take(places), state.duals.upper.take(places))
        gram.expect(state.layouts[problems], done.positions, free)
    return changes


def _descend_shrunken(batch: Batch, max_size: int, limits: Limits) -> bool:
    """Descend on the variables that matter now, if they are few, then bring the rest up to date."""
    state, problems, gram = batch.state, batch.problems, batch.gram
    batch.download(np.arange(len(problems)))
    positions = shrinking.active_positions(state, problems, max_size, gram)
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
