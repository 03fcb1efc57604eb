"""The decomposition method: select working sets, solve their blocks by SMO, advance, check, and repeat.

A round picks a few variables (a working set), optimises them two at a time (SMO) with the others held fixed, and then
updates the whole gradient. `docs/architecture.md` has the longer story, and a glossary.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from svm_xp.backends import Array, Backend, DType, HostArray, fusable, to_host
from svm_xp.backends.portable.smo import Blocks
from svm_xp.gram.factory import full_matrix_if_due
from svm_xp.gram.operator import row_dots
from svm_xp.solver import shrinking
from svm_xp.solver.iterate import Iterate, Move, squared_length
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
    """What SMO made of a round's working sets. The host learns of it in one read."""

    beta: Array
    move: Move
    gap_before: HostArray
    n_violators: HostArray
    n_free: HostArray
    steps: HostArray
    moved: HostArray  # Whether any variable changed.
    kept: float = 1.0  # The share of their gains that several sets keep together.


def descend(iterate: Iterate, progress: Progress, problems: HostArray, limits: Limits) -> None:
    """Take rounds until each of these problems reaches its goal, stands still or uses up its allowance."""
    selector, schedule = Selector(iterate), Schedule(iterate.gram, len(iterate.views))
    progress.start_descent(problems)
    while (problems := _unfinished(iterate, progress, problems, limits)).size:
        shape = schedule.next_shape(iterate.gram, progress.steps_left()[problems])
        sets = selector.select(problems, shape)
        beta, steps = _solve_blocks(iterate, progress, problems, sets, shape)
        moves = _combine(iterate, problems, sets, shape, beta, steps)
        iterate.advance(problems, sets.positions, moves.beta, moves.move)

        schedule.record(shape, moves.n_violators, moves.n_free, moves.steps, moves.kept)
        progress.record(problems, shape, moves.gap_before, moves.steps, moves.moved, iterate.gram)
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


