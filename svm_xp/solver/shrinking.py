"""Set aside the variables that have settled at a bound, so that rounds update fewer of them.

The active variables form a dual of their own. Its solution changes the others' gradients in one
product, and the outer rounds then find any that should not have been set aside.
"""

import numpy as np

from svm_xp.backends import HostArray
from svm_xp.kernels import Gram
from svm_xp.solver import precision
from svm_xp.solver.duals import Duals
from svm_xp.solver.optimality import kkt_gap, levels, steepest
from svm_xp.solver.state import State

# A problem that converges within this effort for each variable never repays an inner dual.
DUE_AFTER_EFFORT = 3
# The inner dual has this many variables for each violator, so that few are missed ...
SIZE_PER_VIOLATOR, MIN_SIZE = 2, 500
# ... must be smaller than the outer one by this factor ...
MIN_SAVING = 2.5
# ... and is solved until its gap is this share of the outer one.
REDUCTION = 0.003


def size_that_pays(effort: HostArray, n_violators: HostArray, gram: Gram, *, is_first: bool) -> int:
    """The most variables that an inner dual may have now, or 0 if the violators would not fit in it."""
    if gram.working_set_size == gram.n_variables or len(gram.layouts.rows) > 1:
        return 0
    width, size = gram.layouts.width, 0.0
    if effort.min() > DUE_AFTER_EFFORT * width:  # It computes its entries anew: the dearer, the fewer.
        size = width / max(MIN_SAVING, gram.kernel.entry_nanoseconds)
    if is_first and gram.kernel.is_dear and not gram.is_restricted:  # One large block replaces the last rounds'.
        size = max(size, min(2 * gram.working_set_size, width / MIN_SAVING))
    # The problems of a batch share one inner dual, and each brings violators of its own.
    return int(size) if _size(n_violators.max() * len(effort) ** 0.5) <= size else 0


def active_positions(state: State, problems: HostArray, max_size: int, gram: Gram) -> HostArray | None:
    """The variables that violate, or nearly, in any of the problems. None if they are too many."""
    iterate, n_groups = state.iterate(problems), state.duals.n_groups
    ends, level = iterate.ends(n_groups, np), levels(iterate, n_groups)
    state.gap[problems] = kkt_gap(steepest(ends, np), np)
    violation = np.max([end - (-1) ** side * level[:, [side // 2]] for side, end in enumerate(ends)], axis=(0, 1))
    size = _size(int(np.count_nonzero(violation >= 0)))
    if size > max_size or not (state.gap > precision.goal(state, gram))[problems].any():
        return None
    return np.sort(np.argpartition(violation, -size)[-size:])


def inner_state(state: State, problems: HostArray, positions: HostArray, gram: Gram) -> State:
    """It starts from the outer gradient, which stands in for its linear term, and shares the counts."""
    places, duals = np.ix_(problems, positions), state.duals
    part = Duals(state.gradient[places], duals.lower[places], duals.upper[places], duals.sums[problems])
    tol = np.maximum(0.8 * precision.goal(state, gram), REDUCTION * state.gap)[problems]
    inner = State(part, state.layouts[problems], state.beta[places], tol)
    inner.wild_gap = state.wild_gap
    inner.steps, inner.effort, inner.allowance = (a[problems] for a in (state.steps, state.effort, state.allowance))
    return inner


def absorb(state: State, problems: HostArray, positions: HostArray, inner: State, gram: Gram) -> HostArray:
    """Take over the inner dual's `beta` and counts, and return the changes."""
    places = np.ix_(problems, positions)
    changes = inner.beta - state.beta[places]
    state.beta[places], state.steps[problems], state.effort[problems] = inner.beta, inner.steps, inner.effort
    precision.record_changes(state, problems, positions, changes, gram)
    return changes


def _size(n_violators: float) -> int:
    return max(int(SIZE_PER_VIOLATOR * n_violators), MIN_SIZE)
