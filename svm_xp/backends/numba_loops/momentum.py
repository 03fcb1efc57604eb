"""The leap of `array_steps`, compiled for the CPU."""

from typing import Any, NamedTuple

from svm_xp.backends.numba_loops.compiler import helper, like, rules, summing_helper

in_group, momentum, headroom, absorbs = rules.in_group, rules.momentum, rules.headroom, rules.absorbs


class Trail(NamedTuple):
    """Where a block's steps began, where they were before the last leap, and room to work out the next."""

    start: Any
    anchor: Any
    anchor_gradient: Any
    landing: Any
    excess: Any


@summing_helper
def _slopes_along_move(gradient: Any, beta: Any, trail: Trail) -> tuple[float, float]:
    here = at_anchor = 0.0
    for t in range(beta.size):
        move = beta[t] - trail.anchor[t]
        here += move * gradient[t]
        at_anchor += move * trail.anchor_gradient[t]
    return here, at_anchor


@helper
def _restore_sum(group: int, n_groups: int, lower: Any, upper: Any, trail: Trail) -> bool:
    landing, surplus, most_room, sink = trail.landing, 0.0, 0.0, 0
    for t in range(landing.size):
        if in_group(upper[t], group, n_groups):
            surplus += landing[t] - trail.start[t]
            room = headroom(landing[t], lower[t], upper[t])
            if room > most_room:
                most_room, sink = room, t
    landing[sink] -= surplus
    trail.excess[sink] += surplus
    return absorbs(most_room, surplus)


@helper
def leap(problem: Any, n_groups: int, trail: Trail, streak: int) -> int:
    """Move `beta` and `gradient` on, and return the new streak."""
    gram, gradient, beta, lower, upper = problem
    _, anchor, anchor_gradient, landing, excess = trail
    here, at_anchor = _slopes_along_move(gradient, beta, trail)
    if not here + at_anchor > 0:
        return 0
    streak = streak if here > 0 else 0
    share = momentum(streak)
    for t in range(beta.size):
        aim = beta[t] + share * (beta[t] - anchor[t])
        landing[t] = min(max(aim, lower[t]), upper[t])
        excess[t], anchor[t] = aim - landing[t], beta[t]

    lands = streak > 0
    for group in range(n_groups):
        lands = lands and _restore_sum(group, n_groups, lower, upper, trail)
    rate = like(share * lands, gradient[0])
    for t in range(beta.size):
        gradient[t], anchor_gradient[t] = gradient[t] + rate * (gradient[t] - anchor_gradient[t]), gradient[t]
    for i in range(beta.size * lands):
        beta[i] = landing[i]
        if excess[i]:
            weight, row = like(excess[i], rate), gram[i]
            for t in range(beta.size):
                gradient[t] += weight * row[t]
    return streak + 1
