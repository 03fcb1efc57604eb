"""Compute a row of a block when SMO first needs it. Many it never does."""

from typing import Any, NamedTuple

import numpy as np

from svm_xp.backends.numba.compiler import helper, like
from svm_xp.backends.numba.elementwise import exp2, raise_to, unit_for
from svm_xp.backends.numba.rows import Rows, extent, spread
from svm_xp.backends.numba.vectors import NARROW_VECTOR_BYTES, add_scaled, store
from svm_xp.backends.numba.vectors import load_narrow as load


class LazyRows(NamedTuple):
    points: Rows  # Of all the blocks, one after the other.
    n_columns: int
    degree: int  # An entry is this power of a product, or its `exp` if this is negative.
    panel: Any  # The present block's points, as `spread` lays them out.
    pending: Any  # For each of its rows, the point that it is still to be computed from, or -1.
    scratch: Any


@helper
def open_block(gram: Any, lazy: LazyRows | None, number: int, diagonal: Any) -> int:
    """Write out a block's `diagonal`, and return its place in `gram`. Lazy blocks all take the first."""
    size = diagonal.size
    if lazy is None:
        for t in range(size):
            diagonal[t] = gram[number, t, t]
        return number
    points, n_columns, degree, panel, pending, scratch = lazy
    if number:
        spread(points, (number - 1) * size, size, n_columns, size, panel, 0.0)
    spread(points, number * size, size, n_columns, size, panel, unit_for(degree))
    for t in range(size):
        panel[n_columns * size + t], pending[t] = 1, number * size + t
        diagonal[t] = 1 if degree < 0 else _own_product(points, pending[t])
    if degree >= 0:
        raise_to(diagonal, degree, scratch)
    return 0


@helper
def ensure_row(block: Any, lazy: LazyRows | None, i: int) -> None:
    """Without `lazy`, all the rows are there already."""
    if lazy is not None and lazy.pending[i] >= 0:
        _compute(lazy, lazy.pending[i], block[i])
        lazy.pending[i] = -1


@helper
def _compute(lazy: LazyRows, source: int, row: Any) -> None:
    """The row must be as long as a vector. The last vector overlaps the one before."""
    points, n_columns, degree, panel, _, scratch = lazy
    size, width, unit = row.size, NARROW_VECTOR_BYTES // row.itemsize, like(unit_for(degree), row[0])
    (start, count, first_column), offset = extent(points, source), unit * points.offsets[points.rows[source]]
    values, columns = points.values[start : start + count], points.columns[first_column : first_column + count]
    for first in range(0, size, width):
        at = min(first, size - width)
        products = add_scaled(load(panel, (n_columns + 1) * size + at), offset, load(panel, n_columns * size + at))
        for k in range(np.uint64(count)):
            products = add_scaled(products, unit * values[k], load(panel, columns[k] * size + at))
        store(row, at, exp2(products, False) if degree < 0 else products)
    if degree >= 0:
        raise_to(row, degree, scratch)


@helper
def _own_product(points: Rows, i: int) -> Any:
    (start, count, _), offset = extent(points, i), points.offsets[points.rows[i]]
    total = offset + offset
    for value in points.values[start : start + count]:
        total += value * value
    return total
