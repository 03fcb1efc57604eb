"""The decomposition method: improve a working set by pair steps, update the gradient, repeat."""

from typing import NamedTuple

import numpy as np

from svm_xp.backends import Array, HostArray, to_host
from svm_xp.backends.array_steps import Blocks
from svm_xp.backends.smo_rules import can_fall, can_rise, in_group
from svm_xp.kernels import Gram
from svm_xp.kernels.points import spans
from svm_xp.solver import precision, shrinking
from svm_xp.solver.duals import Status
from svm_xp.solver.limits import Limits
from svm_xp.solver.optimality import Iterate, kkt_gap, steepest
from svm_xp.solver.state import State
from svm_xp.solver.working_set import Kept, Lottery, violations, select_working_set

# A block is solved until its gap is this share of the problem's: the rest is about to change.
BLOCK_REDUCTION = [0.1]
# Aiming a little under the goal saves the round that would find it just missed.
GOAL_MARGIN = 0.8
# Bounds the time between two looks at the clock and at Ctrl-C.
MAX_STEPS_PER_VARIABLE = 50


class Round(NamedTuple):
    """What a round did: all that the host reads of it."""

    positions: HostArray
    beta: HostArray
    gap_before: HostArray
    n_violators: HostArray  # Also before the round.
    steps: HostArray


def descend(state: State, problems: HostArray, gram: Gram, limits: Limits) -> None:
    """Take rounds until each problem reaches its goal, stands still, or uses up its allowance."""
    batch = Batch(state, problems, gram)
    state.idle[problems] = False
    near_goal = True
    while True:
        if near_goal:  # Otherwise the gap is left to come with the round's one read.
            state.gap[batch.problems] = batch.gap()
        batch.keep_only(_goes_on(state, batch.problems, gram, limits))
        if not batch.problems.size:
            return
        goal = precision.goal(state, batch.problems, gram)
        done = batch.optimise_working_sets(goal, _steps_left(state, batch.problems, limits))
        changes = _record(state, batch.problems, done, gram)
        batch.subtract(gram.product(state.layouts[batch.problems], done.positions, changes))
        if limits.shrinking and shrinking.is_due(done.n_violators, gram, batch.problems):
            batch.shrink(limits)
            near_goal = True
            continue
        near_goal = batch.is_whole or bool((done.gap_before < 5 * goal).any())
        if limits.report is not None:
            n_done = int(np.count_nonzero((state.status != Status.OPEN) | (state.gap <= state.tol)))
            limits.report(float(done.gap_before.max()), n_done, int(np.count_nonzero(state.beta)))


def _steps_left(state: State, problems: HostArray, limits: Limits) -> HostArray:
    return np.minimum(limits.max_steps - state.steps, state.allowance - state.effort)[problems]


def _goes_on(state: State, problems: HostArray, gram: Gram, limits: Limits) -> HostArray:
    unsolved = state.gap[problems] > precision.goal(state, problems, gram)
    return (
        unsolved & ~state.idle[problems] & (_steps_left(state, problems, limits) > 0) & (not limits.expired())
    )


def _record(state: State, problems: HostArray, done: Round, gram: Gram) -> HostArray:
    """Bring the host's record up to date, and return the changes to `beta`."""
    changes = done.beta - state.beta[problems[:, None], done.positions]
    state.beta[problems[:, None], done.positions] = done.beta
    state.gap[problems] = done.gap_before
    state.least_gap[problems] = np.minimum(state.least_gap[problems], done.gap_before)
    state.steps[problems] += done.steps
    state.effort[problems] += done.steps + gram.working_set_size
    state.idle[problems] = ~changes.any(axis=1)
    places = problems[:, None], done.positions
    free = (state.duals.lower[places] < done.beta) & (done.beta < state.duals.upper[places])
    gram.expect(state.layouts[problems], done.positions, free)
    precision.record_changes(state, problems, done.positions, changes, gram)
    return changes


