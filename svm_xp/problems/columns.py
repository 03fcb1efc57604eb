"""Divide the machines of a two-dimensional y into problem groups.

They all see every row, so they share one view and one Gram operator. A pair of classes gives the other classes' rows
no weight. Only where those idle rows would cost more than sharing saves is a column grouped as if it were alone.
"""

from collections.abc import Iterator

import numpy as np

from svm_xp.backends import HostArray
from svm_xp.gram import IndexMap, holds_whole
from svm_xp.gram.plan import MIN_ROWS_PER_SET
from svm_xp.kernels import Kernel
from svm_xp.problems.groups import ProblemGroup, max_variables, plan_groups
from svm_xp.problems.scheme import Scheme
from svm_xp.runtime.budget import Budget
from svm_xp.runtime.spans import spans

ROUNDS_FOR_A_BATCH = 4  # Setting up and checking a batch costs about as much as this many rounds.


def plan_column_groups(
    labels: HostArray, scheme: Scheme, copies: int, kernel: Kernel, budget: Budget, n_fits: int
) -> Iterator[ProblemGroup]:
    """`labels` has a row for each column of y. Groups that share an operator come in a row, with one index map."""
    n_rows = labels.shape[1]
    gains = {column: _gains_from_sharing(column, n_rows, kernel, budget) for column in set(scheme.columns)}
    shares = np.array([gains[column] for column in scheme.columns])
    sharing, rows, index = np.flatnonzero(shares), np.arange(n_rows), IndexMap.identity(n_rows, copies)
    for part in spans(len(sharing), _columns_at_once(index, kernel, budget)):
        machines = np.flatnonzero(np.isin(scheme.column_of, sharing[part]))
        positive, negative = scheme.sides[:, machines]
        yield ProblemGroup(rows, index, machines, 0 * machines, positive, machines[:, None].repeat(copies, 1), negative)
    for column in np.flatnonzero(~shares):
        order = np.argsort(labels[column], kind="stable")
        for group in plan_groups(labels[column, order], scheme.columns[column], copies, kernel, budget, n_fits):
            machines = group.machines + scheme.machine_spans[column].start
            yield group._replace(rows=order[group.rows], machines=machines, slots=machines[:, None].repeat(2, 1))


def _gains_from_sharing(column: Scheme, n_rows: int, kernel: Kernel, budget: Budget) -> bool:
    """Shared, each pair of classes passes over the whole matrix. Apart, the column computes that matrix anew."""
    if not column.is_pairwise:
        return True
    costs = kernel.backend.costs
    apart = ROUNDS_FOR_A_BATCH * costs.round + n_rows**2 * kernel.entry_nanoseconds / 2
    return column.n_machines * n_rows**2 * costs.scan < apart and holds_whole(kernel, n_rows, 1, budget)


def _columns_at_once(index: IndexMap, kernel: Kernel, budget: Budget) -> int:
    """Among many rows, columns seldom change the same ones in a round, and a problem shrinks sooner on its own."""
    costs = kernel.backend.costs
    is_large = index.width >= MIN_ROWS_PER_SET * costs.set_sizes[1]
    if is_large and costs.side_by_side == 1 and not kernel.is_expensive:
        return 1
    return max_variables(kernel, budget) // index.n_variables
