"""The pass over all the variables with which a round begins: who violates the KKT conditions, and by how much."""

from functools import reduce
from typing import Any, NamedTuple

from svm_xp.backends import Array, Backend, HostArray, fusable
from svm_xp.backends.portable.smo_rules import in_group
from svm_xp.solver.kkt import Slopes, Variables, is_free


class Survey(NamedTuple):
    """Each array has a row for each problem."""

    by_side: list[Array]  # Each variable's violation, measured from an estimate of the bias: positive if it violates.
    largest: Array  # Each variable's largest of those.
    is_free: Array
    # A column each:
    tops: list[Array]  # Each group's largest gradient in the up set.
    gap: Array
    n_violators: Array
    n_free: Array


@fusable
def survey(backend: Backend, problems: HostArray, everyone: Variables, *, n_groups: int) -> Survey:
    xp, variables = backend.xp, everyone.of(problems, backend)
    slopes, free = Slopes.at(variables, n_groups, xp), is_free(variables.beta, variables.lower, variables.upper)
    biases = []
    for group, middle in enumerate(slopes.midpoints(xp)):  # The free variables' mean gradient, if there are any.
        own = free if n_groups == 1 else free & in_group(variables.upper, group, n_groups)
        weights = xp.astype(own, backend.real)
        count = xp.sum(weights, axis=1)
        biases.append(xp.where(count > 0, xp.vecdot(weights, variables.gradient) / count, middle))

    by_side = slopes.violations(biases)
    largest = reduce(xp.maximum, by_side)
    counts = [xp.count_nonzero(marked, axis=1, keepdims=True) for marked in (largest > 0, free)]
    return Survey(by_side, largest, free, tops_of(slopes, xp), slopes.gap(xp)[:, None], *counts)


def tops_of(slopes: Slopes, xp: Any) -> list[Array]:
    return [xp.where(xp.isfinite(top), top, 0.0)[:, None] for top in slopes.steepest[::2]]
