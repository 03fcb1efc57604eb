"""Sequential minimal optimisation (SMO) in array calls: the definition that the compiled loops follow."""

from typing import Any, NamedTuple

import array_api_compat as compat

from svm_xp.backends.portable import smo_rules


class LazyBlocks(NamedTuple):
    """On a backend with a `fused_shape`, this may stand for the matrices. SMO then computes only the rows it needs."""

    points: Any  # Of one block after the other. Both fields are as for `fused_sums`.
    degree: int | None


class Blocks(NamedTuple):
    """A batch of small duals, each with its whole Gram matrix."""

    gram: Any  # (problems, size, size), float32 or float64, or `LazyBlocks`
    gradient: Any  # (problems, size), in the Gram matrix's type
    beta: Any  # (problems, size)
    lower: Any
    upper: Any
    target: Any  # (problems,): stop at this KKT gap ...
    max_steps: Any  # ... or after this many steps
    n_groups: int  # 2 where the positive and the negative variables each keep their sum


class History(NamedTuple):
    """Where each problem was before its last momentum step, and how many runs in a row ended still climbing."""

    anchor: Any
    anchor_gradient: Any
    streak: Any


def curvature_floors(xp: Any, dtype: Any) -> tuple[float, float]:
    """The least curvature, relative and absolute. The latter leaves a gain room to be finite."""
    info = xp.finfo(dtype)
    return float(info.eps), float(info.smallest_normal) ** 0.75


def smo(blocks: Blocks, xp: Any) -> tuple[Any, Any]:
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

    history = History(beta, gradient, xp.zeros_like(beta[:, :1]))
    turn = idle_groups = 0
    while idle_groups < n_groups:
        group, turn = turn % n_groups, turn + 1
        # i has the steepest ascent. j is the partner with which it would gain most.
        up_gradient = xp.where(members[group] & rules.can_rise(beta, upper), gradient, -xp.inf)
        i = xp.argmax(up_gradient, axis=1, keepdims=True)
        slopes = xp.where(members[group] & rules.can_fall(beta, lower), up_gradient[each, i] - gradient, 0.0)
        moving = (xp.max(slopes, axis=1, keepdims=True) > target[:, None]) & (steps < max_steps[:, None])
        if not xp.any(moving):
            idle_groups += 1
            continue
        row_i = gram[each, i, variables]
        curvatures = rules.curvature(diagonal[each, i], diagonal, row_i, eps, tiny)
        j = xp.argmax(xp.where(slopes > 0, rules.gain(slopes, curvatures), -1.0), axis=1, keepdims=True)

        newton = xp.astype(slopes[each, j], beta.dtype) / xp.astype(curvatures[each, j], beta.dtype)
        beta_i, upper_i, beta_j, lower_j = beta[each, i], upper[each, i], beta[each, j], lower[each, j]
        step = rules.clipped_step(newton, beta_i, upper_i, beta_j, lower_j)
        risen, fallen = rules.risen(beta_i, step, upper_i), rules.fallen(beta_j, step, lower_j)
        beta = xp.where(moving & (variables == i), risen, xp.where(moving & (variables == j), fallen, beta))
        step = xp.astype(xp.where(moving, step, 0.0), gram.dtype)
        gradient = gradient - step * (row_i - gram[each, j, variables])
        steps = steps + xp.astype(moving, steps.dtype)
        idle_groups = 0
        if turn % smo_rules.MOMENTUM_PERIOD == 0:
            due = moving & (steps < max_steps[:, None])
            beta, gradient, history = _momentum_step(blocks, beta, gradient, history, due, rules, xp)
    return beta, steps[:, 0]


def _momentum_step(
    blocks: Blocks, beta: Any, gradient: Any, history: History, due: Any, rules: smo_rules.Rules, xp: Any
) -> tuple[Any, Any, History]:
    """Carry on along the move from the anchor. The gradient is linear, so only what bounds cut off needs entries."""
    lower, upper, move = blocks.lower, blocks.upper, beta - history.anchor
    here, at_anchor = (
        xp.sum(move * xp.astype(slopes, beta.dtype), axis=1, keepdims=True)
        for slopes in (gradient, history.anchor_gradient)
    )
    # Until plain steps have made up for a bad momentum step, there is no other. So each anchor is better than the last.
    gained = due & rules.has_gained(here, at_anchor)
    streak = xp.where(gained, rules.restarted(history.streak, here), 0.0)
    share, lands = rules.momentum(streak), streak > 0
    aim = rules.extrapolated(beta, history.anchor, share)
    landing = rules.clipped(aim, lower, upper)
    excess = aim - landing

    # The variable with the most room restores its group's sum. Counted from the block's start, that cannot drift.
    variables = xp.arange(beta.shape[1], device=compat.device(beta))
    for group in range(blocks.n_groups):
        member = rules.in_group(upper, group, blocks.n_groups)
        surplus = xp.sum(xp.where(member, landing - blocks.beta, 0.0), axis=1, keepdims=True)
        room = xp.where(member, rules.headroom(landing, lower, upper), 0.0)
        lands = lands & rules.absorbs(xp.max(room, axis=1, keepdims=True), surplus)
        shift = xp.where(variables == xp.argmax(room, axis=1, keepdims=True), surplus, 0.0)
        landing, excess = landing - shift, excess + shift

    onward = xp.astype(share, gradient.dtype) * (gradient - history.anchor_gradient)
    cut_off = xp.matmul(xp.astype(excess[:, None, :], gradient.dtype), blocks.gram)[:, 0, :]
    history = History(
        xp.where(gained, beta, history.anchor),
        xp.where(gained, gradient, history.anchor_gradient),
        xp.where(gained, streak + 1, xp.where(due, 0.0, history.streak)),
    )
    return xp.where(lands, landing, beta), xp.where(lands, gradient + onward + cut_off, gradient), history
