"""What the threads of a block work out together: reductions, and the largest k of many values.

Every thread of the block must make the call. No result depends on the order in which the warps run.
"""

from functools import cache
from typing import Any

import numpy as np
from cupyx import jit

from svm_xp.backends.cuda.compiler import (
    ALL_LANES,
    WARP,
    ballot,
    bits_of_float32,
    bits_of_float64,
    count_ones,
    quotient,
    rawkernel_helper,
    thread_count,
    thread_index,
)

DIGIT_BITS = 11
N_DIGITS = 2**DIGIT_BITS
DIGITS_PER_LANE = N_DIGITS // WARP


@rawkernel_helper
def add(first: Any, second: Any) -> Any:
    return first + second


@rawkernel_helper
def larger(first: Any, second: Any) -> Any:
    return max(first, second)


@rawkernel_helper
def smaller(first: Any, second: Any) -> Any:
    return min(first, second)


@cache
def over_lanes(combine: Any, n_lanes: int = WARP) -> Any:
    """`combine` over each `n_lanes` neighbouring threads, for all of them."""

    @rawkernel_helper
    def reduce_lanes(value: Any) -> Any:
        distance = n_lanes >> 1
        while distance > 0:
            value = combine(value, jit.shfl_xor_sync(ALL_LANES, value, distance))
            distance = distance >> 1
        return value

    return reduce_lanes


@cache
def over_block(combine: Any, dtype: Any) -> Any:
    """`combine` over the block, for every thread. It leaves a value unchanged by the `neutral` one."""
    over_warp = over_lanes(combine)

    @rawkernel_helper
    def reduce_block(value: Any, neutral: Any) -> Any:
        board = jit.shared_memory(dtype, WARP)
        lane = thread_index() & 31
        value = over_warp(value)
        if lane == 0:
            board[thread_index() >> 5] = value
        jit.syncthreads()
        value = board[lane] if lane < (thread_count() >> 5) else neutral
        jit.syncthreads()
        return over_warp(value)

    return reduce_block


@cache
def sort_key(dtype: Any) -> Any:
    """A value as an int64 of the same order. Only a float64 needs the lower half."""

    @rawkernel_helper
    def key_of_float64(value: Any) -> Any:
        bits = bits_of_float64(value)
        return -(bits & 0x7FFFFFFFFFFFFFFF) if bits < 0 else bits

    @rawkernel_helper
    def key_of_float32(value: Any) -> Any:
        bits = bits_of_float32(np.float32(value))
        return np.int64(-(bits & 0x7FFFFFFF) if bits < 0 else bits) << 32

    return key_of_float64 if dtype == np.float64 else key_of_float32


@rawkernel_helper
def count_before(votes: Any) -> Any:
    """How many earlier lanes of the warp are in a ballot."""
    return count_ones(votes & ((np.uint32(1) << np.uint32(thread_index() & 31)) - np.uint32(1)))


@rawkernel_helper
def _find_digit(histogram: Any, wanted: Any, found: Any) -> None:
    """One warp finds the digit of the `wanted`th largest key. It posts that, and how many keys have a larger one."""
    lane = thread_index()
    own = 0
    for place in jit.range(DIGITS_PER_LANE, unroll=4):
        own += histogram[lane * DIGITS_PER_LANE + ((place + lane) & (DIGITS_PER_LANE - 1))]  # Each in its own bank.
    above = 0
    for other in jit.range(WARP, unroll=4):
        count = jit.shfl_sync(ALL_LANES, own, other)
        above += count if other > lane else 0
    if (above < wanted) & (wanted <= above + own):
        digit = (lane + 1) * DIGITS_PER_LANE - 1
        while above + histogram[digit] < wanted:
            above += histogram[digit]
            digit -= 1
        found[0] = digit
        found[1] = above
        found[2] = histogram[digit]


@cache
def largest_first(dtype: Any) -> Any:
    """Order the places of `n` scores so that those of the `k` largest come first, and write `n_written` of them.

    It is a radix selection: each pass counts one digit of the keys that tie with the kth in all higher digits.
    """
    key_of, last_shift = sort_key(dtype), 0 if dtype == np.float64 else 32

    @rawkernel_helper
    def partition(scores: Any, n: Any, k: Any, out: Any, n_written: Any) -> None:
        histogram = jit.shared_memory(np.int32, N_DIGITS)
        found = jit.shared_memory(np.int32, 3)
        counts = jit.shared_memory(np.int32, 2 * WARP)
        thread = thread_index()
        lane = thread & 31
        size = np.int32(n)

        kth = np.int64(0)  # Its digits so far ...
        known = np.int64(0)  # ... which are these bits.
        wanted = np.int32(k)
        n_tied = size
        shift = 64
        while (wanted > 0) & (wanted < n_tied) & (shift > last_shift):
            sign = np.int32(shift == 64) * (N_DIGITS >> 1)  # Flipping it puts the highest digits in the keys' order.
            shift = max(shift - DIGIT_BITS, 0)
            for digit in range(thread, N_DIGITS, jit.blockDim.x):
                histogram[digit] = 0
            jit.syncthreads()
            for t in range(thread, size, jit.blockDim.x):
                key = key_of(scores[t])
                if (key & known) == kth:
                    jit.atomic_add(histogram, (np.int32(key >> shift) & (N_DIGITS - 1)) ^ sign, 1)
            jit.syncthreads()
            if thread < WARP:
                _find_digit(histogram, wanted, found)
            jit.syncthreads()
            kth |= np.int64(found[0] ^ sign) << shift
            known |= np.int64(N_DIGITS - 1) << shift
            wanted -= found[1]
            n_tied = found[2]

        # Each warp takes a stretch. It counts its larger and its tied keys, then writes them after the earlier warps'.
        stretch = np.int32(quotient(size + thread_count() - 1, thread_count())) * WARP
        first = (thread >> 5) * stretch
        stop = min(first + stretch, size)
        larger_before = np.int32(0)
        tied_before = np.int32(0)
        for t in range(first + lane, stop, WARP):
            key = key_of(scores[t]) & known
            larger_before += np.int32(key > kth)
            tied_before += np.int32(key == kth)
        larger_before = warp_sum(larger_before)
        tied_before = warp_sum(tied_before)
        if lane == 0:
            counts[thread >> 5] = larger_before
            counts[WARP + (thread >> 5)] = tied_before
        jit.syncthreads()
        larger_before = warp_sum(counts[lane] if lane < (thread >> 5) else 0)
        tied_before = warp_sum(counts[WARP + lane] if lane < (thread >> 5) else 0)
        n_larger = np.int32(k) - wanted
        for start in range(first, stop, WARP):
            t = start + lane
            key = key_of(scores[min(t, size - 1)]) & known
            are_larger = ballot((t < stop) & (key > kth))
            are_tied = ballot((t < stop) & (key == kth))
            rank = larger_before + count_before(are_larger)
            tied_rank = tied_before + count_before(are_tied)
            place = rank if key > kth else n_larger + (tied_rank if key == kth else n_tied + t - rank - tied_rank)
            if (t < stop) & (place < n_written):
                out[place] = t
            larger_before += count_ones(are_larger)
            tied_before += count_ones(are_tied)
        jit.syncthreads()

    return partition


warp_sum = over_lanes(add)
