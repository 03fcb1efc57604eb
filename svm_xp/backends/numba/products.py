"""Products that BLAS does not offer: over scattered rows, over differences, and over bits."""

from typing import Any

import numpy as np

from svm_xp.backends.numba.compiler import helper, like, loop
from svm_xp.backends.numba.vectors import VECTOR_BYTES, add_scaled, add_shared_bits, aligned_zeros, load, store

# Rows summed in registers before the result goes back to memory.
GROUP = 8
# Rows of the right operand that are laid out together, so that their columns stay in cache.
PANEL = 512


@helper
def _add_group(table: Any, rows: Any, weights: Any, count: int, out: Any) -> None:
    """`out += weights[:count] @ table[rows[:count]]`, from lists of `GROUP` places."""
    for spare in range(count, GROUP):
        rows[spare], weights[spare] = rows[0], 0
    a, b, c, d = table[rows[0]], table[rows[1]], table[rows[2]], table[rows[3]]
    wa, wb, wc, wd = weights[0], weights[1], weights[2], weights[3]
    if count <= GROUP // 2:
        for t in range(out.size):
            out[t] += wa * a[t] + wb * b[t] + wc * c[t] + wd * d[t]
        return
    e, f, g, h = table[rows[4]], table[rows[5]], table[rows[6]], table[rows[7]]
    we, wf, wg, wh = weights[4], weights[5], weights[6], weights[7]
    for t in range(out.size):
        first = wa * a[t] + wb * b[t] + wc * c[t] + wd * d[t]
        out[t] += first + we * e[t] + wf * f[t] + wg * g[t] + wh * h[t]


@loop
def add_weighted_rows(weights: Any, table: Any, rows: Any, out: Any) -> None:
    """`out += weights @ table[rows]`, skipping zero weights and copying no rows.

    The problems go through the rows together, so that one finds in cache what another has just read.
    """
    group_rows, counts = np.zeros((len(weights), GROUP), np.int64), np.zeros(len(weights), np.int64)
    group_weights = np.empty((len(weights), GROUP), table.dtype)
    for at in range(rows.size):
        for p in range(len(weights)):
            group_rows[p, counts[p]], group_weights[p, counts[p]] = rows[at], weights[p, at]
            counts[p] += weights[p, at] != 0
            if counts[p] == GROUP or (counts[p] and at == rows.size - 1):
                _add_group(table, group_rows[p], group_weights[p], counts[p], out[p])
                counts[p] = 0


@loop
def submatrix_into(matrix: Any, rows: Any, columns: Any, order: Any, out: Any) -> None:
    """`order` sorts the columns. Each row is read from left to right, so that the processor fetches it ahead."""
    order, ascending = order.astype(np.uint32), columns[order].astype(np.uint32)
    for i in range(rows.size):
        source, target = matrix[rows[i]], out[i]
        for j in range(order.size):
            target[order[j]] = source[ascending[j]]


@loop
def distances_into(left: Any, right: Any, is_squared: bool, is_chi2: bool, out: Any) -> None:
    tiny = np.finfo(out.dtype).tiny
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
                    if is_chi2:
                        sums[t] += difference / (value + tiny + panel[feature, t]) * difference
                    else:
                        sums[t] += difference * difference if is_squared else abs(difference)


@loop
def bit_products_into(left: Any, left_offsets: Any, right: Any, right_offsets: Any, out: Any) -> None:
    """The right rows are laid out a panel at a time, one in each lane of two vectors. The panel ends with zeros."""
    n_words, lanes = left.shape[1], VECTOR_BYTES // left.itemsize
    width = 2 * lanes  # With fewer, the stores to each row of `out` are too short to be fetched ahead.
    panel, counts = aligned_zeros((n_words + 1) * width, left), aligned_zeros(width, left)
    for first in range(0, len(right), width):
        offsets = right_offsets[first : first + width]
        for t in range(offsets.size):
            for word in range(n_words):
                panel[word * width + t] = right[first + t, word]
        for i in range(len(left)):
            for t in range(0, offsets.size, lanes):
                total = load(panel, n_words * width)
                for word in range(n_words):
                    total = add_shared_bits(total, left[i, word], load(panel, word * width + t))
                store(counts, t, total)
            row, offset = out[i, first : first + width], left_offsets[i]
            for t in range(offsets.size):
                row[t] = like(np.int32(counts[t]), offset) + (offset + offsets[t])


@loop
def list_products_above(left: Any, right: Any, least: Any, places: Any) -> int:
    """Return their number, or -1 if `places` is too short. No product is stored. The panel ends with zeros."""
    n_features, width, count = left.shape[1], VECTOR_BYTES // left.itemsize, 0
    panel, products = aligned_zeros((n_features + 1) * width, left), aligned_zeros(width, left)
    for first in range(0, len(right), width):
        n_own = min(width, len(right) - first)
        for t in range(n_own):
            for feature in range(n_features):
                panel[feature * width + t] = right[first + t, feature]
        for i in range(len(left)):
            total, has_any = load(panel, n_features * width), False
            for feature in range(n_features):
                total = add_scaled(total, left[i, feature], load(panel, feature * width))
            store(products, 0, total)
            for t in range(width):
                has_any |= products[t] > least[i]
            for t in range(n_own * has_any):
                if products[t] > least[i]:
                    if count == places.size:
                        return -1
                    places[count] = i * len(right) + first + t
                    count += 1
    return count
