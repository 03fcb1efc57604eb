"""The pair-step loop in array calls: the definition that the compiled loops follow."""

from typing import Any, NamedTuple

import array_api_compat as compat

from svm_xp.backends import smo_rules


class Blocks(NamedTuple):
    """A batch of small duals, each with its whole Gram matrix."""

    gram: Any  # (problems, size, size), float32 or float64
    gradient: Any  # (problems, size), in the Gram matrix's type
    beta: Any  # (problems, size)
    lower: Any
    upper: Any
    target: Any  # (problems,): stop at this KKT gap ...
    max_steps: Any  # ... or after this many steps
    n_groups: int  # 2 where the positive and the negative variables each keep their sum


def curvature_floors(xp: Any, dtype: Any) -> tuple[float, float]:
    """The least curvature, relative and absolute. The latter leaves a gain room to be finite."""
    info = xp.finfo(dtype)
    return float(info.eps), float(info.smallest_normal) ** 0.75


def pair_steps(blocks: Blocks, xp: Any) -> tuple[Any, Any]:
    """Step every problem at once. Groups take turns, until none has a pair beyond the target."""
    rules = smo_rules.bind(lambda rule: rule, xp.minimum, xp.maximum, xp.where)
    gram, gradient, beta, lower, upper, target, max_steps, n_groups = blocks
    device = compat.device(beta)
    each = xp.arange(beta.shape[0], device=device)[:, None]
    variables = xp.arange(beta.shape[1], device=device)[None, :]
    diagonal = gram[each, variables, variables]
    eps, tiny = (xp.asarray(x, dtype=gram.dtype, device=device) for x in curvature_floors(xp, gram.dtype))
    members = [rules.in_group(upper, group, n_groups) for group in range(n_groups)]
    steps = xp.zeros_like(max_steps[:, None])

    group = idle_groups = 0
    while idle_groups < n_groups:
        # i has the steepest ascent. j is the partner with which it would gain most.
        rising = xp.where(members[group] & rules.can_rise(beta, upper), gradient, -xp.inf)
        i = xp.argmax(rising, axis=1, keepdims=True)
        slopes = xp.where(members[group] & rules.can_fall(beta, lower), rising[each, i] - gradient, 0.0)
        moving = (xp.max(slopes, axis=1, keepdims=True) > target[:, None]) & (steps < max_steps[:, None])
        group = (group + 1) % n_groups
        if not xp.any(moving):
            idle_groups += 1
            continue
        row_i = gram[each, i, variables]
        curvatures = rules.curvature(diagonal[each, i], diagonal, row_i, eps, tiny)
        j = xp.argmax(xp.where(slopes > 0, rules.gain(slopes, curvatures), -1.0), axis=1, keepdims=True)

        newton = xp.astype(slopes[each, j], beta.dtype) / xp.astype(curvatures[each, j], beta.dtype)
        step, risen, fallen = rules.clipped_step(newton, beta[each, i], upper[each, i], beta[each, j], lower[each, j])
        beta = xp.where(moving & (variables == i), risen, xp.where(moving & (variables == j), fallen, beta))
        step = xp.astype(xp.where(moving, step, 0.0), gram.dtype)
        gradient = gradient - step * (row_i - gram[each, j, variables])
        steps = steps + xp.astype(moving, steps.dtype)
        idle_groups = 0
    return beta, steps[:, 0]
