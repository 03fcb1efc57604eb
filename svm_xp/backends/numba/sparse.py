"""The products of two sets of sparse rows, as a dense matrix.

The left rows are indexed by column once, and the right rows stream past a panel at a time. A
column that many rows use is laid out densely for the panel, and summed with vector instructions.
Each entry in a rare column is instead multiplied with the few left entries in that column.
"""

from typing import Any

import numpy as np

from svm_xp.backends.numba.compiler import helper, like, loop
from svm_xp.backends.numba.vectors import VECTOR_BYTES, add_scaled, add_shares, load, store

COMMON_SHARE = 1 / 32  # Of the rows: from here on, a column is faster dense.
# A panel's first two columns bring in the offsets. The next takes entries that have no column, and
# so saves a branch that the processor could not predict.
SPARE = 2


@loop
def sparse_product_into(left: Any, right: Any, n_columns: int, is_overlap: bool, out: Any) -> None:
    """Each side is the values, columns, row starts and row offsets of a CSR matrix, and rows of it.

    An overlap has `4 x y / (x + y)` in place of each `x y`.
    """
    _, _, starts, _offsets, rows = left
    n_entries = 0
    for row in rows:
        n_entries += starts[row + 1] - starts[row]
    places = np.zeros(n_columns, np.int32)
    used, rare_starts = np.empty(n_entries + 1, np.int32), np.zeros(n_entries + 3, np.int32)
    n_common = _place_columns(left, places, used, rare_starts)

    size, width = n_entries + 2 * rows.size, VECTOR_BYTES // out.itemsize
    common = np.empty(rows.size + 1, np.int32), np.empty(size, np.int32), np.empty(size, out.dtype)
    rare = rare_starts, np.empty(n_entries, np.int32), np.empty(n_entries, out.dtype)
    _index_left(left, places, common, rare, width)

    panel, sums = (np.empty((SPARE + 1 + n_common) * width, out.dtype), np.zeros((rows.size + 1) * width, out.dtype))
    for first in range(0, out.shape[1], width):
        count = min(width, out.shape[1] - first)
        _spread_right(right, first, count, places, rare, panel, sums, width, is_overlap)
        _sum_common(common, panel, sums, out, first, count, width, is_overlap)


@helper
def _place_columns(left: Any, places: Any, used: Any, rare_starts: Any) -> int:
    """Number the common columns -3, -4, ... and the rare ones 1, 2, ... Unused ones stay 0."""
    _, columns, starts, _, rows = left
    n_used = n_common = n_rare = 0
    for row in rows:
        for at in range(starts[row], starts[row + 1]):
            used[n_used] = columns[at]
            n_used += places[columns[at]] == 0
            places[columns[at]] += 1
    for at in range(n_used):
        count = places[used[at]]
        if count >= COMMON_SHARE * rows.size:
            places[used[at]] = -SPARE - 1 - n_common
            n_common += 1
        else:
            n_rare += 1
            places[used[at]] = n_rare
            rare_starts[n_rare + 2] = rare_starts[n_rare + 1] + count  # One ahead, until it is filled.
    return n_common


@helper
def _index_left(left: Any, places: Any, common: Any, rare: Any, width: int) -> None:
    """List the common entries by row and the rare ones by column, each with its flat position."""
    values, columns, starts, offsets, rows = left
    common_starts, in_panel, common_values = common
    rare_starts, in_sums, rare_values = rare
    common_starts[0] = count = 0
    for i in range(rows.size):
        in_panel[count], common_values[count] = 0, 1
        in_panel[count + 1], common_values[count + 1] = width, offsets[rows[i]]
        count += 2
        for at in range(starts[rows[i]], starts[rows[i] + 1]):
            place = places[columns[at]]
            if place < 0:
                in_panel[count], common_values[count] = -place * width, values[at]
                count += 1
            else:
                entry = rare_starts[place + 1]
                in_sums[entry], rare_values[entry] = i * width, values[at]
                rare_starts[place + 1] += 1
        common_starts[i + 1] = count


@helper
def _spread_right(
    right: Any, first: int, count: int, places: Any, rare: Any, panel: Any, sums: Any, width: int, is_overlap: bool
) -> None:
    """Lay out the panel's common entries, and add the products of its rare ones to `sums`."""
    values, columns, starts, offsets, rows = right
    rare_starts, in_sums, rare_values = rare
    unsigned = np.uint64  # Spares Numba's check for a negative index.
    tiny, four = np.finfo(panel.dtype).tiny, like(4, panel[0])
    for at in range(panel.size):
        panel[at] = 0
    for t in range(count):
        row = rows[first + t]
        panel[t], panel[width + t] = offsets[row], 1
        for at in range(unsigned(starts[row]), unsigned(starts[row + 1])):
            place, value = places[unsigned(columns[at])], values[at]
            panel[unsigned(t + max(-place, SPARE) * width)] = value
            if place > 0:
                for entry in range(unsigned(rare_starts[place]), unsigned(rare_starts[place + 1])):
                    other, in_sum = rare_values[entry], unsigned(in_sums[entry] + t)
                    if is_overlap:
                        sums[in_sum] += value / (value + tiny + other) * (four * other)
                    else:
                        sums[in_sum] += value * other


@helper
def _sum_common(
    common: Any, panel: Any, sums: Any, out: Any, first: int, count: int, width: int, is_overlap: bool
) -> None:
    """Write the panel's columns of `out`, and clear `sums` from its last row, which stays zero."""
    starts, in_panel, values = common
    tiny = np.finfo(panel.dtype).tiny
    for i in range(len(out)):
        total, stop = load(sums, i * width), np.uint64(starts[i + 1])
        products_stop = np.uint64(starts[i] + SPARE) if is_overlap else stop  # The offsets are always products.
        for at in range(np.uint64(starts[i]), products_stop):
            total = add_scaled(total, values[at], load(panel, in_panel[at]))
        for at in range(products_stop, stop):
            total = add_shares(total, 4 * values[at], values[at] + tiny, load(panel, in_panel[at]))
        if count == width:
            store(out, i * out.shape[1] + first, total)
        else:
            store(sums, i * width, total)
            for t in range(count):
                out[i, first + t] = sums[i * width + t]
        store(sums, i * width, load(sums, len(out) * width))
