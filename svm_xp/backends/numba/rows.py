"""Dense and sparse rows in one form, and their layout across the lanes of vectors."""

from typing import Any, NamedTuple

import numpy as np

from svm_xp.backends.numba.compiler import helper


class Rows(NamedTuple):
    """Rows `rows` of a CSR matrix. With a `stride`, the matrix is dense instead, and `columns` counts 0, 1, ..."""

    values: Any
    columns: Any
    starts: Any
    stride: int
    offsets: Any
    rows: Any


@helper
def extent(side: Rows, i: int) -> tuple[int, int, int]:
    """Where row `i` starts among the values, how many it has, and where its columns start."""
    row = side.rows[i]
    if side.stride:
        return row * side.stride, side.columns.size, 0
    return side.starts[row], side.starts[row + 1] - side.starts[row], side.starts[row]


@helper
def spread(targets: Rows, first: int, count: int, n_columns: int, width: int, panel: Any, unit: float) -> None:
    """Write these targets into the panel's lanes, with their offsets times `unit`. With 0, wipe them from it.

    A panel has a row of `width` lanes for each column, then one of ones, then one of the offsets.
    """
    for lane in range(count):
        panel[(n_columns + 1) * width + lane] = unit * targets.offsets[targets.rows[first + lane]]
        start, length, first_column = extent(targets, first + lane)
        for at in range(length):
            place = np.uint64(targets.columns[np.uint64(first_column + at)] * width + lane)
            panel[place] = targets.values[np.uint64(start + at)] if unit else 0
