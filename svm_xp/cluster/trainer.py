"""A `Trainer` for rows that are on a cluster."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.metrics import pairwise_distances_argmin

import svm_xp.cluster.factor
import svm_xp.cluster.pools  # noqa: F401  (These two register their forms of the solver's functions.)
from svm_xp.backends import HostArray
from svm_xp.cluster.gram import ClusterGram, fetched
from svm_xp.cluster.rows import ClusterRows
from svm_xp.cluster.shard import Resources, Setup
from svm_xp.gram import Gram, IndexMap, Source
from svm_xp.gram.factory import wants_quick_entries
from svm_xp.kernels.centring import SAMPLE_ROWS
from svm_xp.kernels.places import order_by_place, skippable_share
from svm_xp.problems.scheme import consecutive
from svm_xp.problems.trainer import Data, Trainer
from svm_xp.problems.training_set import TrainingSet

CELL_ROWS = 512  # On average. Each worker gets many cells, so its shard is still a fair sample.


@dataclass(frozen=True)
class ClusterData(Data):
    X: ClusterRows
    resources: Resources


class ClusterTrainer(Trainer):
    data: ClusterData

    def _arrange(self, targets: HostArray) -> Source:
        """Equal rows are not merged, since they may be on different workers."""
        data, X = self.data, self.data.X
        self.set = TrainingSet(data.backend, X, self.labels, targets, self.weightings, has_features=False)
        rows = np.random.default_rng(0).permutation(self.set.rows)
        columns = X.used_columns() if X.is_sparse and X.shape[1] > X.n_nonzeros else None
        self._setup = setup = Setup(
            self.spec, self.kind.zero_sum, X[rows[:SAMPLE_ROWS]], len(rows), columns, data.resources
        )
        kernel = setup.kernel(data.backend)
        share = skippable_share(kernel, setup.sample, setup.sample_rows) if data.resources.is_cpu else 0.0
        if share >= data.backend.costs.skippable_for_sets and len(rows) >= 16 * CELL_ROWS * len(X.shards):
            _deal_in_cells(X, rows[: len(rows) // CELL_ROWS])
        self.set.reorder(_ordered_by_place(X, rows) if share else rows)
        return Source(kernel, X, self.set.rows, share)

    def _operator(self, source: Source, index: IndexMap, *, whole: bool) -> Gram:
        if whole or index.n_variables <= source.kernel.backend.costs.set_sizes[0]:  # One working set has all its rows.
            return super()._operator(fetched(source), index, whole=whole)
        quick = wants_quick_entries(source, index, whole=False)
        return ClusterGram(self._setup, source, index, self.limits.budget, quick=quick)

    def _at_hand(self, rows: HostArray) -> tuple[Any, HostArray]:
        return self.data.X[rows], np.arange(len(rows))


def _deal_in_cells(X: ClusterRows, centres: HostArray) -> None:
    """Deal the rows out again, those nearest to one of the rows `centres` together.

    Dealt singly, a shard's rows lie further apart, and fewer of its tiles can be skipped.
    """
    everyone = np.argsort(X.owner, kind="stable")
    cells = np.empty_like(everyone)
    cells[everyone] = np.concatenate(X.workers.gather(X.map(_nearest, everyone, X[centres])))
    X.deal(np.argsort(np.argsort(np.bincount(cells)))[cells])  # In order of size, so that the shards come out even.


def _ordered_by_place(X: ClusterRows, rows: HostArray) -> HostArray:
    """Shard by shard."""
    rows = rows[np.argsort(X.owner[rows], kind="stable")]
    orders = X.workers.gather(X.map(order_by_place, rows))
    return np.concatenate([rows[own][order] for own, order in zip(consecutive(map(len, orders)), orders, strict=True)])


def _nearest(shard: Any, places: HostArray, centres: Any) -> HostArray:
    return pairwise_distances_argmin(shard[places], centres)
