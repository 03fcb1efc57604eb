"""Divide the machines of a two-dimensional y into problem groups.

They all see every row, so they share one view and one Gram operator. A pair of classes gives the other classes' rows
no weight. Only where those idle rows would cost more than the kernel does is a column grouped as if it were alone.
"""

from collections.abc import Iterator

import numpy as np

from svm_xp.backends import HostArray
from svm_xp.gram import IndexMap
from svm_xp.kernels import Kernel
from svm_xp.problems.groups import ProblemGroup, max_variables, plan_groups
from svm_xp.problems.scheme import Scheme
from svm_xp.runtime.budget import Budget
from svm_xp.runtime.spans import spans

ROUNDS_FOR_A_BATCH = 4  # Setting up and checking a batch costs about as much as this many rounds.


def plan_column_groups(
    labels: HostArray, scheme: Scheme, copies: int, kernel: Kernel, budget: Budget
) -> Iterator[ProblemGroup]:
    """`labels` has a row for each column of y. Groups that share an operator come in a row, with one index map."""
    n_rows = labels.shape[1]
    shares = np.array([_gains_from_sharing(column, n_rows, kernel) for column in scheme.columns])
    sharing, rows, index = np.flatnonzero(shares), np.arange(n_rows), IndexMap.identity(n_rows, copies)
    for part in spans(len(sharing), max_variables(kernel, budget) // index.n_variables):
        machines = np.flatnonzero(np.isin(scheme.column_of, sharing[part]))
        positive, negative = scheme.sides[:, machines]
        yield ProblemGroup(rows, index, machines, 0 * machines, positive, machines[:, None].repeat(copies, 1), negative)
    for column in np.flatnonzero(~shares):
        order = np.argsort(labels[column], kind="stable")
        for group in plan_groups(labels[column, order], scheme.columns[column], copies, kernel, budget):
            machines = group.machines + scheme.machine_spans[column].start
            yield group._replace(rows=order[group.rows], machines=machines, slots=machines[:, None].repeat(2, 1))


def _gains_from_sharing(column: Scheme, n_rows: int, kernel: Kernel) -> bool:
    """Shared, each pair of classes passes over the whole matrix. Apart, the column computes that matrix anew."""
    if not column.is_pairwise:
        return True
    costs = kernel.backend.costs
    apart = ROUNDS_FOR_A_BATCH * costs.round + n_rows**2 * kernel.entry_nanoseconds / 2
    return column.n_machines * n_rows**2 * costs.scan < apart