class Batch:
    """The problems that are still descending, on the device."""

    def __init__(self, state: State, problems: HostArray, gram: Gram) -> None:
        self.state, self.problems, self.gram, self.backend = state, problems, gram, gram.backend
        self.iterate = Iterate(*(self.backend.array(array.copy()) for array in state.iterate(problems)))
        self.is_whole = gram.working_set_size == gram.n_variables
        self.n_groups = state.duals.n_groups
        self.kept: Kept | None = None
        self.lottery = None if self.is_whole else Lottery(gram.n_variables, self.backend)

    def gap(self) -> HostArray:
        backend, xp = self.backend, self.backend.xp

        def gap_of(part: slice) -> Array:
            return kkt_gap(steepest(self._part(part).ends(self.n_groups, xp), xp), xp)

        return to_host(xp.concat(backend.map(gap_of, self._parts(0))))

    def subtract(self, product: Array) -> None:
        self.iterate.gradient[...] -= product

    def shrink(self, limits: Limits) -> None:
        """Descend for a while on the variables that matter now, then bring the others up to date."""
        state, problems, gram = self.state, self.problems, self.gram
        state.gradient[problems] = to_host(self.iterate.gradient)
        while (part := shrinking.shrunken(state, problems, gram)) is not None:
            positions, inner, inner_gram = part
            descend(inner, np.arange(len(problems)), inner_gram, limits)
            del part, inner_gram
            changes = shrinking.absorb(state, problems, positions, inner, gram)
            state.gradient[problems] -= to_host(gram.product(state.layouts[problems], np.broadcast_to(positions, changes.shape), changes))
            if not shrinking.S["again"] or not changes.any() or not (_steps_left(state, problems, limits) > 0).all() or limits.expired():
                break
        self.iterate = Iterate(*(self.backend.array(array.copy()) for array in state.iterate(problems)))

    def keep_only(self, going_on: HostArray) -> None:
        """Hand the others' gradients back to the host."""
        if going_on.all():
            return
        take, staying = self.backend.take, np.flatnonzero(going_on)
        leaving = np.flatnonzero(~going_on)
        self.state.gradient[self.problems[leaving]] = to_host(take(self.iterate.gradient, leaving))
        self.problems = self.problems[staying]
        if staying.size:
            self.iterate = Iterate(*(take(array, staying) for array in self.iterate))
            self.kept = self.kept and Kept(*(take(array, staying) for array in self.kept))

    def optimise_working_sets(self, goal: HostArray, steps_left: HostArray) -> Round:
        backend, xp, size = self.backend, self.backend.xp, self.gram.working_set_size
        self.luck = self.lottery and self.lottery.draw()
        target = backend.array(GOAL_MARGIN * goal)
        max_steps = backend.array(np.minimum(steps_left, MAX_STEPS_PER_VARIABLE * size))
        parts = backend.map(
            lambda part: self._optimise(part, target[part], max_steps[part]), self._parts(size)
        )
        positions, beta, claims, gap, violators, steps = (
            parts[0] if len(parts) == 1 else map(xp.concat, zip(*parts, strict=True))
        )

        all_beta = (
            beta if self.is_whole else backend.put(self.iterate.beta, backend.each_row(beta), positions, beta)
        )
        self.iterate, self.kept = self.iterate._replace(beta=all_beta), Kept(positions, claims)
        columns = xp.astype(positions, beta.dtype), beta, gap[:, None], xp.astype(violators, beta.dtype)[:, None], xp.astype(steps, beta.dtype)[:, None]
        read = to_host(xp.concat(columns, axis=1)).astype(np.float64, copy=False)
        return Round(
            read[:, :size].astype(np.int64), read[:, size:-3], read[:, -3], read[:, -2], read[:, -1].astype(np.int64)
        )

    def _optimise(self, part: slice, target: Array, max_steps: Array) -> tuple[Array, ...]:
        """Select, build and solve the blocks of some problems, while they are in one core's cache."""
        backend, xp, gram = self.backend, self.backend.xp, self.gram
        iterate = self._part(part)
        ends = iterate.ends(self.n_groups, xp)
        slopes = steepest(ends, xp)
        gap = kkt_gap(slopes, xp)
        each = backend.each_row(gap)
        if self.is_whole:
            positions = 0 * each + xp.arange(gram.n_variables, device=backend.device)
            reduction = 1000 * gram.eps  # As far as the block's own gradient can be trusted.
        else:
            kept = self.kept and Kept(*(array[part, :] for array in self.kept))
            ends = violations(iterate, ends, slopes, kept, backend)
            violators = sum(xp.count_nonzero(end > 0, axis=1) for end in ends) if len(gram.layouts.rows) == 1 else gap
            positions, fresh = select_working_set(ends, kept, gram.working_set_size, self.luck, backend)
            iterate = Iterate(*(array[each, positions] for array in iterate))
            reduction = BLOCK_REDUCTION[0]
        beta, gradient, lower, upper = iterate

        # Only differences within a group matter. Measured from its top, they keep their digits.
        tops = [xp.where(xp.isfinite(top), top, 0.0)[:, None] for top in slopes[::2]]
        gradient = gradient - (tops[0] if len(tops) == 1 else xp.where(in_group(upper, 0, 2), *tops))
        block = gram.block(self.state.layouts[self.problems[part]], positions)
        gradient, target = xp.astype(gradient, block.dtype, copy=False), xp.maximum(target, reduction * gap)
        beta, steps = backend.pair_steps(
            Blocks(block, gradient, beta, lower, upper, target, max_steps, self.n_groups)
        )
        if self.is_whole:
            return positions, beta, beta, gap, steps, steps
        free = can_rise(beta, upper) & can_fall(beta, lower)
        claims = xp.astype(free, xp.int32) + xp.astype(free & fresh, xp.int32)
        return positions, beta, claims, gap, violators, steps

    def _part(self, part: slice) -> Iterate:
        return Iterate(*(array[part, :] for array in self.iterate))

    def _parts(self, block_size: int) -> list[slice]:
        """Groups of problems that make a tile's worth of work. Small jobs are not worth a thread."""
        entries = block_size**2 + 8 * self.gram.n_variables
        shared = self.backend.n_threads if entries * len(self.problems) > 200_000 else 1
        return spans(len(self.problems), self.backend.tile_entries // entries, shared)
