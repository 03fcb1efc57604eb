"""Products that BLAS does not offer: over scattered rows, sparse rows and differences."""

from typing import Any

import numpy as np

from svm_xp.backends.numba_loops.compiler import helper, like, loop

# Rows summed in registers before the result goes back to memory.
GROUP = 8
# Rows of the right operand that are laid out together, so that their columns stay in cache.
PANEL = 512
# A column that fills this share of a panel is faster as a dense vector than as a list.
DENSE_SHARE = 1 / 24


@helper
def _add_rows(table: Any, rows: Any, weights: Any, count: int, out: Any) -> None:
    """`out += weights[:count] @ table[rows[:count]]`. The lists have `GROUP` spare places."""
    for spare in range(count, count + GROUP):
        rows[spare], weights[spare] = rows[max(count - 1, 0)], 0
    for at in range(0, count, GROUP):
        a, b, c, d = table[rows[at]], table[rows[at + 1]], table[rows[at + 2]], table[rows[at + 3]]
        wa, wb, wc, wd = weights[at], weights[at + 1], weights[at + 2], weights[at + 3]
        if count - at <= GROUP // 2:
            for t in range(out.size):
                out[t] += wa * a[t] + wb * b[t] + wc * c[t] + wd * d[t]
            break
        e, f, g, h = table[rows[at + 4]], table[rows[at + 5]], table[rows[at + 6]], table[rows[at + 7]]
        we, wf, wg, wh = weights[at + 4], weights[at + 5], weights[at + 6], weights[at + 7]
        for t in range(out.size):
            first = wa * a[t] + wb * b[t] + wc * c[t] + wd * d[t]
            out[t] += first + we * e[t] + wf * f[t] + wg * g[t] + wh * h[t]


@loop
def add_weighted_rows(weights: Any, table: Any, rows: Any, out: Any) -> None:
    """`out += weights @ table[rows]`, skipping zero weights and copying no rows."""
    used_rows = np.zeros(rows.size + GROUP, np.int64)
    used_weights = np.empty(rows.size + GROUP, table.dtype)
    for problem in range(weights.shape[0]):
        count = 0
        for at in range(rows.size):
            used_rows[count], used_weights[count] = rows[at], weights[problem, at]
            count += weights[problem, at] != 0
        _add_rows(table, used_rows, used_weights, count, out[problem])


@loop
def distances_into(left: Any, right: Any, squared: bool, out: Any) -> None:
    panel = np.empty((right.shape[1], min(PANEL, len(right))), out.dtype)
    for start in range(0, len(right), PANEL):
        width = min(PANEL, len(right) - start)
        for t in range(width):
            for feature in range(right.shape[1]):
                panel[feature, t] = right[start + t, feature]
        for i in range(len(left)):
            sums = out[i, start : start + width]
            sums[:] = 0
            for feature in range(right.shape[1]):
                value = left[i, feature]
                for t in range(width):
                    difference = value - panel[feature, t]
                    sums[t] += difference * difference if squared else abs(difference)


@loop
def sparse_product_into(left: Any, right: Any, n_columns: int, out: Any) -> None:
    """Index a panel of right rows by column, then run each left row's non-zeros through it.

    A common column becomes a dense vector, and a rare one a linked list of its entries.
    """
    _, columns, starts, offsets, rows = right
    lookup = np.zeros(n_columns, np.int32)  # Negative: a dense vector. Positive: a list's head.
    longest = 0
    for row in left[4]:
        longest = max(longest, left[2][row + 1] - left[2][row])
    found = np.zeros(longest + GROUP, np.int64), np.empty(longest + GROUP, out.dtype)

    for first in range(0, rows.size, PANEL):
        panel = rows[first : first + PANEL]
        n_entries = 0
        for row in panel:
            n_entries += starts[row + 1] - starts[row]
        used = np.empty(n_entries + 1, columns.dtype)
        n_used, n_dense = _classify_columns(right, panel, lookup, used)
        dense = np.zeros((n_dense + 1, panel.size), out.dtype)
        lists = np.empty((n_entries + 1, 2), np.int32), np.empty(n_entries + 1, out.dtype)
        _fill_panel(right, panel, lookup, dense, lists)
        for t in range(panel.size):
            dense[0, t] = offsets[panel[t]]
        _multiply_panel(left, lookup, dense, lists, found, out, first)
        for at in range(n_used):
            lookup[used[at]] = 0


@helper
def _classify_columns(right: Any, panel: Any, lookup: Any, used: Any) -> tuple[int, int]:
    _, columns, starts, _, _ = right
    n_used = n_dense = 0
    for row in panel:
        for at in range(starts[row], starts[row + 1]):
            used[n_used] = columns[at]
            n_used += lookup[columns[at]] == 0
            lookup[columns[at]] += 1
    for at in range(n_used):
        is_dense = lookup[used[at]] >= 2 + DENSE_SHARE * panel.size
        n_dense += is_dense
        lookup[used[at]] = -n_dense if is_dense else 0
    return n_used, n_dense


@helper
def _fill_panel(right: Any, panel: Any, lookup: Any, dense: Any, lists: Any) -> None:
    values, columns, starts, _, _ = right
    links, listed_values = lists
    node = 0
    for t in range(panel.size):
        for at in range(starts[panel[t]], starts[panel[t] + 1]):
            place = lookup[columns[at]]
            if place < 0:
                dense[-place, t] = values[at]
            else:
                node += 1
                links[node, 0], links[node, 1], listed_values[node] = place, t, values[at]
                lookup[columns[at]] = node


@helper
def _multiply_panel(left: Any, lookup: Any, dense: Any, lists: Any, found: Any, out: Any, first: int) -> None:
    values, columns, starts, offsets, rows = left
    links, listed_values = lists
    dense_rows, weights = found
    for i in range(rows.size):
        sums = out[i, first : first + dense.shape[1]]
        offset = like(offsets[rows[i]], dense[0, 0])
        for t in range(sums.size):
            sums[t] = offset + dense[0, t]
        count = 0
        for at in range(starts[rows[i]], starts[rows[i] + 1]):
            place = lookup[columns[at]]
            dense_rows[count], weights[count] = -place, values[at]
            count += place < 0
            while place > 0:
                sums[links[place, 1]] += values[at] * listed_values[place]
                place = links[place, 0]
        _add_rows(dense, dense_rows, weights, count, sums)
