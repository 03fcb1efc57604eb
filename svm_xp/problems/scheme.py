"""Which binary machines a model has, and where their coefficients stand in its table."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from svm_xp.backends import HostArray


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
