"""Weighted sums of kernel entries, fused so that no entry leaves the fastest cache.

The targets are laid out a panel at a time, one target in each lane of a vector. Sources go two at a time, and cost
one multiply-add of that vector for each non-zero. For the Gaussian kernel, the bounding boxes of a chunk of
sources and a leaf of targets show when all their entries are negligible.
"""

from typing import Any

import numpy as np

from svm_xp.backends.numba.compiler import helper, loop, summing_helper
from svm_xp.backends.numba.elementwise import exp2, raise_to, unit_for
from svm_xp.backends.numba.rows import Rows, extent, spread
from svm_xp.backends.numba.vectors import NARROW_VECTOR_BYTES, add_scaled, aligned_zeros, store
from svm_xp.backends.numba.vectors import load_narrow as load

CHUNK, LEAF = 64, 256  # Sources and targets that share a bounding box.


@loop
def add_kernel_sums(
    sources: Rows, weights: Any, targets: Rows, n_columns: int, degree: int, far: float, out: Any
) -> None:
    """`out += weights @ f(products)`, where `f` is the power `degree`, or `exp` if that is negative.

    Pairs whose squared distance is beyond `far` may be left out.
    """
    dtype, n_sources = weights.dtype, sources.rows.size
    width, n_chunks = NARROW_VECTOR_BYTES // weights.itemsize, -(-n_sources // CHUNK)
    size = n_sources + 1
    for i in range(n_sources):
        size += extent(sources, i)[1]
    packed = np.empty(n_sources + 1, np.uint32), np.empty(size, np.uint32), np.empty((size, 2), dtype)
    unit = unit_for(degree)
    _pack(sources, n_columns, width, unit, packed, np.zeros((n_columns, 2), dtype))

    is_used = np.zeros((n_chunks, len(weights)), np.bool_)
    for p in range(len(weights)):
        for i in range(n_sources):
            is_used[i // CHUNK, p] |= weights[p, i] != 0
    n_pairs, skips = (n_sources + 1) // 2, far < np.inf
    boxes, counts = np.empty(((n_pairs + n_chunks + 1) * skips, 2, n_columns), dtype), np.empty(n_columns, np.int32)
    for pair in range(n_pairs * skips):
        _bound(sources, 2 * pair, min(n_sources, 2 * pair + 2), boxes[pair], counts)
    for chunk in range(n_chunks * skips):
        _bound(sources, chunk * CHUNK, min(n_sources, (chunk + 1) * CHUNK), boxes[n_pairs + chunk], counts)
    # The pairs of sources that the present leaf needs, and where each chunk's start among them.
    near = np.arange(n_pairs)
    near_starts = np.minimum(np.arange(n_chunks + 1) * (CHUNK // 2), n_pairs)

    panel = aligned_zeros((n_columns + 3) * width, weights)  # Its last row stays zero.
    panel[n_columns * width : (n_columns + 1) * width] = 1
    tile, scratch = aligned_zeros(CHUNK * width, weights), aligned_zeros(CHUNK * width, weights)
    for leaf in range(0, targets.rows.size, LEAF):
        stop = min(leaf + LEAF, targets.rows.size)
        if skips:
            _bound(targets, leaf, stop, boxes[-1], counts)
            _list_near_pairs(boxes, far, near, near_starts)
        for first in range(leaf, stop if near_starts[-1] else 0, width):
            count = min(width, stop - first)
            spread(targets, first, count, n_columns, width, panel, unit)
            for chunk in range(n_chunks):
                pairs = near[near_starts[chunk] : near_starts[chunk + 1]]
                if pairs.size:
                    _fill_tile(packed, pairs, panel, n_columns, width, degree, tile, scratch)
                    for p in range(len(weights)):
                        if is_used[chunk, p]:
                            _add_tile(weights[p], pairs, tile, panel, width, scratch, out[p, first : first + count])
            if not targets.stride:
                spread(targets, first, count, n_columns, width, panel, 0.0)


@helper
def _pack(sources: Rows, n_columns: int, width: int, unit: float, packed: Any, pair: Any) -> None:
    """For each two sources, list the places in the panel that either needs, with both their values times `unit`."""
    starts, places, values = packed
    starts[0] = size = 0
    for first in range(0, sources.rows.size, 2):
        both = range(first, min(first + 2, sources.rows.size))
        places[size], values[size, 1] = n_columns * width, 0
        for i in both:
            values[size, i - first] = unit * sources.offsets[sources.rows[i]]
            start, count, first_column = extent(sources, i)
            for at in range(count):
                pair[sources.columns[first_column + at], i - first] = unit * sources.values[start + at]
        size += 1
        for i in both:
            start, count, first_column = extent(sources, i)
            for column in sources.columns[first_column : first_column + count]:
                places[size], values[size, 0], values[size, 1] = column * width, pair[column, 0], pair[column, 1]
                size += (pair[column, 0] != 0) | (pair[column, 1] != 0)
                pair[column, 0] = pair[column, 1] = 0
        starts[first // 2 + 1] = size


@helper
def _bound(side: Rows, begin: int, end: int, box: Any, counts: Any) -> None:
    """The least and the greatest value of each column in these rows."""
    for column in range(counts.size):
        box[0, column], box[1, column], counts[column] = np.inf, -np.inf, 0
    for i in range(begin, end):
        start, count, first_column = extent(side, i)
        for at in range(count):
            # Unsigned indices spare Numba's check for negative ones.
            own, value = np.uint64(side.columns[np.uint64(first_column + at)]), side.values[np.uint64(start + at)]
            box[0, own], box[1, own] = min(box[0, own], value), max(box[1, own], value)
            counts[own] += 1
    for column in range(counts.size):
        if counts[column] < end - begin:
            box[0, column], box[1, column] = min(box[0, column], 0), max(box[1, column], 0)


@helper
def _list_near_pairs(boxes: Any, far: float, near: Any, near_starts: Any) -> None:
    """`boxes` has those of the pairs, then of the chunks, then of the leaf."""
    count = 0
    for chunk in range(near_starts.size - 1):
        if not _squared_gap(boxes[near.size + chunk], boxes[-1]) > far:
            for pair in range(chunk * CHUNK // 2, min(near.size, (chunk + 1) * CHUNK // 2)):
                near[count] = pair
                count += not _squared_gap(boxes[pair], boxes[-1]) > far
        near_starts[chunk + 1] = count


@summing_helper
def _squared_gap(box: Any, other: Any) -> Any:
    total = zero = box[0, 0] - box[0, 0]
    for column in range(box.shape[1]):
        gap = max(max(box[0, column] - other[1, column], other[0, column] - box[1, column]), zero)
        total += gap * gap
    return total


@helper
def _fill_tile(
    packed: Any, pairs: Any, panel: Any, n_columns: int, width: int, degree: int, tile: Any, scratch: Any
) -> None:
    starts, places, values = packed
    for number in range(pairs.size):
        pair = np.uint64(pairs[number])
        first = second = load(panel, (n_columns + 1) * width)
        for at in range(np.uint64(starts[pair]), np.uint64(starts[pair + np.uint64(1)])):
            column = load(panel, places[at])
            first, second = add_scaled(first, values[at, 0], column), add_scaled(second, values[at, 1], column)
        store(tile, 2 * number * width, first)
        store(tile, (2 * number + 1) * width, second)
    if degree < 0:  # In a pass of its own, since it needs all the registers.
        for row in range(2 * pairs.size):
            store(tile, row * width, exp2(load(tile, row * width), False))
    else:
        raise_to(tile[: 2 * pairs.size * width], degree, scratch)


@helper
def _add_tile(weights: Any, pairs: Any, tile: Any, panel: Any, width: int, scratch: Any, out: Any) -> None:
    """A chunk is summed in the entries' precision, and the chunks in that of `out`."""
    first = second = load(panel, panel.size - width)
    for number in range(pairs.size):
        source = np.uint64(2 * pairs[number])
        first = add_scaled(first, weights[source], load(tile, 2 * number * width))
        if source + np.uint64(1) < weights.size:
            second = add_scaled(second, weights[source + np.uint64(1)], load(tile, (2 * number + 1) * width))
    store(scratch, 0, first)
    store(scratch, width, second)
    for lane in range(out.size):
        out[lane] += scratch[lane] + scratch[np.uint64(width + lane)]
