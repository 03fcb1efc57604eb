"""Set aside the variables that have settled at a bound, so that rounds update fewer of them.

The active variables form a dual of their own. Its solution changes the others' gradients in one
product, and the outer rounds then find any that should not have been set aside.
"""

import numpy as np

from svm_xp.backends import HostArray, to_host
from svm_xp.gram import Gram
from svm_xp.gram.factory import restricted
from svm_xp.solver.iterate import Iterate, Move, iterate_on, squared_length
from svm_xp.solver.progress import Progress
from svm_xp.solver.subproblems import GOAL_MARGIN
from svm_xp.solver.survey import survey
from svm_xp.solver.verification import reachable_gap

# The inner dual has this many variables for each violator, so that few are missed ...
SIZE_PER_VIOLATOR = 2
# ... must be smaller than the outer one by this factor ...
MIN_SAVING = 2.5
# ... and is solved until its gap is this share of the outer one.
REDUCTION = 0.05


def is_due(gram: Gram, progress: Progress, n_violators: HostArray) -> bool:
    if gram.is_whole or gram.index.n_views > 1 or n_violators.sum() > progress.shrinks_below:
        return False
    costs = gram.backend.costs
    if costs.side_by_side > 1 and len(gram.points) * costs.max_block * gram.kernel.entry_nanoseconds < 2 * costs.round:
        return False  # Products cost little beside the rest of a round.
    # The problems of a batch share one inner dual, and each brings violators of its own.
    return _size(n_violators.max() * len(n_violators) ** 0.5, gram) <= _largest_size(gram)


def active_positions(iterate: Iterate, progress: Progress, problems: HostArray) -> HostArray | None:
    """The variables that violate, or nearly, in any of the problems. None if they are too many."""
    found = survey(iterate.backend, problems, iterate.all_variables, n_groups=iterate.n_groups)
    gaps, violations, n_violators = iterate.backend.read(found.gap, found.largest, found.n_violators)
    progress.gap[problems], violation = gaps[:, 0], violations.max(axis=0)
    size = _size(int(np.count_nonzero(violation >= 0)), iterate.gram)
    if size > _largest_size(iterate.gram):
        progress.shrinks_below = 0.8 * float(n_violators.sum())  # A try reads the whole gradient, so few are made.
        return None
    if not (progress.gap > reachable_gap(iterate, progress))[problems].any():
        return None
    return np.sort(np.argpartition(violation, -size)[-size:])


def shrunken(
    iterate: Iterate, progress: Progress, problems: HostArray, positions: HostArray
) -> tuple[Iterate, Progress]:
    """It starts from the outer gradient, which stands in for its linear term, and shares the outer counts."""
    backend = iterate.backend
    beta, gradient, _, _ = (
        to_host(backend.xp.take(array, backend.array(positions), axis=1)) for array in iterate.variables(problems)
    )
    duals = iterate.duals.select(problems).rearranged(lambda array: array.take(positions, axis=1))
    gram = restricted(iterate.gram, positions)
    inner = iterate_on(gram, duals._replace(linear=gradient), 0 * problems, beta, is_shrunken=True)
    tol = np.maximum(GOAL_MARGIN * reachable_gap(iterate, progress), REDUCTION * progress.gap)[problems]
    own = Progress(tol, 0, progress.max_steps)
    own.steps, own.effort, own.allowance = (a[problems] for a in (progress.steps, progress.effort, progress.allowance))
    return inner, own


def absorb(
    iterate: Iterate, progress: Progress, problems: HostArray, positions: HostArray, inner: Iterate, own: Progress
) -> None:
    """Take over the inner dual's `beta` and counts."""
    backend, positions = iterate.backend, np.broadcast_to(positions, inner.beta.shape)
    places = backend.array(positions)
    changes = inner.beta - backend.pick(iterate.beta, backend.array(problems[:, None]), places)
    length = squared_length(backend, iterate.views[problems], iterate.gram.noise, places, changes)
    iterate.advance(problems, places, inner.beta, Move(positions, *backend.read(changes, length)))
    progress.steps[problems], progress.effort[problems] = own.steps, own.effort


def _size(n_violators: float, gram: Gram) -> int:
    return max(int(SIZE_PER_VIOLATOR * n_violators), 2 * gram.backend.costs.set_sizes[0])


def _largest_size(gram: Gram) -> float:
    """An inner dual computes its entries anew, so the more they cost, the smaller it must be."""
    return len(gram.points) / max(MIN_SAVING, 0.6 * gram.kernel.relative_cost)
