"""The decomposition method: select working sets, solve their blocks by SMO, advance, check, and repeat.

A round picks a few variables (a working set), optimises them two at a time (SMO) with the others held fixed, and then
updates the whole gradient. `docs/architecture.md` has the longer story, and a glossary.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from svm_xp.backends import Array, HostArray, to_host
from svm_xp.backends.portable.smo import Blocks
from svm_xp.gram.factory import full_matrix_if_due
from svm_xp.solver import shrinking
from svm_xp.solver.iterate import Iterate
from svm_xp.solver.kkt import Slopes, Variables
from svm_xp.solver.limits import Limits
from svm_xp.solver.progress import Progress
from svm_xp.solver.schedule import Schedule, Shape
from svm_xp.solver.step_lengths import step_lengths
from svm_xp.solver.verification import reachable_gap
from svm_xp.solver.working_set import Selector, WorkingSets

# A block is solved until its gap is this share of the problem's, since the gradient outside it is about to change.
# A batch's steps run in parallel, so it takes more of them to save rounds.
BLOCK_REDUCTION, BLOCK_REDUCTION_IN_BATCH = 0.1, 0.03
GOAL_MARGIN = 0.8  # Aiming a little under the goal saves the round that would find it just missed.
MAX_STEPS_PER_VARIABLE = 25  # Bounds the time between two looks at the clock and at Ctrl-C.


class Moves(NamedTuple):
    """What SMO made of a round's working sets. All but `beta` is on the host, where it arrives in one read."""

    beta: Array
    positions: HostArray
    changes: HostArray
    gap_before: HostArray
    n_violators: HostArray
    n_free: HostArray
    steps: HostArray
    kept: float = 1.0  # The share of their gains that several sets keep together.


def descend(iterate: Iterate, progress: Progress, problems: HostArray, limits: Limits) -> None:
    """Take rounds until each of these problems reaches its goal, stands still or uses up its allowance."""
    selector, schedule = Selector(iterate), Schedule(iterate.gram.index, len(iterate.views))
    progress.start_descent(problems)
    while (problems := _unfinished(iterate, progress, problems, limits)).size:
        shape = schedule.next_shape(iterate.gram, progress.steps_left()[problems])
        sets = selector.select(problems, shape)
        moves = _solve_blocks(iterate, progress, problems, sets, shape)
        if shape.n_sets > 1:
            moves = _shorten(iterate, problems, sets, shape, moves)
        iterate.advance(problems, sets.positions, moves.beta, moves.positions, moves.changes)

        selector.remember(problems, sets, moves.beta)
        schedule.record(shape, moves.n_violators, moves.n_free, moves.steps, moves.kept)
        progress.record(problems, shape, moves.gap_before, moves.steps, moves.changes, iterate.gram)
        _report(iterate, progress, float(moves.gap_before.max()), limits)
        if limits.deadline is None:  # Building the full matrix could overrun max_time.
            iterate.gram = full_matrix_if_due(iterate.gram, int(moves.n_violators.sum()))
        if limits.shrinking and shrinking.is_due(iterate.gram, progress.effort[problems], moves.n_violators):
            _descend_shrunken(iterate, progress, problems, selector, limits)


def _unfinished(iterate: Iterate, progress: Progress, problems: HostArray, limits: Limits) -> HostArray:
    progress.goal = reachable_gap(iterate, progress)
    if progress.may_be_done:  # Otherwise it saves a wait for the device, and comes with the round's moves.
        progress.gap[problems] = iterate.gaps(problems)
    going_on = (progress.gap > progress.goal) & (progress.steps_left() > 0) & ~progress.stood_still
    return problems[going_on[problems] & (not limits.expired())]


