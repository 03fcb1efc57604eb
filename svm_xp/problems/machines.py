"""The solved machines of one model, gathered batch by batch."""

from typing import NamedTuple

import numpy as np

from svm_xp.backends import HostArray
from svm_xp.problems.scheme import Scheme
from svm_xp.solver import Duals, Solution, Status

# The score of a one-vs-rest class without weight: finite in float32, and below every real one.
NEVER_PREDICTED = -1e30


class Batch(NamedTuple):
    """Problems that are solved together, each one machine under one weighting of the rows."""

    weighting_of: HostArray
    members: HostArray  # Each machine's place in its group ...
    machines: HostArray  # ... and in the model.
    # The rest are (problems, variables).
    places: HostArray  # In a flattened table by column of y and row.
    is_own: HostArray  # Whether it is no padding, and of one of the machine's classes.
    rows: HostArray  # Of the training set.
    slots: HostArray  # The rows of `dual_coef` that the coefficients go to.
    signs: HostArray

    def at_variables(self, table: HostArray) -> HostArray:
        """What a `(weightings, columns, rows)` table holds for each variable."""
        return table.reshape(len(table), -1)[self.weighting_of[:, None], self.places]


class Solved(NamedTuple):
    step: int  # On the path of formulations.
    batch: Batch
    duals: Duals
    solution: Solution
    intercepts: HostArray
    margins: HostArray

    @property
    def divisors(self) -> HostArray:
        return np.where(self.margins > 0, self.margins, 1.0)

    @property
    def sums(self) -> HostArray:
        """`K @ beta` at every variable's row, held out or not. It is in the gradient."""
        return self.duals.linear - self.solution.gradient

    def spreads(self) -> HostArray:
        """The standard deviation of `sums` over each problem's training rows."""
        used = self.duals.lower < self.duals.upper
        return np.std(self.sums, axis=1, where=used | ~used.any(axis=1, keepdims=True))

    def decisions(self) -> HostArray:
        return (self.sums + self.intercepts[:, None]) / self.divisors[:, None]


class Machines:
    def __init__(self, scheme: Scheme, n_rows: int) -> None:
        self.scheme, count = scheme, scheme.n_machines
        self.beta = np.zeros((scheme.n_slots, n_rows))  # Not yet divided by the margins.
        self.intercept, self.divisor, self.gap = np.zeros(count), np.ones(count), np.zeros(count)
        self.steps, self.status = np.zeros(count, np.int64), np.zeros(count, np.int64)

    def store(self, solved: Solved, weighting: int) -> None:
        own = (solved.batch.weighting_of == weighting).nonzero()[0]
        solution, machines = solved.solution, solved.batch.machines[own]
        problem, variable = solution.beta[own].nonzero()
        used = own[problem], variable
        np.add.at(self.beta, (solved.batch.slots[used], solved.batch.rows[used]), solution.beta[used])
        self.intercept[machines], self.divisor[machines] = solved.intercepts[own], solved.divisors[own]
        self.gap[machines], self.steps[machines] = solution.gap[own], solution.steps[own]
        flat = (solved.margins == 0) & (solution.status == Status.CONVERGED.value)
        self.status[machines] = np.where(flat, Status.NO_MARGIN.value, solution.status)[own]

    def rule_out(self, column: int, absent: HostArray) -> None:
        """Make each of the column's classes that is `absent` lose to every class that is not."""
        scheme = self.scheme.columns[column]
        if scheme.is_pairwise:
            first, second = (absent[side] for side in scheme.pairs)
            settled, intercept = first | second, second.astype(float) - first
        elif scheme.n_classes > 2:
            settled, intercept = absent, np.full(len(absent), NEVER_PREDICTED)
        else:
            settled, intercept = absent[:1] | absent[1:], np.where(absent[:1], 1.0, -1.0)
        machines = self.scheme.machine_spans[column].start + np.flatnonzero(settled)
        self.intercept[machines], self.divisor[machines], self.status[machines] = intercept[settled], 1, 0
