"""The loop of `portable.smo`, as one GPU kernel for a whole batch.

Each problem has a block of threads, and each thread keeps one variable in its registers. A step
is two reductions over the block, with one barrier each. A reduction's winners pass through
shared memory together with what the step needs to know of them, so no third barrier is needed.

In `cupyx.jit` a variable keeps the type of its first value, and `~` is not a logical not.
"""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from cupyx import jit
from cupyx.jit import _internal_types

from svm_xp.backends.cuda.backend import MAX_BLOCK
from svm_xp.backends.portable import smo_rules


def _rawkernel(function: Callable[..., Any], *, device: bool = True) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # CuPy calls the interface experimental.
        return jit.rawkernel(device=device)(function)


class _CapRegisters(_internal_types.BuiltinFunc):
    """A statement that gives `pair_steps` launch bounds, for which `rawkernel` has no option.

    A block has 65,536 registers. Without bounds, some compilers take more on some cards, and the launch fails.
    """

    def call_const(self, env: Any) -> Any:
        env.generated.add_code(f"#define pair_steps __launch_bounds__({MAX_BLOCK}, 1) pair_steps")
        return _internal_types.Constant(None)


cap_registers: Any = _CapRegisters()
_rules = smo_rules.bind(_rawkernel, min, max, _rawkernel(smo_rules.choose))
can_rise, can_fall, in_group, gain, curvature, clipped_step = _rules[:6]
has_gained, restarted, momentum, extrapolate, headroom, absorbs = _rules[6:]


@_rawkernel
def warp_argmax(score: Any, index: Any) -> Any:
    """The largest score in the warp and its index, the lowest among ties, for every thread."""
    distance = 16
    while distance > 0:
        other_score = jit.shfl_xor_sync(0xFFFFFFFF, score, distance)
        other_index = jit.shfl_xor_sync(0xFFFFFFFF, index, distance)
        if (other_score > score) | ((other_score == score) & (other_index < index)):
            score = other_score
            index = other_index
        distance = distance >> 1
    return score, index


@_rawkernel
def block_argmax(score: Any, first: Any, second: Any, third: Any, board: Any) -> Any:
    """The thread with the largest score, and the three facts that it posted.

    Two calls in a row must use different boards: a fast warp writes the next one while a
    slow warp still reads this one.
    """
    thread = np.int32(jit.threadIdx.x)
    warp = thread >> 5
    _, winner = warp_argmax(score, thread)
    if thread == winner:
        board[warp] = score
        board[32 + warp] = thread
        board[64 + warp] = first
        board[96 + warp] = second
        board[128 + warp] = third
    jit.syncthreads()
    warp = min(thread & 31, np.int32(jit.blockDim.x >> 5) - 1)
    _, warp = warp_argmax(board[warp], warp)
    return np.int32(board[32 + warp]), board[64 + warp], board[96 + warp], board[128 + warp]


@_rawkernel
def warp_sum(value: Any) -> Any:
    distance = 16
    while distance > 0:
        value += jit.shfl_xor_sync(0xFFFFFFFF, value, distance)
        distance = distance >> 1
    return value


@_rawkernel
def block_sum(value: Any, board: Any) -> Any:
    """The sum over the block, for every thread. Boards take turns, as in `block_argmax`."""
    thread = np.int32(jit.threadIdx.x)
    lane = thread & 31
    value = warp_sum(value)
    if lane == 0:
        board[thread >> 5] = value
    jit.syncthreads()
    return warp_sum(board[lane] if lane < np.int32(jit.blockDim.x >> 5) else np.float64(0))


@_rawkernel
def restore_sums(
    landing: Any,
    excess: Any,
    start: Any,
    lower: Any,
    upper: Any,
    real: Any,
    n_groups: Any,
    board: Any,
    other_board: Any,
) -> Any:
    """A momentum step's landing and excess once each group has its sum again, and whether there was room for that."""
    thread = np.int32(jit.threadIdx.x)
    lands = True
    for group in range(n_groups):
        member = real & in_group(upper, group, n_groups)
        surplus = block_sum(landing - start if member else np.float64(0), board)
        room = headroom(landing, lower, upper) if member else np.float64(0)
        sink, room, _, _ = block_argmax(room, room, room, room, other_board)
        lands = lands & absorbs(room, surplus)
        if thread == sink:
            landing -= surplus
            excess += surplus
    return landing, excess, lands


