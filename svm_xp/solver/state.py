"""The record of a batch while it is being solved. It is on the host; rounds work on a copy."""

from typing import NamedTuple

import numpy as np

from svm_xp.backends import HostArray, to_host
from svm_xp.kernels import Gram
from svm_xp.solver.duals import Duals, Status
from svm_xp.solver.limits import Limits
from svm_xp.solver.optimality import Iterate

# The entries of a product between two looks at the clock.
ENTRIES_BETWEEN_CHECKS = 4e8


class Landmark(NamedTuple):
    """A point whose gradient is known, to about `error`. It need not be feasible."""

    beta: HostArray
    gradient: HostArray
    error: HostArray


class State:
    def __init__(self, duals: Duals, layouts: HostArray, beta: HostArray, tol: HostArray) -> None:
        self.duals, self.layouts, self.tol = duals, layouts, tol
        self.beta, self.gradient = beta, duals.linear.copy()
        count = len(beta)
        # A gap far beyond that of the zero function, as after a rough warm start, closes in a few
        # steps. Blocks aim as if it were this one.
        self.wild_gap = 4 * float(np.abs(duals.linear).max()) or np.inf
        self.status = np.full(count, Status.OPEN.value)
        self.gap = np.full(count, np.inf)
        self.worst_gap = np.full(count, np.inf)  # With the error bars, at the last verification.
        self.least_gap = np.full(count, np.inf)
        self.steps = np.zeros(count, np.int64)
        self.effort = np.zeros(count, np.int64)  # Steps, and a charge for each round.
        self.allowance = np.zeros(count, np.int64)  # The effort at which the driver looks again.
        self.idle = np.zeros(count, bool)  # The last round changed nothing.
        # How the gradient may have drifted from its exact value: see `precision`.
        self.path = np.zeros(count)
        self.resolution = np.zeros(count)  # The typical error that full precision leaves.
        self.checked_beta = np.zeros_like(beta)
        self.drift = np.zeros_like(beta)
        self.error = np.zeros_like(beta)  # The bars of the last verification, without their safety factor.

    def iterate(self, problems: HostArray) -> Iterate:
        chosen = slice(None) if len(problems) == len(self.beta) else problems
        return Iterate(*(a[chosen] for a in (self.beta, self.gradient, self.duals.lower, self.duals.upper)))

    def steps_left(self, limits: Limits) -> HostArray:
        return np.minimum(limits.max_steps - self.steps, self.allowance - self.effort)

    def restart_gradient(self, problems: HostArray, gram: Gram, limits: Limits, origin: Landmark | None = None) -> None:
        """Compute the gradient from zero or an `origin`. If time runs out, scale up the sample of rows done by then."""
        origin = origin or Landmark(np.zeros(1), self.duals.linear[problems], np.zeros(1))
        self.checked_beta[problems], self.gradient[problems], self.drift[problems] = origin
        self.path[problems] = 0
        move, layouts = self.beta[problems] - self.checked_beta[problems], self.layouts[problems]
        n_samples = int(np.ceil(np.count_nonzero(move) * gram.n_variables / ENTRIES_BETWEEN_CHECKS))
        positions = np.broadcast_to(np.arange(gram.n_variables), move.shape)
        total = np.zeros(())
        for done in range(1, n_samples + 1):
            sample = move if n_samples == 1 else move * (gram.layouts.rows[layouts] % n_samples == done - 1)
            total = total + to_host(gram.product(layouts, positions, sample))
            if done == n_samples or limits.expired():
                self.gradient[problems] -= total * (n_samples / done)
                self.drift[problems] += 0 if done == n_samples else np.inf
                return
