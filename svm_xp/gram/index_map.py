"""Which row of data each variable of a problem stands for."""

import numpy as np

from svm_xp.backends import HostArray


class IndexMap:
    """The rows are cut into class ranges. A *view* lists one or two of them, each padded to a common width.

    A pair of classes is a view of two ranges, and regression, with two variables for each row, lists one range
    twice. Problems with the same view, such as folds, share every kernel entry.
    """

    def __init__(self, starts: HostArray, ranges: HostArray, least_width: int = 0) -> None:
        self.starts, self.ranges = starts, ranges  # (n_ranges + 1,) and (n_views, 1 or 2)
        lengths = starts[1:] - starts[:-1]
        self.width = max(int(lengths.max()), least_width)
        within = np.arange(self.width)
        real = within < lengths[:, None]
        # Padding repeats the first row, or any row if the range is empty.
        self.range_rows = (starts[:-1] * (lengths > 0))[:, None] + within * real
        self.rows = self.range_rows[ranges].reshape(len(ranges), -1)  # (n_views, n_variables)
        self.real = real[ranges].reshape(self.rows.shape)
        self.n_views, self.n_variables = self.rows.shape
        self.copies = ranges.shape[1] if ranges[0, 0] == ranges[0, -1] else 1

    @classmethod
    def identity(cls, n_rows: int, copies: int = 1) -> "IndexMap":
        return cls(np.array([0, n_rows]), np.zeros((1, copies), int))

    def rows_at(self, views: HostArray, positions: HostArray) -> HostArray:
        """The rows that each problem's `positions` stand for."""
        return self.rows.take(views[:, None] * self.n_variables + positions)


def sum_by_row(rows: HostArray, values: HostArray) -> tuple[HostArray, HostArray]:
    """The distinct rows that have a value, in order, and a dense `(problems, distinct)` table of the values."""
    places = np.flatnonzero(values != 0)
    problem, own_rows = places // values.shape[1], rows.take(places)
    present = np.bincount(own_rows) > 0
    distinct, column = np.flatnonzero(present), np.cumsum(present)[own_rows] - 1
    shape = len(values), len(distinct)
    table = np.bincount(problem * shape[1] + column, values.take(places), shape[0] * shape[1])
    table = table.reshape(shape)
    used = table.any(axis=0)  # A row's two variables can cancel.
    return (distinct, table) if used.all() else (distinct[used], table[:, used])


def listed(marked: HostArray) -> tuple[HostArray, HostArray]:
    """The marked positions of each row, padded to one length, and which of them are not padding."""
    counts = np.count_nonzero(marked, axis=1)
    is_listed = np.arange(counts.max()) < counts[:, None]
    positions = np.zeros(is_listed.shape, np.int64)
    positions[is_listed] = np.flatnonzero(marked) % marked.shape[1]
    return positions, is_listed
