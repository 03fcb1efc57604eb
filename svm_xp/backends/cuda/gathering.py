"""What the kernels on chosen rows share: tables of rows, lists of those that have a weight, and the formulas."""

from functools import cache
from typing import Any

import cupy
import numpy as np
from cupyx import jit

from svm_xp.backends.cuda.collectives import count_before
from svm_xp.backends.cuda.compiler import WARP, ballot, count_ones, rawkernel_helper, thread_index
from svm_xp.backends.formula import Distance

THREADS = 256
RUN = 1024  # So many sources are listed at a time, and summed in the entries' own precision.
NO_TABLE = -1  # In place of a table's stride: the rows are taken as they stand.


@rawkernel_helper
def row_at(table: Any, stride: Any, problem: Any, place: Any) -> Any:
    return np.int64(place) if stride == NO_TABLE else table[problem * stride + place]


@rawkernel_helper
def list_sources(
    table: Any, stride: Any, count: Any, problem: Any, weights: Any, first: Any, rows: Any, kept: Any
) -> Any:
    """List the `rows` of one run that have a weight, in order, and their weights in `kept`. Return how many."""
    counts = jit.shared_memory(np.int32, THREADS // WARP)
    n_listed = 0
    for start in range(first, min(first + RUN, count), THREADS):
        place = start + thread_index()
        weight = weights[problem * count + place] if place < count else 0
        have_weight = ballot(weight != 0)
        if (thread_index() & 31) == 0:
            counts[thread_index() >> 5] = count_ones(have_weight)
        jit.syncthreads()
        slot = n_listed + count_before(have_weight)
        for warp in range(THREADS // WARP):
            slot += counts[warp] if warp < (thread_index() >> 5) else 0
            n_listed += counts[warp]
        if weight != 0:
            rows[slot] = row_at(table, stride, problem, place)
            kept[slot] = weight
        jit.syncthreads()
    return n_listed


@cache
def formula_parts(function: str | None, distance: Distance | None, dtype: Any) -> tuple[Any, Any]:
    """A `Formula` as two helpers: what one feature adds to a comparison, and the entry for the total.

    The second is also given the sum of the two points' offsets.
    """
    ufunc = cupy.positive if function in (None, "tanimoto") else getattr(cupy, function)
    power, is_chi2 = distance.power if distance else 0, distance is Distance.CHI2
    factor, tiny = dtype(-1 / power if power else 1), np.finfo(dtype).smallest_normal

    @rawkernel_helper
    def term(left: Any, right: Any) -> Any:
        if power == 0:
            return left * right
        difference = left - right
        if is_chi2:
            return difference / (left + right + tiny) * difference
        if power == 1:
            return cupy.abs(difference)
        return difference * difference

    @rawkernel_helper
    def entry(total: Any, offsets: Any, degree: Any) -> Any:
        if function == "tanimoto":
            return (tiny - offsets + total) / (tiny - offsets - total)
        elif function == "pow":
            return ufunc(factor * total, dtype(degree))
        else:  # Without this, `cupyx.jit` would translate the next line for "pow" too.
            return ufunc(factor * total)

    return term, entry
