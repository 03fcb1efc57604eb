"""What the solver takes and what it returns. Each array has a row for each problem."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from svm_xp.backends import HostArray
from svm_xp.backends.portable.smo_rules import in_group
from svm_xp.solver.kkt import is_free


class Duals(NamedTuple):
    """A variable with `lower == upper == 0` is padding or a held-out row. It still has a gradient."""

    linear: HostArray
    lower: HostArray
    upper: HostArray
    sums: HostArray  # (problems, groups)

    @property
    def n_groups(self) -> int:
        return self.sums.shape[1]

    def select(self, problems: HostArray) -> "Duals":
        return Duals(*(array[problems] for array in self))

    def rearranged(self, change: Callable[[HostArray], HostArray]) -> "Duals":
        """With `change` made to the variables, such as a choice or an order of them."""
        return Duals(change(self.linear), change(self.lower), change(self.upper), self.sums)

    def nearest_feasible(self, beta: HostArray) -> HostArray:
        """Clip `beta`, then restore each sum with the free variables, or else with few others."""
        beta = np.minimum(np.maximum(beta, self.lower), self.upper)
        for group in range(self.n_groups):
            member = in_group(self.upper, group, self.n_groups)
            free = is_free(beta, self.lower, self.upper)
            for stage, movable in enumerate([member & free, member & (beta != 0), member]):
                if not movable.any():
                    continue
                missing = self.sums[:, [group]] - (beta * member).sum(axis=1, keepdims=True)
                rounding = 1e-15 * (np.abs(beta).sum(axis=1, keepdims=True) + np.abs(missing))
                missing *= np.abs(missing) > rounding
                if not missing.any():
                    break
                bound = np.where(missing > 0, self.upper, self.lower)
                room = np.minimum(np.abs(bound - beta), np.abs(missing)) * movable
                if stage == 0:  # Shared among the free variables, the change bends the function least.
                    moved = room * np.minimum(np.abs(missing) / (room.sum(axis=1, keepdims=True) + 1e-300), 1)
                else:
                    moved = np.minimum(np.maximum(np.abs(missing) - (room.cumsum(axis=1) - room), 0), room)
                moved *= (moved > rounding) | (moved == room)
                arrives = (moved > 0) & (moved >= np.abs(bound - beta) - rounding)
                beta = np.where(arrives, bound, beta + np.sign(missing) * moved)
        return np.minimum(np.maximum(beta, self.lower), self.upper)


class Status(IntEnum):
    """Why the solver stopped. A model stores these numbers."""

    OPEN = -1
    CONVERGED = 0
    MAX_ITER = 1
    MAX_TIME = 2
    STALLED = 3  # More steps no longer narrowed the gap.
    ROUNDING = 4  # The gradient's own rounding is larger than tol.
    NO_MARGIN = 5  # Set by nu-SVC, whose optimum can be the zero function.


class Solution(NamedTuple):
    beta: HostArray
    gradient: HostArray
    error_bounds: HostArray  # The most by which rounding has moved each entry of the gradient.
    biases: HostArray  # (problems, groups): the gradient that the free variables share.
    gap: HostArray
    worst_gap: HostArray  # The most that the gap can be, rounding included.
    steps: HostArray
    status: HostArray
