"""What the host knows of each problem: a few numbers, from which it decides when to stop."""

import numpy as np

from svm_xp.backends import HostArray
from svm_xp.gram import Gram
from svm_xp.solver.duals import Status
from svm_xp.solver.moves import Report
from svm_xp.solver.schedule import Shape


class Progress:
    def __init__(self, tol: HostArray, allowance: int, max_steps: int) -> None:
        count = len(tol)
        self.tol = self.goal = tol  # A descent's goal is tol, or the gap that rounding allows if that is more.
        self.status = np.full(count, Status.OPEN.value)
        # The last KKT gap that was seen: in a descent that from before the last round, and after it the verified one.
        self.gap = np.full(count, np.inf)
        self.least_gap = np.full(count, np.inf)  # At the start of any round.
        self.rounding_floor = np.zeros(count)  # The typical error of the gradient that even full precision leaves.
        self.steps = np.zeros(count, np.int64)
        self.max_steps = max_steps
        self.effort = np.zeros(count, np.int64)  # The steps, and a charge in steps for each round.
        self.allowance = np.full(count, allowance)  # The effort at which a descent pauses to be reviewed.
        self.stood_still = np.zeros(count, bool)  # Whether the last round could change nothing.
        self.shrinks_below = np.inf  # The number of violators from which shrinking is worth another try.

    @property
    def open(self) -> HostArray:
        return np.flatnonzero(self.status == Status.OPEN.value)

    @property
    def n_done(self) -> int:
        return int(np.count_nonzero((self.status != Status.OPEN) | (self.gap <= self.tol)))

    def steps_left(self) -> HostArray:
        """Under the user's limit on steps, and under the allowance, which rounds use up too."""
        return np.minimum(self.max_steps - self.steps, self.allowance - self.effort)

    def start_descent(self, problems: HostArray) -> None:
        self.stood_still[problems], self.shrinks_below = False, np.inf

    def record(self, problems: HostArray, shape: Shape, report: Report, gram: Gram) -> None:
        gap_before, steps = report.gap, report.steps.astype(np.int64)
        costs = gram.backend.costs
        overhead = shape.n_sets * shape.size + int(costs.round / len(problems) / costs.of_step(shape.size))
        self.gap[problems], self.least_gap[problems] = gap_before, np.minimum(self.least_gap[problems], gap_before)
        self.steps[problems] += steps
        self.effort[problems] += steps + overhead
        if shape.n_sets == 1:  # Several sets can all be optimal while the problem is not.
            self.stood_still[problems] = report.n_changed == 0