@cache
def kernel_for(entry_type: Any) -> Any:
    """The kernel for Gram matrices of `np.float32` or of `np.float64`."""

    def pair_steps(
        gram: Any,
        gradients: Any,
        betas: Any,
        lowers: Any,
        uppers: Any,
        targets: Any,
        step_limits: Any,
        n_groups: Any,
        size: Any,
        eps: Any,
        tiny: Any,
        step_counts: Any,
    ) -> None:
        cap_registers()
        up_board = jit.shared_memory(np.float64, 160)
        partner_board = jit.shared_memory(np.float64, 160)
        diagonal = jit.shared_memory(entry_type, MAX_BLOCK)
        excesses = jit.shared_memory(entry_type, MAX_BLOCK)
        # The next three are a thread's own, but only momentum needs them, and a thread has few registers.
        starts = jit.shared_memory(np.float64, MAX_BLOCK)
        anchors = jit.shared_memory(np.float64, MAX_BLOCK)
        anchor_gradients = jit.shared_memory(entry_type, MAX_BLOCK)
        open_in_turn = jit.shared_memory(np.int32, 1)  # The last turn that had a pair beyond the target.

        problem = np.int64(jit.blockIdx.x)
        thread = np.int32(jit.threadIdx.x)
        real = thread < size  # Threads that only fill up a warp shadow the last variable.
        own = min(thread, size - 1)
        first = problem * size
        gradient = gradients[first + own]
        beta = betas[first + own]
        lower = lowers[first + own]
        upper = uppers[first + own]
        diagonal[thread] = gram[(first + own) * size + own]
        starts[thread] = beta
        anchors[thread] = beta
        anchor_gradients[thread] = gradient
        if thread == 0:
            open_in_turn[0] = -1
        target = targets[problem]
        max_steps = np.int32(step_limits[problem])
        zero = eps - eps
        nothing = -(eps / zero)

        steps = 0
        turn = 0
        streak = 0
        idle_groups = 0
        while (steps < max_steps) & (idle_groups < n_groups):
            member = real & in_group(upper, turn & (n_groups - 1), n_groups)
            rising = gradient if member & can_rise(beta, upper) else nothing
            i, top, beta_i, upper_i = block_argmax(rising, rising, beta, upper, up_board)

            k_i = gram[(first + min(i, size - 1)) * size + own]
            slope = entry_type(top) - gradient if member & can_fall(beta, lower) else zero
            if slope > target:
                jit.atomic_max(open_in_turn, 0, turn)
            bend = curvature(diagonal[i], diagonal[thread], k_i, eps, tiny)
            score = gain(slope, bend) if slope > zero else nothing
            newton = np.float64(slope) / np.float64(bend)
            j, newton, beta_j, lower_j = block_argmax(score, newton, beta, lower, partner_board)

            idle_groups += 1
            if open_in_turn[0] == turn:
                step, risen, fallen = clipped_step(newton, beta_i, upper_i, beta_j, lower_j)
                beta = risen if thread == i else (fallen if thread == j else beta)
                gradient -= entry_type(step) * (k_i - gram[(first + j) * size + own])
                steps += 1
                idle_groups = 0
            turn += 1

            if (turn % smo_rules.MOMENTUM_PERIOD == 0) & (idle_groups == 0) & (steps < max_steps):
                move = beta - anchors[thread] if real else np.float64(0)
                here = block_sum(move * np.float64(gradient), up_board)
                at_anchor = block_sum(move * np.float64(anchor_gradients[thread]), partner_board)
                gained = has_gained(here, at_anchor)
                streak = restarted(streak, here) if gained else 0
                if gained:
                    share = momentum(np.float64(streak))
                    onward = entry_type(share) * (gradient - anchor_gradients[thread])
                    landing, excess = extrapolate(beta, anchors[thread], share, lower, upper)
                    anchors[thread] = beta
                    anchor_gradients[thread] = gradient
                    landing, excess, lands = restore_sums(
                        landing, excess, starts[thread], lower, upper, real, n_groups, up_board, partner_board
                    )
                    if lands & (streak > 0):
                        excesses[thread] = entry_type(excess)
                        jit.syncthreads()
                        cut_off = zero
                        for row in range(size):
                            if excesses[row] != zero:
                                cut_off += excesses[row] * gram[(first + row) * size + own]
                        beta = landing
                        gradient = gradient + onward + cut_off
                    streak += 1

        jit.syncthreads()  # Shadow threads have read the last variable before it is written.
        if real:
            betas[first + own] = beta
        if thread == 0:
            step_counts[problem] = steps

    return _rawkernel(pair_steps, device=False)