def _solve_blocks(
    iterate: Iterate, progress: Progress, problems: HostArray, sets: WorkingSets, shape: Shape
) -> tuple[Array, Array]:
    """Build each working set's block of the Gram matrix and run SMO on them all. Return `beta` and the steps."""
    backend, xp, gram, (n_sets, size, _) = iterate.backend, iterate.backend.xp, iterate.gram, shape
    owners = problems.repeat(n_sets)
    positions, beta, gradient, lower, upper = (
        xp.reshape(a, (-1, size)) for a in (sets.positions, sets.beta, sets.gradient, sets.lower, sets.upper)
    )
    reduction = BLOCK_REDUCTION if len(problems) == 1 else BLOCK_REDUCTION_IN_BATCH
    if gram.is_whole:  # There is nothing outside it, so it goes as far as its own gradient can be trusted.
        reduction = min(reduction, 1000 * gram.rounding.entry_eps)
    max_steps = np.minimum(
        progress.steps_left()[owners] // n_sets, MAX_STEPS_PER_VARIABLE * max(size, 1000 // len(problems))
    )
    gradient, targets, max_steps = _prepared(
        backend,
        Variables(beta, gradient, lower, upper),
        sets.gap if n_sets == 1 else None,
        (progress.goal[owners], max_steps, reduction, 2 * progress.first_gap),
        n_groups=iterate.n_groups,
        dtype=gram.points.dtype,
    )

    def solve(some: slice) -> tuple[Array, Array]:
        blocks = gram.blocks(iterate.views[owners[some]], positions[some, :])
        own = gradient[some, :], beta[some, :], lower[some, :], upper[some, :], targets[some], max_steps[some]
        return backend.smo(Blocks(blocks, *own, iterate.n_groups))

    new_beta, steps = backend.map_in_parts(solve, len(owners), -(-(size**2) // backend.tiles_of_blocks))
    return xp.reshape(new_beta, (len(problems), -1)), xp.reshape(steps, (len(problems), -1))


@fusable
def _prepared(
    backend: Backend, variables: Variables, gaps: Array, limits: tuple[Any, ...], *, n_groups: int, dtype: DType
) -> tuple[Array, Array, Array]:
    """For each working set: its gradient in the entries' precision, the gap to solve it to, and its most steps."""
    xp, (goals, max_steps, reduction, largest_gap) = backend.xp, limits
    goals, gaps = backend.array(goals), Slopes.at(variables, n_groups, xp).gap(xp) if gaps is None else gaps[:, 0]
    # A gap far beyond the first, as after a rough warm start, closes in a few steps and says little.
    targets = xp.maximum(reduction * xp.minimum(gaps, largest_gap), GOAL_MARGIN * goals)
    max_steps = xp.where(gaps > goals, backend.array(max_steps), 0)
    return xp.astype(variables.gradient, dtype, copy=False), targets, max_steps


def _combine(
    iterate: Iterate, problems: HostArray, sets: WorkingSets, shape: Shape, beta: Array, steps: Array
) -> Moves:
    """Read what the sets did. If one problem has several, give each its step length."""
    backend, xp, gram, views = iterate.backend, iterate.backend.xp, iterate.gram, iterate.views[problems]
    changes, report = _report_of_round(backend, views, gram.noise, sets, beta, steps, with_changes=gram.reads_changes)
    coupling = []
    if shape.n_sets > 1:
        positions, by_set, gradient = (xp.reshape(a, shape[:2]) for a in (sets.positions, changes, sets.gradient))
        slopes = row_dots(backend, np.arange(shape.n_sets), by_set, gradient)
        coupling = [slopes, gram.interactions(int(views[0]), positions, by_set)]
    report, *coupling = backend.read(report, *coupling)

    gap, length, n_violators, n_free, steps, moved = report[:, :6].T
    positions, kept = sets.positions, 1.0
    if gram.reads_changes:
        positions, changes = report[:, 6 : 6 + beta.shape[1]].astype(np.int64), report[:, 6 + beta.shape[1] :]
    if shape.n_sets > 1:
        lengths, kept = step_lengths(*coupling)
        if lengths.min() < 1:
            arrays = (xp.reshape(a, shape[:2]) for a in (sets.beta, beta, sets.lower, sets.upper))
            beta, changes = (xp.reshape(a, (1, -1)) for a in _shortened(backend, lengths, *arrays))
            changes = to_host(changes) if gram.reads_changes else changes
    return Moves(
        beta, Move(positions, changes, length), gap, n_violators, n_free, steps.astype(np.int64), moved > 0, kept
    )


@fusable
def _report_of_round(
    backend: Backend,
    views: HostArray,
    noise: Array,
    sets: WorkingSets,
    beta: Array,
    steps: Array,
    *,
    with_changes: bool,
) -> tuple[Array, Array]:
    """The changes, and all that the host must know as one array."""
    xp, changes = backend.xp, beta - sets.beta
    length = squared_length(backend, views, noise, sets.positions, changes)[:, None]
    counts = xp.sum(steps, axis=1, keepdims=True), xp.any(changes != 0, axis=1, keepdims=True)
    columns = sets.gap, length, sets.n_violators, sets.n_free, *counts, *(sets.positions, changes) * with_changes
    return changes, xp.concat([xp.astype(column, beta.dtype, copy=False) for column in columns], axis=1)


@fusable
def _shortened(
    backend: Backend, lengths: HostArray, start: Array, end: Array, lower: Array, upper: Array
) -> tuple[Array, Array]:
    """`beta` and its changes, when each set goes only a share of its way. A full step lands exactly."""
    xp, lengths = backend.xp, backend.array(lengths)[:, None]
    beta = xp.where(lengths < 1, xp.minimum(xp.maximum(start + lengths * (end - start), lower), upper), end)
    return beta, beta - start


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
