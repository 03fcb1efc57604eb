"""The loop of `portable.smo`, as one GPU kernel for a whole batch.

Each problem has a block of threads, and each thread keeps the gradient of a few variables in its registers. A step is
two searches over the block, for `i` and for `j`. Then the thread that has `j` does the step's float64 arithmetic, which
is slow on most cards, while the others fetch row `j`. So a step has three barriers.
"""

from functools import cache
from typing import Any

import cupy
import numpy as np
from cupyx import jit

from svm_xp.backends import costs
from svm_xp.backends.cuda.collectives import add, larger, over_block, over_lanes, sort_key
from svm_xp.backends.cuda.compiler import (
    WARP,
    Kernel,
    ballot,
    compute_capability,
    lowest_one,
    quotient,
    rawkernel,
    rawkernel_helper,
    reduce_max,
    registers,
    thread_count,
    thread_index,
)
from svm_xp.backends.portable import smo_rules
from svm_xp.backends.portable.smo import Blocks, curvature_floors

MAX_BLOCK = costs.CUDA.max_block
PER_THREAD = 4
PER_WARP = WARP * PER_THREAD  # A warp has so many variables in a row, and its lanes take them in turn.
UP, LOW = 1, 2  # A variable's sides, as bits. Those of the second group are two places higher.
LEAST_INT = -(2**31)

_rules = smo_rules.bind(rawkernel_helper, min, max, rawkernel_helper(smo_rules.choose))
can_rise, can_fall, in_group, gain, curvature, clipped_step, risen, fallen = _rules[:8]
has_gained, restarted, momentum, extrapolated, clipped, headroom, absorbs = _rules[8:]
block_sum = over_block(add, np.float64)


