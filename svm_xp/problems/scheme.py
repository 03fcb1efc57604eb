"""Which binary machines a model has, and where their coefficients stand in its table."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, pairwise

import numpy as np

from svm_xp.backends import HostArray

THE_REST = -1  # In place of a class number.
MAX_KEPT_CLASSES = 32


def consecutive(lengths: Iterable[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(lengths, initial=0))]


@dataclass(frozen=True)
class Scheme:
    """A table of coefficients has a column for each row of data, and `n_slots` rows.

    One machine, or one for each class, has a slot each. One-vs-one packs them as LIBSVM does: a
    row of class `c` has a slot for every other class in order, for the machine of that pair.
    """

    n_classes: int = 1  # 1 for regression and novelty detection.
    one_vs_rest: bool = False

    @property
    def is_pairwise(self) -> bool:
        return self.n_classes > 2 and not self.one_vs_rest

    @property
    def n_slots(self) -> int:
        return 1 if self.n_classes <= 2 else self.n_classes - self.is_pairwise

    @property
    def n_machines(self) -> int:
        return self.n_classes * (self.n_classes - 1) // 2 if self.is_pairwise else self.n_slots

    @property
    def is_binary(self) -> bool:
        """Whether each column of y has one machine."""
        return self.n_machines == len(self.columns)

    @property
    def is_softmax(self) -> bool:
        """Whether its probabilities come from all the machines' scores together."""
        return self.n_classes > 2 and self.one_vs_rest

    @property
    def calibration_width(self) -> int:
        """The most parameters that turn a machine's decision into log odds: see `Model.calibration`."""
        return max(3 + column.n_machines if column.is_softmax else 2 for column in self.columns)

    @property
    def columns(self) -> tuple["Scheme", ...]:
        """The scheme of each column of y."""
        return (self,)

    @cached_property
    def machine_spans(self) -> list[slice]:
        """Each column's machines."""
        return consecutive(column.n_machines for column in self.columns)

    @cached_property
    def class_spans(self) -> list[slice]:
        """Each column's classes, in a list of all of them."""
        return consecutive(column.n_classes for column in self.columns)

    @cached_property
    def column_of(self) -> HostArray:
        """For each machine."""
        return np.arange(len(self.columns)).repeat([column.n_machines for column in self.columns])

    @cached_property
    def sides(self) -> HostArray:
        """`(2, n_machines)`: each machine's positive class, and its negative one or `THE_REST`."""
        if self.is_pairwise:
            return np.array(self.pairs)
        positive = np.arange(self.n_classes)[-self.n_machines :]
        return np.array([positive, np.full(self.n_machines, THE_REST)])

    @property
    def halves(self) -> list[HostArray]:
        """For each pair, where its first and its second class's sums are in a table by class and slot."""
        first, second = self.pairs
        return [first * self.n_slots + second - 1, second * self.n_slots + first]

    def machine_of(self, first: HostArray, second: HostArray) -> HostArray:
        """Pairs `first < second` count up as (0, 1), (0, 2), ... The first class is the positive."""
        return first * self.n_classes - first * (first + 3) // 2 + second - 1

    @cached_property
    def pairs(self) -> tuple[HostArray, HostArray]:
        classes = np.arange(self.n_classes)
        first, second = np.nonzero(classes[:, None] < classes)
        return first, second

    @cached_property
    def machines_by_slot(self) -> HostArray:
        """`(n_classes, n_slots)`: the machine that each slot belongs to, for a row of each class."""
        own, slot = np.arange(self.n_classes)[:, None], np.arange(self.n_slots)
        if not self.is_pairwise:
            return slot + 0 * own
        other = slot + (slot >= own)
        return self.machine_of(np.minimum(own, other), np.maximum(own, other))


@dataclass(frozen=True)
class ManyColumns(Scheme):
    """The machines of every column of a two-dimensional y, one column after another, with a slot each.

    No order of the rows sorts all the columns by class, so the table treats the rows as one class.
    """

    class_counts: tuple[int, ...] = ()

    @cached_property
    def columns(self) -> tuple[Scheme, ...]:
        shared = {count: scheme_for([count], one_vs_rest=self.one_vs_rest) for count in set(self.class_counts)}
        return tuple(shared[count] for count in self.class_counts)

    @property
    def n_slots(self) -> int:
        return self.machine_spans[-1].stop

    @cached_property
    def sides(self) -> HostArray:
        return np.concatenate([column.sides for column in self.columns], axis=1)


def scheme_for(class_counts: Iterable[int], *, one_vs_rest: bool = False) -> Scheme:
    """For a y with so many classes in each column."""
    counts = tuple(class_counts)
    if len(counts) > 1:
        return ManyColumns(1, one_vs_rest, counts)
    return (_kept_scheme if counts[0] <= MAX_KEPT_CLASSES else Scheme)(counts[0], one_vs_rest)


@cache
def _kept_scheme(n_classes: int, one_vs_rest: bool) -> Scheme:
    """Its tables are small, and working them out again would slow a tiny fit."""
    return Scheme(n_classes, one_vs_rest)
