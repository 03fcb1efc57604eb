"""Divide a model's machines into problem groups, each of which shares one Gram operator."""

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from svm_xp.backends import HostArray
from svm_xp.gram import IndexMap, holds_whole
from svm_xp.kernels import Kernel
from svm_xp.problems.scheme import THE_REST, Scheme
from svm_xp.runtime.budget import Budget

# All that the solver and its temporaries hold for one variable.
BYTES_PER_VARIABLE = 256
MAX_KEPT_ROWS = 300


class ProblemGroup(NamedTuple):
    rows: HostArray  # Of the training set. The index map counts among these.
    index_map: IndexMap
    # The rest have a row for each machine of the group.
    machines: HostArray
    view_of: HostArray
    positive_class: HostArray
    slots: HostArray  # Where the coefficients of each of its class ranges go.
    negative_class: HostArray | None = None  # Given if a view has rows of classes that are not in its machine.
    n_pairs: int = 1  # In all the groups of its column, if it has a view for each pair.

    def own_rows(self, members: HostArray, labels: HostArray) -> HostArray:
        """Which variables, whose rows have these labels, belong to each of these machines."""
        real = self.index_map.real[self.view_of[members]]
        if self.negative_class is None:
            return real
        positive, negative = self.positive_class[members, None], self.negative_class[members, None]
        return real & ((labels == positive) | (labels == negative) | (negative == THE_REST))


def max_variables(kernel: Kernel, budget: Budget) -> int:
    """The variables in one batch: enough to fill the device, within a share of the budget."""
    return budget.allow(2 * kernel.backend.tile_entries * BYTES_PER_VARIABLE, 1 / 2) // BYTES_PER_VARIABLE


def plan_groups(
    labels: HostArray, scheme: Scheme, copies: int, kernel: Kernel, budget: Budget, n_fits: int
) -> Iterable[ProblemGroup]:
    """`labels` are sorted. A class without rows is in no machine."""
    sizes = np.bincount(labels, minlength=scheme.n_classes)
    present = sizes.nonzero()[0]
    classes = _group_classes(present, sizes, kernel, budget, n_fits) if scheme.is_pairwise else [present]
    lay_out = _kept_groups if len(labels) <= MAX_KEPT_ROWS else _groups
    return lay_out(tuple(sizes.tolist()), tuple(tuple(own.tolist()) for own in classes), scheme, copies)


@lru_cache(4)
def _kept_groups(*layout: Any) -> list[ProblemGroup]:
    """Tiny fits come by the thousand, with the same sizes. Laying each out anew would add a tenth to it."""
    return list(_groups(*layout))


def _groups(
    class_sizes: tuple[int, ...], class_groups: tuple[tuple[int, ...], ...], scheme: Scheme, copies: int
) -> Iterator[ProblemGroup]:
    sizes, groups = np.array(class_sizes), [np.array(own, int) for own in class_groups]
    starts = np.cumulative_sum(sizes, include_initial=True)
    if not scheme.is_pairwise:
        machines = groups[0] if scheme.n_classes > 2 else np.zeros(1, int)
        positive = groups[0] if scheme.n_classes > 2 else np.array([scheme.n_classes - 1])
        index, slots = IndexMap.identity(starts[-1], copies), machines[:, None].repeat(copies, 1)
        yield ProblemGroup(np.arange(starts[-1]), index, machines, 0 * machines, positive, slots)
        return
    for group, other in itertools.combinations_with_replacement(groups, 2):
        own, opposed = np.nonzero((group[:, None] < other) | (other is not group))
        if not own.size:
            continue
        pairs = np.sort(np.array([group[own], other[opposed]]), axis=0)
        classes = group if other is group else np.union1d(group, other)
        rows = np.concatenate([np.arange(starts[c], starts[c + 1]) for c in classes])
        index = IndexMap(np.array([0, *sizes[classes].tolist()]).cumsum(), classes.searchsorted(pairs.T))
        first, second = pairs
        slots = np.array([second - 1, first]).T
        machines = scheme.machine_of(first, second)
        yield ProblemGroup(rows, index, machines, np.arange(len(first)), first, slots, n_pairs=scheme.n_machines)


def _group_classes(
    classes: HostArray, sizes: HostArray, kernel: Kernel, budget: Budget, n_fits: int
) -> list[HostArray]:
    """Groups of a like size, since each is padded to its largest, and few enough to pair up."""

    def most_pairs(n_pairs: int, width: int) -> int:
        if holds_whole(kernel, 2 * width, n_pairs / n_fits, budget):
            block_bytes = 8 * width**2 + 2 * width * BYTES_PER_VARIABLE
            wanted = min(n_pairs * block_bytes, 256 * kernel.backend.tile_entries)
            return budget.allow(max(wanted, block_bytes), 1 / 2) // block_bytes
        return max_variables(kernel, budget) // (2 * width)

    n_pairs, widest = len(classes) * (len(classes) - 1) // 2, int(sizes.max())
    if most_pairs(n_pairs, widest) >= n_pairs and widest <= max(64, 3 * sizes.sum() / len(classes)):
        return [classes]
    groups, waiting = [], classes[np.argsort(-sizes[classes], kind="stable")]
    while waiting.size:
        width = int(sizes[waiting[0]])
        similar = np.count_nonzero(sizes[waiting] * 2 > (width if width > 16 else 0))
        count = max(1, min(similar, math.isqrt(most_pairs(n_pairs, width))))
        groups.append(np.sort(waiting[:count]))
        waiting = waiting[count:]
    return groups
