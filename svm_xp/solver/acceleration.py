"""When pair steps crawl, jump close to the optimum by the interior-point method.

Its cost is known from the rank of the Gram matrix, and that of pair steps is not. So it is tried
with the largest rank that costs no more than the steps taken so far: at worst, a fit takes a
small multiple of the time of the better method.
"""

from enum import IntEnum

import numpy as np

from svm_xp.backends import HostArray, to_host
from svm_xp.gram import Gram
from svm_xp.gram.low_rank import Factor, low_rank_factor
from svm_xp.solver.interior_point import interior_point
from svm_xp.solver.iterate import Iterate
from svm_xp.solver.limits import Limits
from svm_xp.solver.progress import Progress

MAX_ATTEMPTS = 2
FIRST_RANK = 32
ITERATIONS = 50  # It takes 25 to 75.
MAX_RANK = 1500  # Keeps one factorisation, which Ctrl-C cannot interrupt, under a second.


class Outcome(IntEnum):
    TAKEN = 0
    LATER = 1  # The rank is more than the effort so far pays for.
    NEVER = 2


def break_even_effort(gram: Gram) -> int:
    """The effort of pair steps at which the interior-point method is first worth a try."""
    return int(_cost(gram, gram.n_variables, min(FIRST_RANK, gram.n_variables)) / _cost_of_effort(gram))


def attempt(iterate: Iterate, progress: Progress, problems: HostArray, limits: Limits) -> HostArray:
    """Replace `beta` where a better one is found, and return each `Outcome`. The caller then mends the gradient."""
    outcomes = np.empty(len(problems), int)
    for view in np.unique(iterate.views[problems]):  # Problems on the same rows, such as folds, share a factor.
        members = iterate.views[problems] == view
        outcomes[members] = _attempt_together(iterate, progress, problems[members], limits)
    return outcomes


def _cost(gram: Gram, n_variables: int, rank: HostArray | int) -> HostArray | float:
    """The modelled nanoseconds of the method's iterations. The host factors a small system in each."""
    costs = gram.backend.costs
    arithmetic = n_variables * (133 * costs.scan + 2.2 * costs.flop * rank**2)
    factoring = rank * (10 * costs.call + 2 * costs.wait)
    overhead = 250 * costs.call + 15 * costs.wait + 8 * gram.trip_nanoseconds
    return factoring + ITERATIONS * (overhead + arithmetic + 0.1 * rank**3)


def _cost_of_effort(gram: Gram) -> float:
    """A pair step, and its share of the gradient's update and of a round's trip."""
    costs = gram.backend.costs
    at_once = min(gram.plan.max_sets, costs.side_by_side) ** 0.5  # A fit has few sets in some rounds.
    product = 0 if gram.is_whole else costs.entry[0] / 12 * gram.n_variables
    return costs.of_step(gram.plan.set_size) / at_once + product + gram.trip_nanoseconds / (3 * gram.plan.set_size)


def _attempt_together(
    iterate: Iterate, progress: Progress, problems: HostArray, limits: Limits
) -> Outcome | list[Outcome]:
    if limits.expired():
        return Outcome.LATER
    gram, duals = iterate.gram, iterate.duals.select(problems)
    movable = np.flatnonzero((duals.lower < duals.upper).any(axis=0))
    ranks = np.arange(1, min(MAX_RANK, len(movable)) + 1)
    copies = 3 + (len(problems) > 1)
    needed_bytes = 8 * ranks * (copies * len(movable) + 8 * ranks)
    ranks = ranks[needed_bytes <= gram.budget_by_the_rows.allow(needed_bytes[-1], 1 / 2)]
    if not ranks.size:
        return Outcome.NEVER
    paid = _cost(gram, len(movable), ranks) <= progress.effort[problems].max() * _cost_of_effort(gram)
    max_rank = max(int(np.sum(paid)), min(FIRST_RANK, len(ranks)))

    max_error = 0.01 * progress.tol[problems].min() / (duals.upper - duals.lower).max()
    factor = low_rank_factor(gram, gram.index.rows[iterate.views[problems[0]], movable], max_rank, max_error)
    if factor is None:
        return Outcome.NEVER if max_rank == ranks[-1] else Outcome.LATER
    return [_jump(iterate, problem, movable, factor, limits) for problem in problems.tolist()]


def _jump(iterate: Iterate, problem: int, factored: HostArray, factor: Factor, limits: Limits) -> Outcome:
    """`factor` has a column for each of the variables `factored`."""
    if limits.expired():
        return Outcome.LATER
    backend, duals = iterate.backend, iterate.duals.select(np.array([problem]))
    own = np.flatnonzero((duals.lower < duals.upper)[0, factored])
    movable, factor = factored[own], factor if len(own) == len(factored) else factor.take(own)
    beta = to_host(iterate.beta[problem, :]).astype(np.float64)
    found = interior_point(factor, duals.rearranged(lambda array: array[:, movable]), beta[movable], backend, limits)
    if found is None:
        return Outcome.NEVER
    beta[movable] = found
    iterate.beta = backend.put_rows(iterate.beta, np.array([problem]), backend.array(beta[None]))
    return Outcome.TAKEN
