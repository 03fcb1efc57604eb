"""When pair steps crawl, jump close to the optimum by the interior-point method.

Its cost is known from the rank of the Gram matrix, and that of pair steps is not. So it is tried
with the largest rank that costs no more than the steps taken so far: at worst, a fit takes a
small multiple of the time of the better method.
"""

from enum import IntEnum

import numpy as np

from svm_xp.backends import Array, Backend, HostArray
from svm_xp.kernels import Gram
from svm_xp.kernels.low_rank import low_rank_factor
from svm_xp.solver.duals import Status
from svm_xp.solver.interior_point import interior_point
from svm_xp.solver.limits import Limits
from svm_xp.solver.state import State

MAX_ATTEMPTS = 2
FIRST_RANK = 32
MAX_RANK = 1500  # Keeps one factorisation, which Ctrl-C cannot interrupt, under a second.


class Outcome(IntEnum):
    TAKEN = 0
    LATER = 1  # The rank is more than the effort so far pays for.
    NEVER = 2


def break_even_effort(gram: Gram) -> int:
    """The effort of pair steps at which the shortcut is first worth a try."""
    return int(_seconds(gram.n_variables, min(FIRST_RANK, gram.n_variables)) / _seconds_per_effort(gram))


def attempt(state: State, problems: HostArray, gram: Gram, limits: Limits) -> HostArray:
    """Replace `beta` where a better one is found. Return an `Outcome` for each problem."""
    outcomes = np.empty(len(problems), int)
    for layout in np.unique(state.layouts[problems]):  # Problems on the same rows, such as folds, share a factor.
        members = state.layouts[problems] == layout
        outcomes[members] = _attempt_together(state, problems[members], gram, limits)
    if (outcomes == Outcome.TAKEN).any():
        gram.promote()  # A problem this hard has no use for float32.
        state.restart_gradient(np.flatnonzero(state.status == Status.OPEN.value), gram, limits)
    return outcomes


def _seconds(n_variables: int, rank: HostArray | int) -> HostArray | float:
    """The modelled cost of about 30 iterations."""
    return 0.015 + n_variables * (4e-6 + 2e-9 * rank**2) + 3e-9 * rank**3


def _seconds_per_effort(gram: Gram) -> float:
    updates = 0 if gram.working_set_size == gram.n_variables else 5e-11 * gram.n_variables
    return gram.backend.step_seconds(gram.working_set_size) + updates


def _attempt_together(state: State, problems: HostArray, gram: Gram, limits: Limits) -> Outcome | list[Outcome]:
    if limits.expired():
        return Outcome.LATER
    duals = state.duals.select(problems)
    movable = np.flatnonzero((duals.lower < duals.upper).any(axis=0))
    ranks = np.arange(1, min(MAX_RANK, len(movable)) + 1)
    copies = 3 + (len(problems) > 1)
    needed_bytes = 8 * ranks * (copies * len(movable) + 8 * ranks)
    ranks = ranks[needed_bytes <= limits.budget.allow(needed_bytes[-1], 1 / 2)]
    if not ranks.size:
        return Outcome.NEVER
    paid = _seconds(len(movable), ranks) <= state.effort[problems].max() * _seconds_per_effort(gram)
    max_rank = max(int(paid.sum()), min(FIRST_RANK, len(ranks)))

    max_error = 0.01 * state.tol[problems].min() / (duals.upper - duals.lower).max()
    factor = low_rank_factor(gram, gram.layouts.rows[state.layouts[problems[0]], movable], max_rank, max_error)
    if factor is None:
        return Outcome.NEVER if max_rank == ranks[-1] else Outcome.LATER
    return [_jump(state, problem, movable, factor, gram.backend, limits) for problem in problems]


def _jump(state: State, problem: int, factored: HostArray, factor: Array, backend: Backend, limits: Limits) -> Outcome:
    """`factor` has a row for each of the variables `factored`."""
    if limits.expired():
        return Outcome.LATER
    duals = state.duals.select(np.array([problem]))
    own = np.flatnonzero((duals.lower < duals.upper)[0, factored])
    movable, factor = factored[own], factor if len(own) == len(factored) else backend.take(factor, own)
    part = duals.rearranged(lambda array: array[:, movable])
    found = interior_point(factor, part, state.beta[problem, movable], backend, limits)
    if found is None:
        return Outcome.NEVER
    state.beta[problem], state.worst_gap[problem] = 0, np.inf
    state.beta[problem, movable] = found
    return Outcome.TAKEN