def smo(blocks: Blocks) -> tuple[Any, Any]:
    arguments = launch_arguments(blocks, cupy)
    n_problems, size = blocks.beta.shape
    kernel = kernel_for(blocks.gram.dtype.type, compute_capability() >= 80)
    kernel(n_problems, -(-size // PER_WARP) * WARP, *arguments)
    return arguments[-2:]


def launch_arguments(blocks: Blocks, xp: Any) -> tuple[Any, ...]:
    n_problems, size = blocks.beta.shape
    eps, tiny = map(blocks.gram.dtype.type, curvature_floors(np, blocks.gram.dtype))
    results = xp.empty((n_problems, size)), xp.empty(n_problems, np.int64)
    return *map(xp.ascontiguousarray, blocks[:-1]), np.int32(blocks.n_groups), np.int32(size), eps, tiny, *results


@rawkernel_helper
def variable(slot: Any) -> Any:
    """The variable that this thread has in a slot of its registers."""
    return (thread_index() >> 5) * PER_WARP + slot * WARP + (thread_index() & 31)


@rawkernel_helper
def sides_of(beta: Any, lower: Any, upper: Any, n_groups: Any) -> Any:
    sides = (UP if can_rise(beta, upper) else 0) | (LOW if can_fall(beta, lower) else 0)
    return sides if in_group(upper, 0, n_groups) else sides << 2


@cache
def argmax_for(dtype: Any, has_reduce_max: bool) -> Any:
    """The `index` that goes with the block's largest score, the lowest among ties. Each warp's best is left in `best`.

    Two calls in a row must use different arrays: a fast warp writes the next while a slow one still reads these.
    """
    warp_max, key_of, is_wide = (
        reduce_max if has_reduce_max else over_lanes(larger),
        sort_key(dtype),
        dtype == np.float64,
    )

    @rawkernel_helper
    def warp_argmax(score: Any, index: Any) -> Any:
        key = key_of(score)
        leads = np.int32(key >> 32) == warp_max(np.int32(key >> 32))
        if is_wide:
            rest = np.int32(key) ^ LEAST_INT if leads else LEAST_INT
            leads = leads & (rest == warp_max(rest))
        return -warp_max(-index if leads else LEAST_INT)

    @rawkernel_helper
    def block_argmax(score: Any, index: Any, best: Any, indices: Any) -> Any:
        if index == warp_argmax(score, index):
            best[thread_index() >> 5] = score
            indices[thread_index() >> 5] = index
        jit.syncthreads()
        warp = min(thread_index() & 31, (thread_count() >> 5) - 1)
        return warp_argmax(best[warp], indices[warp])

    return block_argmax


@cache
def momentum_step_for(entry_type: Any, has_reduce_max: bool) -> Any:
    block_argmax = argmax_for(np.float64, has_reduce_max)

    @rawkernel_helper
    def restore_sum(
        group: Any, n_groups: Any, size: Any, start: Any, lower: Any, upper: Any, landing: Any, excess: Any
    ) -> Any:
        """Give a group its sum again, and say whether there was room for that."""
        rooms = jit.shared_memory(np.float64, WARP)
        sinks = jit.shared_memory(np.int32, WARP)
        surplus = np.float64(0)
        most_room = np.float64(0)
        sink = variable(0)
        for slot in jit.range(PER_THREAD, unroll=True):
            t = variable(slot)
            if (t < size) & in_group(upper[t], group, n_groups):
                surplus += landing[slot] - start[t]
                room = headroom(landing[slot], lower[t], upper[t])
                if room > most_room:
                    most_room = room
                    sink = t
        surplus = block_sum(surplus, np.float64(0))
        sink = block_argmax(most_room, sink, rooms, sinks)
        for slot in jit.range(PER_THREAD, unroll=True):
            if variable(slot) == sink:
                landing[slot] -= surplus
                excess[slot] += surplus
        return absorbs(rooms[quotient(sink, PER_WARP)], surplus)

    @rawkernel_helper
    def momentum_step(
        gram: Any,
        gradient: Any,
        beta: Any,
        lower: Any,
        upper: Any,
        n_groups: Any,
        size: Any,
        start: Any,
        anchor: Any,
        anchor_gradient: Any,
        streak: Any,
    ) -> Any:
        """Move `beta` and `gradient` on, and return the new streak."""
        here = np.float64(0)
        at_anchor = np.float64(0)
        for slot in jit.range(PER_THREAD, unroll=True):
            move = beta[variable(slot)] - anchor[slot]
            here += move * np.float64(gradient[slot])
            at_anchor += move * np.float64(anchor_gradient[slot])
        here = block_sum(here, np.float64(0))
        if not has_gained(here, block_sum(at_anchor, np.float64(0))):
            return 0
        streak = restarted(streak, here)
        share = momentum(np.float64(streak))

        landing = registers(np.float64, PER_THREAD)
        excess = registers(np.float64, PER_THREAD)
        onward = registers(entry_type, PER_THREAD)
        for slot in jit.range(PER_THREAD, unroll=True):
            t = variable(slot)
            aim = extrapolated(beta[t], anchor[slot], share)
            landing[slot] = clipped(aim, lower[t], upper[t])
            excess[slot] = aim - landing[slot]
            onward[slot] = entry_type(share) * (gradient[slot] - anchor_gradient[slot])
            anchor[slot] = beta[t]
            anchor_gradient[slot] = gradient[slot]
        lands = streak > 0
        for group in range(n_groups):
            if lands:
                lands = restore_sum(group, n_groups, size, start, lower, upper, landing, excess)
        if not lands:
            return streak + 1

        excesses = jit.shared_memory(entry_type, MAX_BLOCK)
        cut_off = registers(entry_type, PER_THREAD)
        for slot in jit.range(PER_THREAD, unroll=True):
            excesses[variable(slot)] = entry_type(excess[slot])
            cut_off[slot] = 0
        jit.syncthreads()
        for first in range(0, size, WARP):
            rows = ballot(excesses[first + (thread_index() & 31)] != 0)
            while rows != 0:
                row = first + lowest_one(rows)
                rows &= rows - np.uint32(1)
                for slot in jit.range(PER_THREAD, unroll=True):
                    cut_off[slot] += excesses[row] * gram[row * size + min(variable(slot), size - 1)]
        for slot in jit.range(PER_THREAD, unroll=True):
            beta[variable(slot)] = landing[slot]
            gradient[slot] = gradient[slot] + onward[slot] + cut_off[slot]
        return streak + 1

    return momentum_step


@cache
def kernel_for(entry_type: Any, has_reduce_max: bool) -> Kernel:
    """The kernel for Gram matrices of `np.float32` or of `np.float64`."""
    block_argmax, momentum_step = argmax_for(entry_type, has_reduce_max), momentum_step_for(entry_type, has_reduce_max)

    # A gain only ranks the partners, so a float32 division may be off in its last bits.
    @rawkernel(MAX_BLOCK // PER_THREAD, ("--prec-div=false",))
    def pair_steps(
        grams: Any,
        gradients: Any,
        starts: Any,
        lowers: Any,
        uppers: Any,
        targets: Any,
        step_limits: Any,
        n_groups: Any,
        size: Any,
        eps: Any,
        tiny: Any,
        betas: Any,
        step_counts: Any,
    ) -> None:
        beta = jit.shared_memory(np.float64, MAX_BLOCK)
        lower = jit.shared_memory(np.float64, MAX_BLOCK)
        upper = jit.shared_memory(np.float64, MAX_BLOCK)
        sides = jit.shared_memory(np.int32, MAX_BLOCK)
        best = jit.shared_memory(entry_type, 2 * WARP)
        indices = jit.shared_memory(np.int32, 2 * WARP)
        last_step = jit.shared_memory(entry_type, 1)
        open_in_turn = jit.shared_memory(np.int32, 1)  # The last turn that had a pair beyond the target.
        gradient = registers(entry_type, PER_THREAD)
        diagonal = registers(entry_type, PER_THREAD)
        k_i = registers(entry_type, PER_THREAD)
        k_j = registers(entry_type, PER_THREAD)
        anchor = registers(np.float64, PER_THREAD)
        anchor_gradient = registers(entry_type, PER_THREAD)

        problem = np.int64(jit.blockIdx.x)
        first = problem * size
        gram = grams + first * size
        for slot in jit.range(PER_THREAD, unroll=True):
            t = variable(slot)
            own = min(t, size - 1)  # Slots that only fill up a warp have the last column, and cannot move.
            beta[t] = starts[first + own] if t < size else 0
            lower[t] = lowers[first + own] if t < size else 0
            upper[t] = uppers[first + own] if t < size else 0
            sides[t] = sides_of(beta[t], lower[t], upper[t], n_groups)
            gradient[slot] = gradients[first + own]
            diagonal[slot] = gram[own * size + own]
            anchor[slot] = beta[t]
            anchor_gradient[slot] = gradient[slot]
        if thread_index() == 0:
            open_in_turn[0] = -1
        target = entry_type(targets[problem])
        max_steps = np.int32(step_limits[problem])
        zero = entry_type(0)
        nothing = entry_type(-np.inf)

        steps = 0
        turn = 0
        next_momentum_turn = smo_rules.MOMENTUM_PERIOD
        streak = 0
        idle_groups = 0
        while (steps < max_steps) & (idle_groups < n_groups):
            group_shift = 2 * (turn & (n_groups - 1))
            score = nothing
            i = variable(0)
            for slot in jit.range(PER_THREAD, unroll=True):
                if ((sides[variable(slot)] >> group_shift & UP) != 0) & (gradient[slot] > score):
                    score = gradient[slot]
                    i = variable(slot)
            i = min(block_argmax(score, i, best, indices), size - 1)
            top = best[quotient(i, PER_WARP)]

            k_ii = gram[i * size + i]
            for slot in jit.range(PER_THREAD, unroll=True):
                k_i[slot] = gram[i * size + min(variable(slot), size - 1)]
            score = nothing
            partner = variable(0)
            steepest = zero
            partner_slope = zero
            partner_bend = zero
            for slot in jit.range(PER_THREAD, unroll=True):
                slope = top - gradient[slot] if (sides[variable(slot)] >> group_shift & LOW) != 0 else zero
                bend = curvature(k_ii, diagonal[slot], k_i[slot], eps, tiny)
                steepest = slope if slope > steepest else steepest
                if (slope > zero) & (gain(slope, bend) > score):
                    score = gain(slope, bend)
                    partner = variable(slot)
                    partner_slope = slope
                    partner_bend = bend
            if (ballot(steepest > target) != 0) & ((thread_index() & 31) == 0):
                jit.atomic_max(open_in_turn, 0, turn)
            j = min(block_argmax(score, partner, best + WARP, indices + WARP), size - 1)

            idle_groups += 1
            if open_in_turn[0] == turn:
                for slot in jit.range(PER_THREAD, unroll=True):
                    k_j[slot] = gram[j * size + min(variable(slot), size - 1)]
                if j == partner:
                    newton = np.float64(partner_slope) / np.float64(partner_bend)
                    step = clipped_step(newton, beta[i], upper[i], beta[j], lower[j])
                    beta_i = risen(beta[i], step, upper[i])
                    beta_j = fallen(beta[j], step, lower[j])
                    last_step[0] = entry_type(step)
                    sides[i] = sides_of(beta_i, lower[i], upper[i], n_groups)
                    sides[j] = sides_of(beta_j, lower[j], upper[j], n_groups)
                    beta[i] = beta_i
                    beta[j] = beta_j
                jit.syncthreads()
                for slot in jit.range(PER_THREAD, unroll=True):
                    gradient[slot] -= last_step[0] * (k_i[slot] - k_j[slot])
                steps += 1
                idle_groups = 0

            turn += 1
            if turn == next_momentum_turn:
                next_momentum_turn += smo_rules.MOMENTUM_PERIOD
                if (idle_groups == 0) & (steps < max_steps):
                    start = starts + first
                    streak = momentum_step(
                        gram, gradient, beta, lower, upper, n_groups, size, start, anchor, anchor_gradient, streak
                    )
                    for slot in jit.range(PER_THREAD, unroll=True):
                        t = variable(slot)
                        sides[t] = sides_of(beta[t], lower[t], upper[t], n_groups)

        for slot in jit.range(PER_THREAD, unroll=True):
            if variable(slot) < size:
                betas[first + variable(slot)] = beta[variable(slot)]
        if thread_index() == 0:
            step_counts[problem] = steps

    return pair_steps
