"""The decomposition method: select working sets, solve their blocks by SMO, advance, check, and repeat.

A round picks a few variables (a working set), optimises them two at a time (SMO) with the others held fixed, and then
updates the whole gradient. `docs/architecture.md` has the longer story, and a glossary.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from svm_xp.backends import Array, Backend, DType, HostArray, fusable
from svm_xp.backends.portable.smo import Blocks
from svm_xp.gram.factory import restricted
from svm_xp.solver import shrinking
from svm_xp.solver.duals import Duals
from svm_xp.solver.iterate import Iterate
from svm_xp.solver.kkt import Slopes, Variables
from svm_xp.solver.limits import Limits
from svm_xp.solver.moves import combine
from svm_xp.solver.progress import Progress
from svm_xp.solver.schedule import Schedule, Shape
from svm_xp.solver.verification import reachable_gap
from svm_xp.solver.working_set import Selector, WorkingSets, selector_for

# A block is solved until its gap is this share of the problem's, since the gradient outside it is about to change.
# A batch's steps run in parallel, so it takes more of them to save rounds.
BLOCK_REDUCTION, BLOCK_REDUCTION_IN_BATCH = 0.1, 0.03
GOAL_MARGIN = 0.8  # Aiming a little under the goal saves the round that would find it just missed.
MAX_STEPS_PER_VARIABLE = 25  # Bounds the time between two looks at the clock and at Ctrl-C.
POOL_EFFORT = 10  # The most for each variable of a pool.


class Aims(NamedTuple):
    """How far the working sets of a round are to be solved."""

    goals: HostArray
    max_steps: HostArray
    reduction: float
    # A gap far beyond the first, as after a rough warm start, closes in a few steps and says little.
    largest_gap: float


def descend(iterate: Iterate, progress: Progress, problems: HostArray, limits: Limits) -> None:
    """Take rounds until each of these problems reaches its goal, stands still or uses up its allowance."""
    selector, schedule = selector_for(iterate), Schedule(iterate.gram, len(iterate.views))
    progress.start_descent(problems)
    while (problems := _unfinished(iterate, progress, problems, limits)).size:
        shape = schedule.next_shape(iterate.gram, progress.steps_left()[problems])
        sets = selector.select(problems, shape)
        beta, steps = _solve_sets(iterate, progress, problems, sets, shape)
        moves = combine(iterate, problems, sets, shape, beta, steps)
        iterate.advance(problems, sets.positions, moves.beta, moves.move)

        report = moves.report
        schedule.record(shape, report.n_violators, report.n_free, report.steps, moves.kept)
        progress.record(problems, shape, report, iterate.gram)
        _tell_watcher(iterate, progress, float(report.gap.max()), limits)
        if limits.deadline is None:  # Building the full matrix could overrun max_time.
            iterate.take_full_matrix_if_due(int(report.n_violators.sum()), limits)
        if limits.shrinking and shrinking.is_due(iterate.gram, progress, problems, report.n_violators):
            _descend_shrunken(iterate, progress, problems, selector, limits)


def _unfinished(iterate: Iterate, progress: Progress, problems: HostArray, limits: Limits) -> HostArray:
    progress.goal = reachable_gap(iterate, progress)
    if progress.may_be_done:  # Otherwise the gap from before the last round will do, which saves a pass and a wait.
        progress.gap[problems] = iterate.gaps(problems)
    going_on = (progress.gap > progress.goal) & (progress.steps_left() > 0) & ~progress.stood_still
    return problems[going_on[problems] & (not limits.expired())]


def _solve_sets(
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
    most_steps = MAX_STEPS_PER_VARIABLE * max(size, 1000 // len(problems))
    max_steps = np.minimum(progress.steps_left()[owners] // n_sets, most_steps)
    aims = Aims(progress.goal[owners], max_steps, reduction, largest_gap=2 * progress.first_gap)
    variables, gaps = Variables(beta, gradient, lower, upper), sets.gap if n_sets == 1 else None
    gradient, targets, max_steps = _prepared(
        backend, variables, gaps, aims, n_groups=iterate.n_groups, dtype=gram.points.dtype
    )
    if n_sets == 1 and size > gram.plan.set_size and len(problems) == 1 and gram.plan.pool_size:
        return _solve_pool(iterate, progress, problems, sets, float(targets[0]), int(max_steps[0]))

    def solve(some: slice) -> tuple[Array, Array]:
        blocks = gram.blocks(iterate.views[owners[some]], positions[some, :])
        own = gradient[some, :], beta[some, :], lower[some, :], upper[some, :], targets[some], max_steps[some]
        return backend.smo(Blocks(blocks, *own, iterate.n_groups))

    new_beta, steps = backend.map_in_parts(solve, len(owners), -(-(size**2) // gram.tiles_of_blocks))
    return xp.reshape(new_beta, (len(problems), -1)), xp.reshape(steps, (len(problems), -1))


def _solve_pool(
    iterate: Iterate, progress: Progress, problems: HostArray, pool: WorkingSets, target: float, max_steps: int
) -> tuple[HostArray, HostArray]:
    """A working set that is too large for one block is a dual of its own, and takes rounds of its own.

    That pays on a cluster, where each outer round takes a trip to the workers, and these rounds none.
    """
    order = np.argsort(pool.positions[0])  # Rows may be in order of place.
    duals = Duals(pool.gradient, pool.lower, pool.upper, iterate.duals.sums[problems]).rearranged(lambda a: a[:, order])
    gram = restricted(iterate.gram, pool.positions[0, order])
    inner = Iterate(duals, 0 * problems, pool.beta[:, order], gram, is_shrunken=True)
    own = Progress(np.array([target]), POOL_EFFORT * len(order), max_steps, progress.first_gap)
    descend(inner, own, inner.everyone, Limits(gram.budget, max_steps, shrinking=False))
    return inner.beta[:, np.argsort(order)], own.steps[:, None]


@fusable
def _prepared(
    backend: Backend, variables: Variables, gaps: Array, aims: Aims, *, n_groups: int, dtype: DType
) -> tuple[Array, Array, Array]:
    """For each working set: its gradient in the entries' precision, the gap to solve it to, and its most steps."""
    xp, goals = backend.xp, backend.array(aims.goals)
    gaps = Slopes.at(variables, n_groups, xp).gap(xp) if gaps is None else gaps[:, 0]
    targets = xp.maximum(aims.reduction * xp.minimum(gaps, aims.largest_gap), GOAL_MARGIN * goals)
    max_steps = xp.where(gaps > goals, backend.array(aims.max_steps), 0)
    return xp.astype(variables.gradient, dtype, copy=False), targets, max_steps


def _descend_shrunken(
    iterate: Iterate, progress: Progress, problems: HostArray, selector: Selector, limits: Limits
) -> None:
    """Descend on the variables that matter now, if they are few, then bring the others up to date."""
    if limits.expired() or progress.steps_left()[problems].max() <= 0:
        return
    positions = shrinking.active_positions(iterate, progress, problems, selector)
    if positions is not None:
        inner, own = shrinking.shrunken(iterate, progress, problems, positions)
        report = limits.report and (lambda gap, *_: _tell_watcher(iterate, progress, gap, limits))
        descend(inner, own, inner.everyone, replace(limits, report=report))
        shrinking.absorb(iterate, progress, problems, positions, inner, own)


def _tell_watcher(iterate: Iterate, progress: Progress, gap: float, limits: Limits) -> None:
    if limits.report is not None:
        limits.report(gap, progress.n_done, int(iterate.backend.xp.count_nonzero(iterate.beta)))
