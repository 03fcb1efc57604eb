"""The rows that the solver sees: those with weight, equal ones merged, shuffled within classes."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from svm_xp.backends import Array, Backend, HostArray, fusable, to_host
from svm_xp.runtime.spans import spans


class TrainingSet:
    """`rows` indexes the caller's data, and `merged_into` maps that to a place in `rows`, or -1.

    Ties between variables are broken by position, so shuffling makes sorted data as good as any.
    A supplied kernel's rows stay in order, in which its matrix is quicker to read.

    `labels`, `targets` and each of the `weightings` have a row for each column of y.
    """

    def __init__(
        self,
        backend: Backend,
        X: Any,
        labels: HostArray,
        targets: HostArray,
        weightings: HostArray,
        *,
        has_features: bool,
    ) -> None:
        weights = weightings.max(axis=0)
        used = weights.any(axis=0).nonzero()[0]
        leader = np.arange(weights.shape[1])
        rows = used
        # Fewer rows are solved in so few rounds that neither their order nor their repeats matter.
        if has_features and len(used) >= backend.costs.max_whole:
            if all(map(_keeps_equal_weights_equal, weightings.swapaxes(0, 1), labels, weights)):
                leader = _first_equal_rows(backend, X, np.vstack([labels, targets, weights]))
            rows = np.random.default_rng(0).permutation(used[leader[used] == used])
        self._all_labels, self._all_targets, self._leader = labels, targets, leader
        self.class_of = labels[0] if len(labels) == 1 else np.zeros_like(leader)  # For the caller's rows: see `Scheme`.
        self.has_repeats = len(rows) < len(used)
        self.reorder(rows)

    def reorder(self, rows: HostArray) -> None:
        """Put the rows in this order within each class."""
        self.rows = rows[self.class_of[rows].argsort(kind="stable")]
        self.labels, self.targets = self._all_labels.take(self.rows, 1), self._all_targets.take(self.rows, 1)
        places = np.full(len(self._leader), -1)
        places[self.rows] = np.arange(len(rows))
        self.merged_into = places[self._leader]

    def merge(self, values: HostArray) -> HostArray:
        """Sum over equal rows, along the last axis of `values`, which is that of the caller's rows."""
        if not self.has_repeats:
            return values.take(self.rows, -1)
        return np.apply_along_axis(
            lambda own: np.bincount(self.merged_into + 1, own, len(self.rows) + 1)[1:], -1, values
        )

    def split(self, coefficients: HostArray, bounds: HostArray) -> tuple[HostArray, HostArray]:
        """The caller's rows that have coefficients, in order, and those coefficients.

        Equal rows fill up to their bounds one by one, so that few become support vectors. `bounds` has one row, or
        one for each row of `coefficients`.
        """
        has_weight = (self.merged_into >= 0) & bounds.any(axis=0)
        rows = (has_weight & coefficients.any(axis=0).take(self.merged_into)).nonzero()[0]
        places = self.merged_into[rows]
        merged = coefficients.take(places, axis=1)
        if not self.has_repeats:
            return rows, merged
        order = np.argsort(places, kind="stable")
        earlier = np.empty(len(rows))
        earlier[order] = np.arange(len(rows)) - np.searchsorted(places[order], places[order])
        bound = bounds[:, rows]
        left = np.abs(merged) - earlier * bound
        rounding = 4 * np.finfo(float).eps * np.abs(merged)
        shares = np.where(left >= bound - rounding, bound, left * (left > rounding))
        kept = shares.any(axis=0)
        return rows[kept], (np.sign(merged) * shares)[:, kept]


def _keeps_equal_weights_equal(weightings: HostArray, labels: HostArray, largest: HostArray) -> bool:
    """Whether rows of one class and one `largest` weight have, in each weighting, one weight or none."""
    if len(weightings) == 1:
        return True
    order = np.lexsort((largest, labels))
    for weights in weightings:
        rows = order[weights[order] > 0]
        alike = (np.diff(labels[rows]) == 0) & (np.diff(largest[rows]) == 0)
        if (alike & (np.diff(weights[rows]) != 0)).any():
            return False
    return True


def _first_equal_rows(backend: Backend, X: Any, tags: HostArray) -> HostArray:
    """For each row, the first one with equal features and tags. A missed match only costs time."""
    mixer = np.random.default_rng(0).normal(size=4099)
    hashes = _project(backend, X, mixer) + np.resize(mixer, len(tags)) @ tags
    order = np.argsort(hashes)
    hashes = hashes[order]
    starts = np.flatnonzero(np.append(True, hashes[1:] != hashes[:-1]))
    leader = np.empty_like(order)
    leader[order] = np.minimum.reduceat(order, starts).repeat(np.diff(starts, append=len(order)))

    followers = np.flatnonzero(leader != np.arange(len(leader)))

    def undo_false_matches(part: slice) -> None:
        rows = followers[part]
        if sp.issparse(X):
            differ = np.diff((X[rows] != X[leader[rows]]).indptr) > 0
        else:
            differ = to_host(_differ(backend, rows, leader[rows], X))
        rows = rows[differ | (tags[:, rows] != tags[:, leader[rows]]).any(axis=0)]
        leader[rows] = rows

    width = 1 + X.nnz // X.shape[0] if sp.issparse(X) else X.shape[1]
    backend.map(undo_false_matches, spans(len(followers), backend.tile_entries // 4 // width))
    return leader


@fusable
def _differ(backend: Backend, rows: HostArray, others: HostArray, X: Array) -> Array:
    return backend.xp.any(backend.take(X, rows) != backend.take(X, others), axis=1)


@fusable
def _along(backend: Backend, tile: Array, direction: Array) -> Array:
    """Row by row, so that equal rows round alike."""
    return backend.xp.vecdot(backend.array(tile, backend.real), direction)


def _project(backend: Backend, X: Any, mixer: HostArray) -> HostArray:
    if sp.issparse(X):
        return sp.csr_array((X.data, X.indices % len(mixer), X.indptr), (X.shape[0], len(mixer))) @ mixer
    direction = backend.array(np.resize(mixer, (1, X.shape[1])))
    parts = spans(X.shape[0], backend.tile_entries // X.shape[1])
    return np.concatenate(backend.map(lambda part: to_host(_along(backend, X[part, :], direction)), parts))
