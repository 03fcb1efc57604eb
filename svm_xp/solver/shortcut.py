"""When pair steps crawl, jump close to the optimum by the interior-point method.

Its cost is known from the rank of the Gram matrix, and that of pair steps is not. So it is tried
with the largest rank that costs no more than the steps taken so far: at worst, a fit takes a
small multiple of the time of the better method.
"""

from enum import IntEnum

import numpy as np

from svm_xp.backends import HostArray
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
    results = [_attempt_one(state, problem, gram, limits) for problem in problems]
    outcomes = np.array([outcome for outcome, _ in results], int)
    for problem, (_, beta) in zip(problems, results, strict=True):
        if beta is not None:
            state.beta[problem], state.worst_gap[problem] = beta, np.inf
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


def _attempt_one(state: State, problem: int, gram: Gram, limits: Limits) -> tuple[Outcome, HostArray | None]:
    if limits.expired():
        return Outcome.LATER, None
    duals = state.duals.select(np.array([problem]))
    movable = np.flatnonzero(duals.lower[0] < duals.upper[0])
    ranks = np.arange(1, min(MAX_RANK, len(movable)) + 1)
    needed_bytes = 8 * ranks * (3 * len(movable) + 8 * ranks)
    ranks = ranks[needed_bytes <= limits.budget.allow(needed_bytes[-1], 1 / 2)]
    if not ranks.size:
        return Outcome.NEVER, None
    paid = _seconds(len(movable), ranks) <= state.effort[problem] * _seconds_per_effort(gram)
    max_rank = max(int(paid.sum()), min(FIRST_RANK, len(ranks)))

    max_error = 0.01 * state.tol[problem] / (duals.upper - duals.lower).max()
    factor = low_rank_factor(gram, gram.layouts.rows[state.layouts[problem], movable], max_rank, max_error)
    if factor is None:
        return Outcome.NEVER if max_rank == ranks[-1] else Outcome.LATER, None
    part = duals.rearranged(lambda array: array[:, movable])
    found = interior_point(factor, part, state.beta[problem, movable], gram.backend, limits)
    if found is None:
        return Outcome.NEVER, None
    beta = np.zeros(gram.n_variables)
    beta[movable] = found
    return Outcome.TAKEN, beta
