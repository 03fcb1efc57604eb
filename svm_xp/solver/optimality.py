"""The KKT conditions, for arrays on the host or on a device."""

from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from svm_xp.backends import Array, HostArray
from svm_xp.backends.smo_rules import can_fall, can_rise, in_group


class Iterate(NamedTuple):
    """Where a batch stands. Each array is `(problems, variables)`."""

    beta: Array
    gradient: Array
    lower: Array
    upper: Array

    def ends(self, n_groups: int, xp: Any) -> list[Array]:
        """For each group, what each variable gains by rising, then by falling; -inf if it cannot."""
        rises, falls = can_rise(self.beta, self.upper), can_fall(self.beta, self.lower)
        ends = []
        for group in range(n_groups):
            for can_move, slope in (rises, self.gradient), (falls, -self.gradient):
                movable = can_move if n_groups == 1 else can_move & in_group(self.upper, group, n_groups)
                # NumPy's `where` branches on each entry, which takes three times as long.
                ends.append(xp.minimum(slope, (xp.astype(movable, slope.dtype) - 0.5) * xp.inf))
        return ends


def is_free(beta: Array, lower: Array, upper: Array) -> Array:
    return can_rise(beta, upper) & can_fall(beta, lower)


def steepest(ends: list[Array], xp: Any) -> list[Array]:
    return [xp.max(end, axis=1) for end in ends]


def kkt_gap(slopes: list[Array], xp: Any) -> Array:
    """From the `steepest` slopes: the most that a rise and a fall in one group gain together."""
    return reduce(xp.maximum, map(add, slopes[::2], slopes[1::2]), 0.0)


def midpoints(slopes: list[HostArray]) -> HostArray:
    """For each group, the middle of the gap, or its one finite edge: `(problems, groups)`."""
    top, bottom = np.array(slopes[::2]).T, -np.array(slopes[1::2]).T
    top = np.where(top > -np.inf, top, np.where(bottom < np.inf, bottom, 0.0))
    return top / 2 + np.where(bottom < np.inf, bottom, top) / 2


def levels(iterate: Iterate, n_groups: int) -> HostArray:
    """The multiplier of each sum, as LIBSVM takes it: the mean gradient of the free variables."""
    free = is_free(iterate.beta, iterate.lower, iterate.upper)
    members = np.array([free & in_group(iterate.upper, group, n_groups) for group in range(n_groups)])
    counts = members.sum(axis=2).T
    means = np.vecdot(members, iterate.gradient).T / counts
    if counts.all():
        return means
    return np.where(counts > 0, means, midpoints(steepest(iterate.ends(n_groups, np), np)))
