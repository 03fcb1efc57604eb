"""The Gram operator that stores nothing: each product computes its entries anew."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from svm_xp.backends import Array, HostArray
from svm_xp.backends.portable.smo import LazyBlocks
from svm_xp.gram.index_map import sum_by_row
from svm_xp.gram.operator import Gram, Terms
from svm_xp.kernels.points import Points

# A lazy row must fill the widest vector. It reads each column of the block's points, so on wider ones BLAS is quicker.
MIN_LAZY_SIZE, MAX_LAZY_WIDTH = 64, 24


class Update(NamedTuple):
    """The rows that changed in the problems of one class range, and by how much in each problem."""

    class_range: int
    rows: HostArray
    weights: HostArray


class StreamedGram(Gram):
    """A product goes class range by class range, so that a row meets a range once for all the pairs that need it."""

    def lazy_blocks(self, views: HostArray, positions: HostArray) -> Array | LazyBlocks:
        formula = self.kernel.fused_formula(self.points)
        if formula is None or positions.shape[1] < MIN_LAZY_SIZE or self.points.width > MAX_LAZY_WIDTH:
            return self.blocks(views, positions)
        points = self.points.take(self.index.rows_at(views, positions).ravel())
        return LazyBlocks(points.packed, {"exp": None, "pow": formula.degree, None: 1}[formula.function])

    def product(self, views: HostArray, positions: HostArray, changes: HostArray) -> Array:
        return self.sums(views, Terms(self.index.rows_at(views, positions), changes, self.points.take))

    def sums(self, views: HostArray, terms: Terms) -> Array:
        """`product` for any terms."""
        backend, index = self.backend, self.index
        # Each problem has a part in each of its ranges. Sort the parts by range.
        ranges = index.ranges[views, :: index.copies]
        order = np.argsort(ranges, axis=None, kind="stable")
        edges = np.searchsorted(ranges.ravel()[order], np.arange(len(index.starts))).tolist()
        updates = []
        for number in np.flatnonzero(np.diff(edges) * np.diff(index.starts)).tolist():
            problems = order[edges[number] : edges[number + 1]] // ranges.shape[1]
            update = Update(number, *sum_by_row(terms.rows[problems], terms.weights[problems]))
            updates += [update] * bool(update.rows.size)

        sums = backend.zeros((ranges.size, index.width))
        outs = [sums[edges[u.class_range] : edges[u.class_range + 1], :] for u in updates]
        self._multiply(updates, terms.points_of, outs)
        if sums.shape[0] * index.copies > 1:
            sums = backend.take(sums, np.argsort(order).repeat(index.copies))
        return backend.xp.reshape(sums, (len(views), self.n_variables))

    def _multiply(self, updates: list[Update], points_of: Callable[[HostArray], Points], outs: list[Array]) -> None:
        """Write each update's `weights @ K[rows, its range]` into the first columns of its `out`."""
        backend = self.backend

        def multiply(number: int) -> None:
            class_range, rows, weights = updates[number]
            targets, sources = self._range_points(class_range), points_of(rows)
            sums = self.kernel.sums(targets, sources, backend.array(weights), self.rounding.negligible)
            outs[number][:, : len(targets)] = sums

        if len(updates) >= 4 * backend.n_threads:
            backend.map(multiply, range(len(updates)))
        else:  # Too few to keep the threads evenly busy, so each shares out its own work.
            for number in range(len(updates)):
                multiply(number)

    def _range_points(self, number: int) -> Points:
        return self.points.span(slice(*self.index.starts[number : number + 2].tolist()))
