"""Set aside the variables that are settled at a bound, so that rounds update fewer of them."""

from typing import Any

import numpy as np

from svm_xp.backends import Array, HostArray
from svm_xp.kernels import Gram, restrict
from svm_xp.solver import precision
from svm_xp.solver.duals import Duals
from svm_xp.solver.optimality import kkt_gap, levels, steepest
from svm_xp.solver.state import State

S = dict(c=2.0, frac=3.0, red=0.02, again=1, cost=1.0, log=0, least=500)


def count_violators(ends: list[Array], slopes: list[Array], xp: Any) -> Array:
    """The variables that take part in some violating pair. Every free one does."""
    return sum(xp.count_nonzero(end > -slopes[number ^ 1][:, None], axis=1) for number, end in enumerate(ends))


def is_due(n_violators: HostArray, gram: Gram, problems: HostArray) -> bool:
    if len(gram.layouts.rows) > 1 or gram.working_set_size == gram.n_variables:
        return False
    return _pays(n_violators.max() * S["c"], gram)


def _pays(size: float, gram: Gram) -> bool:
    return max(size, S["least"]) * max(S["frac"], S["cost"] * gram.kernel.entry_nanoseconds) <= gram.layouts.width


def shrunken(state: State, problems: HostArray, gram: Gram) -> tuple[HostArray, State, Gram] | None:
    iterate, n_groups = state.iterate(problems), state.duals.n_groups
    ends = iterate.ends(n_groups, np)
    gap, goal = kkt_gap(steepest(ends, np), np), precision.goal(state, problems, gram)
    if not (gap > goal).any():
        return None
    level = levels(iterate, n_groups)
    violation = np.max([end + (level[:, number // 2, None] * (1 if number % 2 else -1)) for number, end in enumerate(ends)], axis=(0, 1))
    size = max(int(S["c"] * np.count_nonzero(violation >= 0)), S["least"])
    if not _pays(size, gram):
        return None
    positions = np.sort(np.argpartition(violation, -size)[-size:])
    places = np.ix_(problems, positions)
    duals = state.duals
    inner = State(
        Duals(state.gradient[places], duals.lower[places], duals.upper[places], duals.sums[problems]),
        state.layouts[problems],
        state.beta[places],
        np.maximum(0.8 * goal, S["red"] * gap),
    )
    inner.steps, inner.effort, inner.allowance = state.steps[problems], state.effort[problems], state.allowance[problems]
    if S["log"]: print(gram.n_variables, size, gap.max(), state.steps.sum())
    return positions, inner, restrict(gram, positions)


def absorb(state: State, problems: HostArray, positions: HostArray, inner: State, gram: Gram) -> HostArray:
    places = np.ix_(problems, positions)
    changes = inner.beta - state.beta[places]
    state.beta[places], state.steps[problems], state.effort[problems] = inner.beta, inner.steps, inner.effort
    precision.record_changes(state, problems, positions, changes, gram)
    return changes
