"""The optimality (KKT) conditions.

The up set has the variables below their upper bound, and the low set those above their lower bound. A free variable is
in both. A group is a set of variables with a fixed sum: the nu forms have two, and the others one.

Raising a variable of the up set and lowering one of the low set gains if the first has the larger gradient. So a
problem is solved when some bias `b` has `gradient <= b` on the up set and `gradient >= b` on the low set.
"""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from svm_xp.backends import Array, Backend, HostArray
from svm_xp.backends.portable.smo_rules import can_fall, can_rise, in_group


class Variables(NamedTuple):
    """Each array is `(problems, variables)`."""

    beta: Array
    gradient: Array
    lower: Array
    upper: Array

    def of(self, problems: HostArray, backend: Backend) -> "Variables":
        return Variables(*(backend.rows(array, problems) for array in self))


class Slopes(NamedTuple):
    """What each variable gains by moving one way, or -inf if it cannot: the up set, then the low set, of each group."""

    sides: list[Array]  # Each is (problems, variables).
    steepest: list[Array]  # Each is (problems,).

    @classmethod
    def at(cls, variables: Variables, n_groups: int, xp: Any) -> "Slopes":
        beta, gradient, lower, upper = variables
        sides = []
        for group in range(n_groups):
            for can_move, slope in (can_rise(beta, upper), gradient), (can_fall(beta, lower), -gradient):
                movable = can_move if n_groups == 1 else can_move & in_group(upper, group, n_groups)
                # NumPy's `where` branches on each entry, which takes three times as long.
                sides.append(xp.minimum(slope, (xp.astype(movable, slope.dtype) - 0.5) * xp.inf))
        return cls.of(sides, xp)

    @classmethod
    def of(cls, sides: list[Array], xp: Any) -> "Slopes":
        return cls(sides, [xp.max(side, axis=1) for side in sides])

    def gap(self, xp: Any) -> Array:
        """The most that a rise and a fall in one group gain together."""
        return reduce(xp.maximum, (up + low for up, low in self._by_group()), 0.0)

    def midpoints(self, xp: Any) -> list[Array]:
        """For each group, the bias in the middle of the gap, or at its one finite edge."""
        middles = []
        for up, low in self._by_group():
            top = xp.where(xp.isfinite(up), up, xp.where(xp.isfinite(low), -low, 0.0))
            middles.append(top / 2 + xp.where(xp.isfinite(low), -low, top) / 2)
        return middles

    def violations(self, biases: list[Array]) -> list[Array]:
        """The sides measured from each group's bias, so that a violator's value is positive."""
        return [
            side + (-1) ** (1 + number % 2) * biases[number // 2][:, None] for number, side in enumerate(self.sides)
        ]

    def _by_group(self) -> list[tuple[Array, Array]]:
        return list(zip(self.steepest[::2], self.steepest[1::2], strict=True))


def is_free(beta: Array, lower: Array, upper: Array) -> Array:
    return can_rise(beta, upper) & can_fall(beta, lower)


def final_biases(variables: Variables, sums: HostArray, converged: HostArray) -> HostArray:
    """`(problems, groups)`, from arrays on the host. As in LIBSVM, it is the mean gradient of the free variables.

    That says little if the fit stopped early, or if only one variable is free, perhaps by rounding alone.
    """
    beta, gradient, lower, upper = variables
    n_groups, free = sums.shape[1], is_free(beta, lower, upper)
    biases = np.empty(sums.shape)
    for group in range(n_groups):
        member = n_groups == 1 or in_group(upper, group, n_groups)
        own = free & member
        counts = own.sum(axis=1)
        biases[:, group] = np.vecdot(own, gradient) / counts
        if (unsure := (counts < 2) | ~converged).any():
            low, high = ((bound * member)[unsure] for bound in (lower, upper))
            biases[unsure, group] = _bias_of_least_loss(gradient[unsure], low, high, sums[unsure, group])
    return biases


def _bias_of_least_loss(gradient: HostArray, lower: HostArray, upper: HostArray, total: HostArray) -> HostArray:
    """The primal problem's best bias for the present function, or the middle of a range of equally good ones.

    At that bias, the variables with a gradient above it at their upper bound, and the others at their lower bound,
    would add up to `total`.
    """
    # A variable that cannot move is sorted last.
    order = np.argsort(np.where(lower < upper, -gradient, np.inf), axis=1)
    gradient, lower, upper = (np.take_along_axis(array, order, axis=1) for array in (gradient, lower, upper))
    # The sum if the bias is just under each gradient. Bounds may be huge, so no sum is taken back by subtraction.
    above, below = np.cumsum(upper, axis=1), np.cumsum(lower[:, :0:-1], axis=1)[:, ::-1]
    below = np.concatenate([below, np.zeros((len(below), 1))], axis=1)
    surplus, rounding = above + below - total[:, None], 1e-12 * (above - below)
    last = np.maximum(np.count_nonzero(lower < upper, axis=1) - 1, 0)
    edges = (np.minimum(np.count_nonzero(short, axis=1), last) for short in (surplus < -rounding, surplus <= rounding))
    return np.sum([gradient[np.arange(len(gradient)), edge] / 2 for edge in edges], axis=0)
