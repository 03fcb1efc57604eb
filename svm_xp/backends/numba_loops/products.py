"""Products that BLAS does not offer: over scattered rows, and over differences."""

from typing import Any

import numpy as np

from svm_xp.backends.numba_loops.compiler import helper, loop

# Rows summed in registers before the result goes back to memory.
GROUP = 8
SHARED_RUN = 48  # Rows for each problem, on average.
# Rows of the right operand that are laid out together, so that their columns stay in cache.
PANEL = 512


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
    # Problems that share rows take turns on a run of them, while it is in cache.
    run = max(1, rows.size * SHARED_RUN * len(weights) // max(1, np.count_nonzero(weights)))
    for first in range(0, rows.size, run):
        for problem in range(len(weights)):
            count = 0
            for at in range(first, min(first + run, rows.size)):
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
