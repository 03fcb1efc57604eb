"""The pass over all the variables with which a round begins: who violates by how much, and who is to be retained."""

from functools import reduce
from typing import Any, NamedTuple

from svm_xp.backends import Array, Backend, HostArray, fusable
from svm_xp.solver.kkt import Slopes, Variables, is_free


class Retained(NamedTuple):
    """Those of positive `priority` get a place."""

    positions: Array
    priority: Array


class LastRound(NamedTuple):
    rows: HostArray  # Where each of the present problems is in the two arrays.
    positions: Array
    is_new: Array


class Survey(NamedTuple):
    """What a pass over all the variables shows."""

    violations: list[Array]  # By side, measured from an estimate of the bias, so that a violator's is positive.
    violation: Array  # The largest of those.
    retained: Retained | None
    # A column each:
    tops: list[Array]  # Each group's largest gradient in the up set.
    gap: Array
    n_violators: Array
    n_free: Array


@fusable
def survey(
    backend: Backend,
    problems: HostArray,
    everyone: Variables,
    last: LastRound | None,
    n_retained: int | None,
    jitter: Array,
    *,
    n_groups: int,
) -> Survey:
    """Given `jitter`, retain `n_retained` free variables drawn by it. Otherwise retain those of the `last` round."""
    xp, variables = backend.xp, everyone.of(problems, backend)
    slopes, each = Slopes.at(variables, n_groups, xp), backend.each_row(variables.beta)
    free, retained, sample = is_free(variables.beta, variables.lower, variables.upper), None, None
    if jitter is not None:
        retained = strongest(xp.astype(free, jitter.dtype) + jitter - 1, n_retained, backend)
        sample = retained.positions
    elif last is not None:
        sample = backend.rows(last.positions, last.rows)
        if n_retained is not None:  # Newcomers have priority, so that the retained ones keep changing.
            priority = xp.astype(backend.pick(free, each, sample), backend.real)
            priority = priority + priority * xp.astype(backend.rows(last.is_new, last.rows), backend.real)
            best, priority = strongest(priority, n_retained, backend)
            retained = Retained(backend.pick(sample, each, best), priority)

    violations = slopes.violations(slopes.midpoints(xp) if sample is None else _biases(slopes, sample, backend))
    violation = reduce(xp.maximum, violations)
    counts = [xp.count_nonzero(marked, axis=1, keepdims=True) for marked in (violation > 0, free)]
    return Survey(violations, violation, retained, tops_of(slopes, xp), slopes.gap(xp)[:, None], *counts)


def _biases(slopes: Slopes, sample: Array, backend: Backend) -> list[Array]:
    """For each group, the mean gradient of the sample's free variables, or else the middle of the gap."""
    xp, each, biases = backend.xp, backend.each_row(sample), []
    for up, low, middle in zip(slopes.sides[::2], slopes.sides[1::2], slopes.midpoints(xp), strict=True):
        gradient = backend.pick(up, each, sample)
        free = xp.isfinite(gradient + backend.pick(low, each, sample))
        count = xp.sum(xp.astype(free, gradient.dtype), axis=1)
        biases.append(xp.where(count > 0, xp.sum(xp.where(free, gradient, 0.0), axis=1) / count, middle))
    return biases


def strongest(priority: Array, count: Any, backend: Backend) -> Retained:
    best = backend.top_k(priority, count)
    return Retained(best, backend.pick(priority, backend.each_row(best), best))


def tops_of(slopes: Slopes, xp: Any) -> list[Array]:
    return [xp.where(xp.isfinite(top), top, 0.0)[:, None] for top in slopes.steepest[::2]]
