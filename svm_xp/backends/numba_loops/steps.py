"""The pair-step loop of `array_steps`, compiled for the CPU.

LLVM vectorises a maximum of integers but no argmax. So each scan takes the maximum of a key: a
non-negative float's bits, with the variable's index in place of the lowest ones. Scores within
about a two-thousandth of each other count as tied, which costs SMO nothing, and keeps rounding
from changing its path. The indices are read from an array, which is quicker than counting them.
"""

from typing import Any

import numpy as np

from svm_xp.backends import smo_rules
from svm_xp.backends.numba_loops.compiler import bits_of, float_of, helper, like, loop, rules
from svm_xp.backends.numba_loops.momentum import Trail, leap

can_rise, can_fall, in_group = rules.can_rise, rules.can_fall, rules.in_group
gain, curvature, clipped_step = rules.gain, rules.curvature, rules.clipped_step

TIE = 2**-11
INDEX_MASK = 2**12 - 1  # What that leaves of a float32. It bounds the size of a block.


@helper
def _key(bits: Any, index: Any) -> Any:
    one = like(1, float_of(bits))
    kept = bits_of(one) - bits_of(one + like(TIE, one))  # Minus a power of two: ones, then zeros.
    return like(((bits - kept // 3) & kept) | index, bits)  # Round numbers are not on an edge.


@helper
def _update_and_find_riser(
    gradient: Any, step: Any, row_i: Any, row_j: Any, barred: Any, base: Any, indices: Any
) -> int:
    """Apply the last step to the gradient. Return its argmax above `base` where not barred, or -1."""
    best = bits_of(like(0, step))
    for t in range(gradient.size):
        value = gradient[t] - step * (row_i[t] - row_j[t])
        gradient[t] = value
        best = max(best, _key(bits_of(value - base - barred[t]), indices[t]))
    return best & INDEX_MASK if best > INDEX_MASK else -1


@helper
def _find_partner(
    i: int, gradient: Any, row_i: Any, diagonal: Any, barred: Any, eps: Any, tiny: Any, indices: Any
) -> Any:
    """The variable that gains most by falling as `i` rises, and the steepest slope of any."""
    zero = bits_of(like(0, eps))
    best = steepest = zero
    top, k_ii = gradient[i], diagonal[i]
    for t in range(gradient.size):
        slope = max(bits_of(top - gradient[t] - barred[t]), zero)
        steepest = max(steepest, slope)
        bend = curvature(k_ii, diagonal[t], row_i[t], eps, tiny)
        best = max(best, _key(bits_of(gain(float_of(slope), bend)), indices[t]))
    return best & INDEX_MASK, float_of(steepest)


@helper
def _set_bars(t: int, group: int, beta: Any, lower: Any, upper: Any, no_rise: Any, no_fall: Any) -> None:
    """A bar is infinite where the variable cannot move that way as one of the group, else zero."""
    member = in_group(upper[t], group, len(no_rise))
    no_rise[group, t] = 0 if member & can_rise(beta[t], upper[t]) else np.inf
    no_fall[group, t] = 0 if member & can_fall(beta[t], lower[t]) else np.inf


@helper
def _set_all_bars(beta: Any, lower: Any, upper: Any, no_rise: Any, no_fall: Any) -> None:
    for group in range(len(no_rise)):
        for t in range(beta.size):
            _set_bars(t, group, beta, lower, upper, no_rise, no_fall)


@helper
def _lowest_faller(gradient: Any, no_fall: Any) -> int:
    lowest = 0
    for t in range(gradient.size):
        if gradient[t] + no_fall[t] < gradient[lowest] + no_fall[lowest]:
            lowest = t
    return lowest


@helper
def _solve_block(problem: Any, target: float, max_steps: int, eps: Any, tiny: Any, scratch: Any) -> int:
    gram, gradient, beta, lower, upper = problem
    diagonal, no_rise, no_fall, bases, indices, trail = scratch
    n_groups = len(bases)
    for t in range(gradient.size):
        diagonal[t] = gram[t, t]
        trail.start[t], trail.anchor[t], trail.anchor_gradient[t] = beta[t], beta[t], gradient[t]
    _set_all_bars(beta, lower, upper, no_rise, no_fall)
    for group in range(n_groups):
        bases[group] = gradient[_lowest_faller(gradient, no_fall[group])]

    steps = idle_groups = turn = streak = i = j = 0
    step = like(0, eps)
    while steps < max_steps and idle_groups < n_groups:
        group, turn = turn & (n_groups - 1), turn + 1
        riser = _update_and_find_riser(gradient, step, gram[i], gram[j], no_rise[group], bases[group], indices)
        step = like(0, eps)
        if riser < 0:  # The base, which only serves to keep keys positive and precise, is stale.
            bases[group] = gradient[_lowest_faller(gradient, no_fall[group])]
            riser = _update_and_find_riser(gradient, step, gram[i], gram[j], no_rise[group], bases[group], indices)
        idle_groups += 1
        if riser >= 0:
            i = riser
            j, gap = _find_partner(i, gradient, gram[i], diagonal, no_fall[group], eps, tiny, indices)
            bases[group] = gradient[i] - gap - gap
            if gap > target:
                if not gradient[j] + no_fall[group, j] < gradient[i]:  # Every slope is as good as zero.
                    j = _lowest_faller(gradient, no_fall[group])
                slope = np.float64(gradient[i] - gradient[j])
                newton = slope / curvature(diagonal[i], diagonal[j], gram[i, j], eps, tiny)
                taken, beta[i], beta[j] = clipped_step(newton, beta[i], upper[i], beta[j], lower[j])
                _set_bars(i, group, beta, lower, upper, no_rise, no_fall)
                _set_bars(j, group, beta, lower, upper, no_rise, no_fall)
                step, steps, idle_groups = like(taken, eps), steps + 1, 0
        if turn % smo_rules.TURNS_PER_LEAP == 0 and not idle_groups and steps < max_steps:
            _update_and_find_riser(gradient, step, gram[i], gram[j], no_rise[group], bases[group], indices)
            step, streak = like(0, eps), leap(problem, n_groups, trail, streak)
            _set_all_bars(beta, lower, upper, no_rise, no_fall)
    return steps


@loop
def pair_steps(
    gram: Any,
    gradient: Any,
    beta: Any,
    lower: Any,
    upper: Any,
    target: Any,
    max_steps: Any,
    n_groups: int,
    eps: Any,
    tiny: Any,
    steps: Any,
) -> None:
    """Solve each block in turn, overwriting `gradient`, `beta` and `steps`."""
    size = gram.shape[1]
    bars = np.empty((2, n_groups, size), gram.dtype)
    indices = np.full(size, bits_of(eps))  # Integers as wide as the entries.
    for t in range(size):
        indices[t] = t
    trail = Trail(np.empty(size), np.empty(size), np.empty(size, gram.dtype), np.empty(size), np.empty(size))
    scratch = np.empty(size, gram.dtype), bars[0], bars[1], np.empty(n_groups, gram.dtype), indices, trail
    for p in range(len(gram)):
        problem = gram[p], gradient[p], beta[p], lower[p], upper[p]
        steps[p] = _solve_block(problem, target[p], max_steps[p], eps, tiny, scratch)
