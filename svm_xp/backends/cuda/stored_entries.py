"""Entries of a stored matrix in chosen rows and columns, and weighted sums of them: a gather-multiply-add."""

from functools import cache
from typing import Any

import numpy as np
from cupyx import jit

from svm_xp.backends.cuda.compiler import Kernel, quotient, rawkernel, thread_index
from svm_xp.backends.cuda.gathering import RUN, THREADS, list_sources, row_at


@cache
def kernels_for(dtype: Any) -> tuple[Kernel, Kernel]:
    @rawkernel(THREADS)
    def stored_entries(
        matrix: Any,
        width: Any,
        source_table: Any,
        source_stride: Any,
        n_sources: Any,
        target_table: Any,
        target_stride: Any,
        n_targets: Any,
        out: Any,
    ) -> None:
        block = np.int64(jit.blockIdx.x)
        problem = quotient(block, n_sources)
        row = matrix + row_at(source_table, source_stride, problem, block - problem * n_sources) * width
        for t in range(thread_index(), n_targets, THREADS):
            out[block * n_targets + t] = row[row_at(target_table, target_stride, problem, t)]

    @rawkernel(THREADS)
    def stored_sums(
        matrix: Any,
        width: Any,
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
        across = quotient(n_targets + THREADS - 1, THREADS)
        problem = quotient(np.int64(jit.blockIdx.x), across)
        t = (jit.blockIdx.x - problem * across) * THREADS + thread_index()
        column = matrix + row_at(target_table, target_stride, problem, min(t, n_targets - 1))
        total = np.float64(0)
        for run in range(0, n_sources, RUN):
            n_listed = list_sources(source_table, source_stride, n_sources, problem, weights, run, sources, kept)
            for first in range(0, n_listed, 16):  # Sixteen loads are under way at once.
                part = dtype(0)
                for slot in jit.range(16, unroll=True):
                    value = column[sources[min(first + slot, n_listed - 1)] * width]
                    part += kept[first + slot] * value if first + slot < n_listed else 0
                total += np.float64(part)
        if t < n_targets:
            out[problem * n_targets + t] = total

    return stored_entries, stored_sums
