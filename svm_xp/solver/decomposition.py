"""The decomposition method: select working sets, solve their blocks by SMO, advance, and repeat.

A round picks a few variables (a working set), optimises them two at a time (SMO) with the others held fixed, and then
updates the whole gradient. `docs/architecture.md` has the longer story, and a glossary.
"""

from dataclasses import replace

from svm_xp.backends import HostArray
from svm_xp.solver import shrinking
from svm_xp.solver.iterate import Iterate
from svm_xp.solver.limits import Limits
from svm_xp.solver.moves import read_and_combine
from svm_xp.solver.progress import Progress
from svm_xp.solver.schedule import schedule_for
from svm_xp.solver.subproblems import solve_sets
from svm_xp.solver.verification import reachable_gap
from svm_xp.solver.working_set import selector_for


def descend(iterate: Iterate, progress: Progress, problems: HostArray, limits: Limits) -> None:
    """Take rounds until each of these problems reaches its goal, stands still or uses up its allowance.

    Selection finds the gap on its way. So the last round is one that finds the goal reached, and takes no steps.
    """
    selector, schedule = selector_for(iterate), schedule_for(iterate.gram)
    progress.start_descent(problems)
    while (problems := _unfinished(iterate, progress, problems, limits)).size:
        shape = schedule.next_shape(iterate.gram, progress.steps_left()[problems])
        sets = selector.select(problems, shape)
        beta, steps = solve_sets(iterate, progress, problems, sets, shape)
        beta, move, report, gain_share = read_and_combine(iterate, problems, sets, shape, beta, steps)
        iterate.take_full_matrix_if_due(int(report.n_violators.sum()), limits)
        iterate.advance(problems, sets.positions, beta, move)

        schedule.record(shape, report.n_violators, report.n_free, report.steps, gain_share)
        progress.record(problems, shape, report, iterate.gram)
        if iterate.gram.is_whole:  # One round usually solves it, and a second would take nearly as long.
            progress.gap[problems] = iterate.gaps(problems)
        _tell_watcher(iterate, progress, float(report.gap.max()), limits)
        if limits.shrinking and shrinking.is_due(iterate.gram, progress, report.n_violators):
            _descend_shrunken(iterate, progress, problems, limits)


def _unfinished(iterate: Iterate, progress: Progress, problems: HostArray, limits: Limits) -> HostArray:
    progress.goal = reachable_gap(iterate, progress)
    going_on = (progress.gap > progress.goal) & (progress.steps_left() > 0) & ~progress.stood_still
    return problems[going_on[problems] & (not limits.expired())]


def _descend_shrunken(iterate: Iterate, progress: Progress, problems: HostArray, limits: Limits) -> None:
    """Descend on the variables that matter now, if they are few, then bring the others up to date."""
    if limits.expired() or progress.steps_left()[problems].max() <= 0:
        return
    positions = shrinking.active_positions(iterate, progress, problems)
    if positions is not None:
        inner, own = shrinking.shrunken(iterate, progress, problems, positions)
        report = limits.report and (lambda gap, *_: _tell_watcher(iterate, progress, gap, limits))
        descend(inner, own, inner.everyone, replace(limits, report=report))
        shrinking.absorb(iterate, progress, problems, positions, inner, own)


def _tell_watcher(iterate: Iterate, progress: Progress, gap: float, limits: Limits) -> None:
    if limits.report is not None:
        limits.report(gap, progress.n_done, int(iterate.backend.xp.count_nonzero(iterate.beta)))