def _solve_blocks(iterate: Iterate, progress: Progress, problems: HostArray, sets: WorkingSets, shape: Shape) -> Moves:
    """Build each working set's block of the Gram matrix and run SMO on it, side by side."""
    backend, xp, gram, (n_sets, size, _) = iterate.backend, iterate.backend.xp, iterate.gram, shape
    owners = problems.repeat(n_sets)
    positions, *rest = (
        xp.reshape(a, (-1, size)) for a in (sets.positions, sets.beta, sets.gradient, sets.lower, sets.upper)
    )
    variables = Variables(*rest)

    reduction = BLOCK_REDUCTION if len(problems) == 1 else BLOCK_REDUCTION_IN_BATCH
    if gram.is_whole:  # There is nothing outside it, so it goes as far as its own gradient can be trusted.
        reduction = min(reduction, 1000 * gram.rounding.entry_eps)
    gaps = sets.gap[:, 0] if n_sets == 1 else Slopes.at(variables, iterate.n_groups, xp).gap(xp)
    # A gap far beyond the first, as after a rough warm start, closes in a few steps and says little.
    targets = reduction * xp.minimum(gaps, 2 * progress.first_gap)
    targets = xp.maximum(targets, backend.array(GOAL_MARGIN * progress.goal[owners]))
    max_steps = MAX_STEPS_PER_VARIABLE * max(size, 1000 // len(problems))
    max_steps = backend.array(np.minimum(progress.steps_left()[owners] // n_sets, max_steps))

    def solve(some: slice) -> tuple[Array, Array]:
        blocks = gram.blocks(iterate.views[owners[some]], positions[some, :])
        beta, gradient, lower, upper = (array[some, :] for array in variables)
        gradient = xp.astype(gradient, blocks.dtype, copy=False)
        return backend.smo(
            Blocks(blocks, gradient, beta, lower, upper, targets[some], max_steps[some], iterate.n_groups)
        )

    beta, steps = (xp.reshape(a, (len(problems), -1)) for a in backend.map_in_parts(solve, len(owners), size**2))
    columns = sets.positions, beta - sets.beta, sets.gap, sets.n_violators, sets.n_free, steps
    read = to_host(xp.concat([xp.astype(column, beta.dtype, copy=False) for column in columns], axis=1))
    count = beta.shape[1]
    positions, changes, facts = read[:, :count], read[:, count : 2 * count], read[:, 2 * count :].T
    gap, n_violators, n_free, steps = *facts[:3], facts[3:].sum(axis=0).astype(np.int64)
    return Moves(beta, positions.astype(np.int64), changes, gap, n_violators, n_free, steps)


def _shorten(iterate: Iterate, problems: HostArray, sets: WorkingSets, shape: Shape, moves: Moves) -> Moves:
    """Give each set of the one problem its step length."""
    backend, xp, by_set = iterate.backend, iterate.backend.xp, (shape.n_sets, shape.size)
    changes = moves.changes.reshape(by_set)
    interactions = iterate.gram.interactions(int(iterate.views[problems[0]]), moves.positions.reshape(by_set), changes)
    lengths, kept = step_lengths(np.vecdot(changes, to_host(sets.gradient).reshape(by_set)), interactions)
    shortened = (changes * lengths[:, None]).reshape(1, -1)
    beta = xp.minimum(xp.maximum(sets.beta + backend.array(shortened), sets.lower), sets.upper)
    beta = xp.where(backend.array(lengths.repeat(shape.size) < 1), beta, moves.beta)  # A full step lands exactly.
    return moves._replace(beta=beta, changes=shortened, kept=kept)


def _descend_shrunken(
    iterate: Iterate, progress: Progress, problems: HostArray, selector: Selector, limits: Limits
) -> None:
    """Descend on the variables that matter now, if they are few, then bring the others up to date."""
    if limits.expired() or progress.steps_left()[problems].max() <= 0:
        return
    positions = shrinking.active_positions(iterate, progress, problems, selector)
    if positions is not None:
        inner, own = shrinking.shrunken(iterate, progress, problems, positions)
        report = limits.report and (lambda gap, *_: _report(iterate, progress, gap, limits))
        descend(inner, own, inner.everyone, replace(limits, report=report))
        shrinking.absorb(iterate, progress, problems, positions, inner, own)


def _report(iterate: Iterate, progress: Progress, gap: float, limits: Limits) -> None:
    if limits.report is not None:
        limits.report(gap, progress.n_done, int(iterate.backend.xp.count_nonzero(iterate.beta)))
