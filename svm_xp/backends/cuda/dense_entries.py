"""Kernel entries between chosen dense points, and weighted sums of them that store no entry.

As in a matrix product, a block takes a tile of 64 sources by 128 targets, brings their features to shared memory a few
at a time, and keeps 4 by 8 entries in each thread's registers.
"""

from functools import cache
from typing import Any

import numpy as np
from cupyx import jit

from svm_xp.backends.cuda.compiler import (
    ALL_LANES,
    WARP,
    Kernel,
    quotient,
    rawkernel,
    rawkernel_helper,
    registers,
    thread_index,
)
from svm_xp.backends.cuda.gathering import RUN, THREADS, formula_parts, list_sources, row_at
from svm_xp.backends.formula import Distance

SOURCES, TARGETS, FEATURES = 64, 128, 16
OWN_SOURCES, OWN_TARGETS = 4, 8
PADDING = 4  # Spreads a column of shared memory over the banks, and keeps rows aligned for loads of four.


@rawkernel_helper
def own_source(slot: Any) -> Any:
    return (thread_index() >> 4) * OWN_SOURCES + slot


@rawkernel_helper
def own_target(slot: Any) -> Any:
    """Two runs of four, so that neighbouring threads read neighbouring memory."""
    return (slot >> 2) * (TARGETS >> 1) + (thread_index() & 15) * 4 + (slot & 3)


@rawkernel_helper
def list_rows(table: Any, stride: Any, count: Any, problem: Any, first: Any, rows: Any, length: Any) -> None:
    if thread_index() < length:
        rows[thread_index()] = row_at(table, stride, problem, min(first + thread_index(), count - 1))
    jit.syncthreads()


