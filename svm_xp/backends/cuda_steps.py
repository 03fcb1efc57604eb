"""The pair-step loop of `array_steps`, as one GPU kernel for a whole batch.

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

from svm_xp.backends import smo_rules


def _rawkernel(function: Callable[..., Any], *, device: bool = True) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # CuPy calls the interface experimental.
        return jit.rawkernel(device=device)(function)


can_rise, can_fall, in_group, gain, curvature, clipped_step = smo_rules.bind(
    _rawkernel, min, max, _rawkernel(smo_rules.choose)
)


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
        riser_board = jit.shared_memory(np.float64, 160)
        partner_board = jit.shared_memory(np.float64, 160)
        diagonal = jit.shared_memory(entry_type, 1024)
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
        k_own = gram[(first + own) * size + own]
        diagonal[thread] = k_own
        if thread == 0:
            open_in_turn[0] = -1
        target = targets[problem]
        max_steps = np.int32(step_limits[problem])
        zero = eps - eps
        nothing = -(eps / zero)

        steps = 0
        turn = 0
        idle_groups = 0
        while (steps < max_steps) & (idle_groups < n_groups):
            member = real & in_group(upper, turn & (n_groups - 1), n_groups)
            rising = gradient if member & can_rise(beta, upper) else nothing
            i, top, beta_i, upper_i = block_argmax(rising, rising, beta, upper, riser_board)

            k_i = gram[(first + min(i, size - 1)) * size + own]
            slope = entry_type(top) - gradient if member & can_fall(beta, lower) else zero
            if slope > target:
                jit.atomic_max(open_in_turn, 0, turn)
            bend = curvature(diagonal[i], k_own, k_i, eps, tiny)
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

        jit.syncthreads()  # Shadow threads have read the last variable before it is written.
        if real:
            betas[first + own] = beta
        if thread == 0:
            step_counts[problem] = steps

    return _rawkernel(pair_steps, device=False)
