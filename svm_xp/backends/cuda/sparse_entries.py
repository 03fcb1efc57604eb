"""Kernel entries between chosen sparse points, and weighted sums of them.

A few neighbouring threads share an entry. They take the target's non-zeros in turn, and look each one up among the
source's by bisection, so no row is ever made dense.
"""

from functools import cache
from typing import Any

import numpy as np
from cupyx import jit

from svm_xp.backends.cuda.collectives import add, over_lanes
from svm_xp.backends.cuda.compiler import Kernel, quotient, rawkernel, rawkernel_helper, thread_index
from svm_xp.backends.cuda.gathering import THREADS, formula_parts, row_at
from svm_xp.backends.formula import Distance

LANES = 8
TARGETS, SOURCES = THREADS // LANES, 64  # Of a block. For sums it takes all the sources.
lane_sum = over_lanes(add, LANES)


@rawkernel_helper
def find(columns: Any, start: Any, stop: Any, column: Any) -> Any:
    """The place of `column` among the sorted ones from `start` to `stop`, or -1."""
    length = np.int32(stop - start)
    if length == 0:
        return np.int64(-1)
    while length > 1:
        half = length >> 1
        start += half if columns[start + half] <= column else 0
        length -= half
    return start if columns[start] == column else np.int64(-1)


@cache
def kernel_for(function: str | None, distance: Distance | None, dtype: Any, is_sum: bool) -> Kernel:
    term, entry = formula_parts(function, distance, dtype)
    is_distance = distance is not None

    @rawkernel(THREADS)
    def sparse_entries(
        left: Any,
        left_columns: Any,
        left_starts: Any,
        left_offsets: Any,
        right: Any,
        right_columns: Any,
        right_starts: Any,
        right_offsets: Any,
        degree: Any,
        source_table: Any,
        source_stride: Any,
        n_sources: Any,
        target_table: Any,
        target_stride: Any,
        n_targets: Any,
        weights: Any,
        out: Any,
    ) -> None:
        across = quotient(n_targets + TARGETS - 1, TARGETS)
        height = np.int64(SOURCES)
        if is_sum:
            height = n_sources
        down = quotient(n_sources + height - 1, height)
        band = quotient(np.int64(jit.blockIdx.x), across)
        problem = quotient(band, down)
        first_source = (band - problem * down) * height
        t = (jit.blockIdx.x - band * across) * TARGETS + quotient(thread_index(), LANES)
        lane = thread_index() & (LANES - 1)
        writes = (lane == 0) & (t < n_targets)
        j = row_at(target_table, target_stride, problem, min(t, n_targets - 1))
        start_j = right_starts[j]
        stop_j = right_starts[j + 1]

        weighted = np.float64(0)
        for s in range(first_source, min(first_source + height, n_sources)):
            if is_sum:  # noqa: SIM102  (The outer test is decided as the kernel is compiled.)
                if weights[problem * n_sources + s] == 0:
                    continue
            i = row_at(source_table, source_stride, problem, s)
            start_i = left_starts[i]
            stop_i = left_starts[i + 1]
            offsets = left_offsets[i] + right_offsets[j]
            total = dtype(0)
            for place in range(start_j + lane, stop_j, LANES):
                match = find(left_columns, start_i, stop_i, right_columns[place])
                total += term(left[match] if match >= 0 else dtype(0), right[place])
            if is_distance:  # A distance also counts the features that only the source has.
                for place in range(start_i + lane, stop_i, LANES):
                    if find(right_columns, start_j, stop_j, left_columns[place]) < 0:
                        total += term(left[place], dtype(0))
            elif lane == 0:
                total += offsets
            value = entry(lane_sum(total), offsets, degree)
            if is_sum:
                weighted += weights[problem * n_sources + s] * value
            elif writes:
                out[(problem * n_sources + s) * n_targets + t] = value
        if is_sum:  # noqa: SIM102
            if writes:
                out[problem * n_targets + t] = weighted

    return sparse_entries
