"""The loop of `portable.smo`, compiled for the CPU.

LLVM vectorises a maximum of integers but no argmax. So each scan takes the maximum of a key: a
non-negative float's bits, with the variable's index in place of the lowest ones. Scores within
about a two-thousandth of each other count as tied, which costs SMO nothing, and keeps rounding
from changing its path. The indices are read from an array, which is quicker than counting them.
"""

from typing import Any

import numpy as np

from svm_xp.backends.numba.compiler import bits_of, float_of, helper, like, loop, rules
from svm_xp.backends.numba.lazy_rows import ensure_row, open_block
from svm_xp.backends.numba.momentum import History, momentum_step
from svm_xp.backends.portable import smo_rules

can_rise, can_fall, in_group = rules.can_rise, rules.can_fall, rules.in_group
gain, curvature, clipped_step = rules.gain, rules.curvature, rules.clipped_step
risen, fallen = rules.risen, rules.fallen

TIE = 2**-11
INDEX_MASK = 2**12 - 1  # What that leaves of a float32. It bounds the size of a block.


@helper
def _key(bits: Any, index: Any) -> Any:
    one = like(1, float_of(bits))
    kept = bits_of(one) - bits_of(one + like(TIE, one))  # Minus a power of two: ones, then zeros.
    return like(((bits - kept // 3) & kept) | index, bits)  # Round numbers are not on an edge.


@helper
def _update_and_find_up(gradient: Any, step: Any, row_i: Any, row_j: Any, mask: Any, base: Any, indices: Any) -> int:
    """Apply the last step to the gradient. Return its argmax above `base` where not masked, or -1."""
    best = bits_of(like(0, step))
    for t in range(gradient.size):
        value = gradient[t] - step * (row_i[t] - row_j[t])
        gradient[t] = value
        best = max(best, _key(bits_of(value - base - mask[t]), indices[t]))
    return best & INDEX_MASK if best > INDEX_MASK else -1


@helper
def _find_partner(
    i: int, gradient: Any, row_i: Any, diagonal: Any, mask: Any, eps: Any, tiny: Any, indices: Any
) -> Any:
    """The variable that gains most by falling as `i` rises, and the steepest slope of any."""
    zero = bits_of(like(0, eps))
    best = steepest = zero
    top, k_ii = gradient[i], diagonal[i]
    for t in range(gradient.size):
        slope = max(bits_of(top - gradient[t] - mask[t]), zero)
        steepest = max(steepest, slope)
        bend = curvature(k_ii, diagonal[t], row_i[t], eps, tiny)
        best = max(best, _key(bits_of(gain(float_of(slope), bend)), indices[t]))
    return best & INDEX_MASK, float_of(steepest)


@helper
def _set_masks(t: int, group: int, beta: Any, lower: Any, upper: Any, up_mask: Any, low_mask: Any) -> None:
    """A mask is infinite where the variable cannot move that way as one of the group, else zero."""
    member = in_group(upper[t], group, len(up_mask))
    up_mask[group, t] = 0 if member & can_rise(beta[t], upper[t]) else np.inf
    low_mask[group, t] = 0 if member & can_fall(beta[t], lower[t]) else np.inf


@helper
def _set_all_masks(beta: Any, lower: Any, upper: Any, up_mask: Any, low_mask: Any) -> None:
    for group in range(len(up_mask)):
        for t in range(beta.size):
            _set_masks(t, group, beta, lower, upper, up_mask, low_mask)


@helper
def _least_in_low(gradient: Any, low_mask: Any) -> int:
    lowest = 0
    for t in range(gradient.size):
        if gradient[t] + low_mask[t] < gradient[lowest] + low_mask[lowest]:
            lowest = t
    return lowest


@helper
def _solve_block(problem: Any, lazy: Any, target: float, max_steps: int, eps: Any, tiny: Any, scratch: Any) -> int:
    gram, gradient, beta, lower, upper = problem
    diagonal, up_mask, low_mask, bases, indices, history = scratch
    n_groups = len(bases)
    for t in range(gradient.size):
        history.start[t], history.anchor[t], history.anchor_gradient[t] = beta[t], beta[t], gradient[t]
    _set_all_masks(beta, lower, upper, up_mask, low_mask)
    for group in range(n_groups):
        bases[group] = gradient[_least_in_low(gradient, low_mask[group])]

    steps = idle_groups = turn = streak = i = j = 0
    step = like(0, eps)
    ensure_row(gram, lazy, 0)  # The first pass reads it, to take a step of zero.
    while steps < max_steps and idle_groups < n_groups:
        group, turn = turn & (n_groups - 1), turn + 1
        best_up = _update_and_find_up(gradient, step, gram[i], gram[j], up_mask[group], bases[group], indices)
        step = like(0, eps)
        if best_up < 0:  # The base, which only serves to keep keys positive and precise, is stale.
            bases[group] = gradient[_least_in_low(gradient, low_mask[group])]
            best_up = _update_and_find_up(gradient, step, gram[i], gram[j], up_mask[group], bases[group], indices)
        idle_groups += 1
        if best_up >= 0:
            i = best_up
            ensure_row(gram, lazy, i)
            j, gap = _find_partner(i, gradient, gram[i], diagonal, low_mask[group], eps, tiny, indices)
            bases[group] = gradient[i] - gap - gap
            if gap > target:
                if not gradient[j] + low_mask[group, j] < gradient[i]:  # Every slope is as good as zero.
                    j = _least_in_low(gradient, low_mask[group])
                ensure_row(gram, lazy, j)
                slope = np.float64(gradient[i] - gradient[j])
                newton = slope / curvature(diagonal[i], diagonal[j], gram[i, j], eps, tiny)
                taken = clipped_step(newton, beta[i], upper[i], beta[j], lower[j])
                beta[i], beta[j] = risen(beta[i], taken, upper[i]), fallen(beta[j], taken, lower[j])
                _set_masks(i, group, beta, lower, upper, up_mask, low_mask)
                _set_masks(j, group, beta, lower, upper, up_mask, low_mask)
                step, steps, idle_groups = like(taken, eps), steps + 1, 0
            else:
                j = i  # Its row is there for the next pass to read.
        if turn % smo_rules.MOMENTUM_PERIOD == 0 and not idle_groups and steps < max_steps:
            _update_and_find_up(gradient, step, gram[i], gram[j], up_mask[group], bases[group], indices)
            step, streak = like(0, eps), momentum_step(problem, lazy, n_groups, history, streak)
            _set_all_masks(beta, lower, upper, up_mask, low_mask)
    return steps


@loop
def smo(
    gram: Any,
    lazy: Any,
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
    masks = np.empty((2, n_groups, size), gram.dtype)
    indices = np.full(size, bits_of(eps))  # Integers as wide as the entries.
    for t in range(size):
        indices[t] = t
    history = History(np.empty(size), np.empty(size), np.empty(size, gram.dtype), np.empty(size), np.empty(size))
    scratch = np.empty(size, gram.dtype), masks[0], masks[1], np.empty(n_groups, gram.dtype), indices, history
    for p in range(len(beta)):
        problem = gram[open_block(gram, lazy, p, scratch[0])], gradient[p], beta[p], lower[p], upper[p]
        steps[p] = _solve_block(problem, lazy, target[p], max_steps[p], eps, tiny, scratch)
