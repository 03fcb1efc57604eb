"""The momentum step of `portable.smo`, compiled for the CPU."""

from typing import Any, NamedTuple

from svm_xp.backends.numba.compiler import helper, like, rules, summing_helper
from svm_xp.backends.numba.lazy_rows import ensure_row

in_group, momentum, headroom, absorbs = rules.in_group, rules.momentum, rules.headroom, rules.absorbs
has_gained, restarted, extrapolated, clipped = rules.has_gained, rules.restarted, rules.extrapolated, rules.clipped


class History(NamedTuple):
    """Where a block's steps began, where they were before the last momentum step, and room for the next."""

    start: Any
    anchor: Any
    anchor_gradient: Any
    landing: Any
    excess: Any


@summing_helper
def _slopes_along_move(gradient: Any, beta: Any, history: History) -> tuple[float, float]:
    here = at_anchor = 0.0
    for t in range(beta.size):
        move = beta[t] - history.anchor[t]
        here += move * gradient[t]
        at_anchor += move * history.anchor_gradient[t]
    return here, at_anchor


@helper
def _restore_sum(group: int, n_groups: int, lower: Any, upper: Any, history: History) -> bool:
    landing, surplus, most_room, sink = history.landing, 0.0, 0.0, 0
    for t in range(landing.size):
        if in_group(upper[t], group, n_groups):
            surplus += landing[t] - history.start[t]
            room = headroom(landing[t], lower[t], upper[t])
            if room > most_room:
                most_room, sink = room, t
    landing[sink] -= surplus
    history.excess[sink] += surplus
    return absorbs(most_room, surplus)


@helper
def momentum_step(problem: Any, lazy: Any, n_groups: int, history: History, streak: int) -> int:
    """Move `beta` and `gradient` on, and return the new streak."""
    gram, gradient, beta, lower, upper = problem
    _, anchor, anchor_gradient, landing, excess = history
    here, at_anchor = _slopes_along_move(gradient, beta, history)
    if not has_gained(here, at_anchor):
        return 0
    streak = restarted(streak, here)
    share = momentum(streak)
    for t in range(beta.size):
        aim = extrapolated(beta[t], anchor[t], share)
        landing[t] = clipped(aim, lower[t], upper[t])
        excess[t], anchor[t] = aim - landing[t], beta[t]

    lands = streak > 0
    for group in range(n_groups):
        lands = lands and _restore_sum(group, n_groups, lower, upper, history)
    rate = like(share * lands, gradient[0])
    for t in range(beta.size):
        gradient[t], anchor_gradient[t] = gradient[t] + rate * (gradient[t] - anchor_gradient[t]), gradient[t]
    for i in range(beta.size * lands):
        beta[i] = landing[i]
        if excess[i]:
            ensure_row(gram, lazy, i)
            weight, row = like(excess[i], rate), gram[i]
            for t in range(beta.size):
                gradient[t] += weight * row[t]
    return streak + 1