@cache
def kernels_for(function: str | None, distance: Distance | None, dtype: Any) -> tuple[Kernel, Kernel]:
    term, entry = formula_parts(function, distance, dtype)
    n_unused = 2 if distance else 0  # Distances ignore the two columns of the offsets.

    @rawkernel_helper
    def entry_of(total: Any, left: Any, source: Any, right: Any, target: Any, width: Any, degree: Any) -> Any:
        """The compiler drops the reading of offsets that the formula does not use."""
        return entry(total, left[(source + 1) * width - 2] + right[(target + 1) * width - 2], degree)

    @rawkernel_helper
    def compare_tile(
        left: Any, sources: Any, n_sources: Any, right: Any, targets: Any, width: Any, has_targets: Any, totals: Any
    ) -> None:
        """`has_targets` says that the last call had the same targets."""
        source_features = jit.shared_memory(dtype, FEATURES * (SOURCES + PADDING), 32)
        target_features = jit.shared_memory(dtype, FEATURES * (TARGETS + PADDING), 32)
        for slot in jit.range(OWN_SOURCES * OWN_TARGETS, unroll=True):
            totals[slot] = 0
        n_features = np.int32(width) - n_unused
        own = thread_index() & 15
        for first in range(0, n_features, FEATURES):
            column = min(first + own, n_features - 1)
            swapped = column if column < width - 2 else 2 * np.int32(width) - 3 - column  # See `DensePoints`.
            for part in jit.range(SOURCES >> 4, unroll=True):
                row = 16 * part + (thread_index() >> 4)
                source_features[own * (SOURCES + PADDING) + row] = left[
                    sources[min(row, n_sources - 1)] * width + swapped
                ]
            if not (has_targets and n_features <= FEATURES):
                for part in jit.range(TARGETS >> 4, unroll=True):
                    row = 16 * part + (thread_index() >> 4)
                    target_features[own * (TARGETS + PADDING) + row] = right[targets[row] * width + column]
            jit.syncthreads()
            for feature in range(FEATURES if first + FEATURES < n_features else n_features - first):
                for s in jit.range(OWN_SOURCES, unroll=True):
                    for t in jit.range(OWN_TARGETS, unroll=True):
                        totals[s * OWN_TARGETS + t] += term(
                            source_features[feature * (SOURCES + PADDING) + own_source(s)],
                            target_features[feature * (TARGETS + PADDING) + own_target(t)],
                        )
            jit.syncthreads()

    @rawkernel(THREADS)
    def dense_entries(
        left: Any,
        right: Any,
        width: Any,
        degree: Any,
        source_table: Any,
        source_stride: Any,
        n_sources: Any,
        target_table: Any,
        target_stride: Any,
        n_targets: Any,
        out: Any,
    ) -> None:
        sources = jit.shared_memory(np.int32, SOURCES)
        targets = jit.shared_memory(np.int32, TARGETS)
        totals = registers(dtype, OWN_SOURCES * OWN_TARGETS)
        across = quotient(n_targets + TARGETS - 1, TARGETS)
        down = quotient(n_sources + SOURCES - 1, SOURCES)
        band = quotient(np.int64(jit.blockIdx.x), across)
        problem = quotient(band, down)
        first_source = (band - problem * down) * SOURCES
        first_target = (jit.blockIdx.x - band * across) * TARGETS
        list_rows(source_table, source_stride, n_sources, problem, first_source, sources, SOURCES)
        list_rows(target_table, target_stride, n_targets, problem, first_target, targets, TARGETS)
        compare_tile(left, sources, SOURCES, right, targets, width, False, totals)
        for s in jit.range(OWN_SOURCES, unroll=True):
            row = problem * n_sources + first_source + own_source(s)
            for t in jit.range(OWN_TARGETS, unroll=True):
                if (first_source + own_source(s) < n_sources) & (first_target + own_target(t) < n_targets):
                    out[row * n_targets + first_target + own_target(t)] = entry_of(
                        totals[s * OWN_TARGETS + t],
                        left,
                        sources[own_source(s)],
                        right,
                        targets[own_target(t)],
                        width,
                        degree,
                    )

    @rawkernel(THREADS)
    def dense_sums(
        left: Any,
        right: Any,
        width: Any,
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
        sources = jit.shared_memory(np.int32, RUN)
        kept = jit.shared_memory(dtype, RUN)
        targets = jit.shared_memory(np.int32, TARGETS)
        of_warps = jit.shared_memory(np.float64, THREADS // WARP * TARGETS)
        totals = registers(dtype, OWN_SOURCES * OWN_TARGETS)
        of_run = registers(dtype, OWN_TARGETS)
        across = quotient(n_targets + TARGETS - 1, TARGETS)
        problem = quotient(np.int64(jit.blockIdx.x), across)
        first_target = (jit.blockIdx.x - problem * across) * TARGETS
        list_rows(target_table, target_stride, n_targets, problem, first_target, targets, TARGETS)
        for place in range(thread_index(), THREADS // WARP * TARGETS, THREADS):
            of_warps[place] = 0

        for run in range(0, n_sources, RUN):
            n_listed = list_sources(source_table, source_stride, n_sources, problem, weights, run, sources, kept)
            for t in jit.range(OWN_TARGETS, unroll=True):
                of_run[t] = 0
            for first in range(0, n_listed, SOURCES):
                compare_tile(left, sources + first, n_listed - first, right, targets, width, first > 0, totals)
                for s in jit.range(OWN_SOURCES, unroll=True):
                    if first + own_source(s) < n_listed:
                        source = sources[first + own_source(s)]
                        for t in jit.range(OWN_TARGETS, unroll=True):
                            of_run[t] += kept[first + own_source(s)] * entry_of(
                                totals[s * OWN_TARGETS + t], left, source, right, targets[own_target(t)], width, degree
                            )
            for t in jit.range(OWN_TARGETS, unroll=True):  # The two halves of a warp have the same targets.
                of_run[t] += jit.shfl_xor_sync(ALL_LANES, of_run[t], 16)
                if (thread_index() & 16) == 0:
                    of_warps[(thread_index() >> 5) * TARGETS + own_target(t)] += np.float64(of_run[t])

        jit.syncthreads()
        if thread_index() < min(n_targets - first_target, TARGETS):
            total = np.float64(0)
            for warp in range(THREADS // WARP):
                total += of_warps[warp * TARGETS + thread_index()]
            out[problem * n_targets + first_target + thread_index()] = total

    return dense_entries, dense_sums
