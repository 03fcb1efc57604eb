"""Choose the working sets of the next round, on the device and without waiting for it.

A round takes as many violators from the up set as from the low set, after some *retained* variables:

- Usually, the free variables of the last round. Without them, rounds undo each other.
- If the free variables outnumber a working set, the neighbours of the worst violator. Progress is then slow because
  near rows trade weight from round to round, and solving a whole neighbourhood at once settles it.
- In a round of several sets, any free variables. The choice is then cut into sets by place.

A round of one set always has the worst violating pair, which is what makes the rounds converge.
"""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from svm_xp.backends import Array, Backend, HostArray, fusable
from svm_xp.backends.portable.smo_rules import in_group
from svm_xp.solver.iterate import Iterate
from svm_xp.solver.kkt import Slopes, Variables, is_free
from svm_xp.solver.schedule import Shape

FREE_SHARE, NEIGHBOUR_SHARE = 5 / 8, 7 / 8  # Of a round's variables, the most that are retained.
# With fewer retained than this share, most support vectors end at a bound. The worst violators then lie close
# together and a few would do for all, so a random draw of violators gains more.
DRAW_BELOW_SHARE = 0.35
DIRECTION_SAMPLE = 64  # About so many rows of a part show its longest direction.
TINY = 1e-30


class Retained(NamedTuple):
    """Those of positive `priority` get a place."""

    positions: Array
    priority: Array


class WorkingSets(NamedTuple):
    """Each array has a row for each problem, in which its sets stand one after the other."""

    positions: Array
    is_new: Array  # Whether it was not retained.
    beta: Array
    gradient: Array  # Only differences matter, so it is measured from its group's top, which keeps float32's digits.
    lower: Array
    upper: Array
    # Of the whole problem, as a column each:
    gap: Array
    n_violators: Array
    n_free: Array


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


class Selector:
    def __init__(self, iterate: Iterate) -> None:
        self.iterate, self.backend, self.xp = iterate, iterate.backend, iterate.backend.xp
        self.is_whole, self.n_variables = iterate.gram.is_whole, iterate.gram.n_variables
        self._last: tuple[HostArray, WorkingSets] | None = None
        if not self.is_whole:
            self._rng = np.random.default_rng(0)
            self._factors = self.backend.array(1 - self._rng.random((1, 2 * self.n_variables)) / 2)

    def select(self, problems: HostArray, shape: Shape) -> WorkingSets:
        if self.is_whole:
            return WorkingSets(*self.iterate.scan(problems, self._everything))
        jitter = self._jitter(self.n_variables)
        sets = WorkingSets(*self.iterate.scan(problems, lambda some: self._choose(some, shape, jitter)))
        if shape.n_sets > 1:
            sets = self._cut_by_place(int(problems[0]), sets, shape)
        self._last = problems, sets
        return sets

    def survey(self, problems: HostArray, n_retained: int | None = None, jitter: Array = None) -> Survey:
        """With `jitter` it retains any free variables, and otherwise those of the last round."""
        last = None
        if self._last is not None and jitter is None:
            earlier, sets = self._last
            last = LastRound(np.searchsorted(earlier, problems), sets.positions, sets.is_new)
            n_retained = n_retained and min(n_retained, sets.positions.shape[1])
        n_retained = n_retained and n_retained // 4 * 4  # So that they can be shared equally among the sides.
        everyone, n_groups = self.iterate.all_variables, self.iterate.n_groups
        return _survey(self.backend, problems, everyone, last, n_retained, jitter, n_groups=n_groups)

    def _everything(self, problems: HostArray) -> WorkingSets:
        backend = self.backend
        variables, gap = _whole(backend, problems, self.iterate.all_variables, n_groups=self.iterate.n_groups)
        positions = self.xp.broadcast_to(backend.array(np.arange(self.n_variables)), variables.beta.shape)
        # Nothing reads `is_new` or the counts of a whole problem, so any array stands in for them.
        return WorkingSets(positions, positions, *variables, gap, gap, gap)

    def _choose(self, problems: HostArray, shape: Shape, jitter: Array) -> WorkingSets:
        backend, count = self.backend, shape.n_sets * shape.size
        retained: Retained | None
        if shape.is_neighbourhood:
            survey = self.survey(problems)
            closeness = self.iterate.gram.rows(_worst(backend, survey.violation))
            retained = _neighbours(backend, survey.violation, closeness, jitter, int(NEIGHBOUR_SHARE * count) // 4 * 4)
        else:
            survey = self.survey(problems, int(FREE_SHARE * count), jitter if shape.n_sets > 1 else None)
            retained = survey.retained
        sizes = count // len(survey.violations), round(DRAW_BELOW_SHARE * count) if retained else 0
        retained = retained or Retained(backend.array(np.arange(4)[None]), backend.zeros((1, 4)))
        everyone, own = self.iterate.all_variables, (survey.violations, survey.tops, retained)
        positions, is_new, chosen = _gather(backend, problems, everyone, *own, jitter, *sizes)
        return WorkingSets(positions, is_new, *chosen, survey.gap, survey.n_violators, survey.n_free)

    def _cut_by_place(self, problem: int, sets: WorkingSets, shape: Shape) -> WorkingSets:
        """Halve them again and again, until each part is a set. Random starts move the borders from round to round."""
        backend, count = self.backend, shape.n_sets * shape.size
        coordinates = self.iterate.gram.coordinates(int(self.iterate.views[problem]), sets.positions[0, :])
        parts, start = backend.array(np.arange(count)[None]), self._jitter(count)[0, :]
        while (length := parts.shape[1]) > shape.size:
            stride = max(2, length // DIRECTION_SAMPLE)
            parts = backend.halve_by_place(coordinates, parts, stride, start[: -(-length // stride)])
        return WorkingSets._make([*_in_order(backend, self.xp.reshape(parts, (1, -1)), sets[:6]), *sets[6:]])

    def _jitter(self, count: int) -> Array:
        """A row of random factors between 1/2 and 1, for draws and to keep ties from slowing `top_k`."""
        start = int(self._rng.integers(self._factors.shape[1] - count))
        return self._factors[:, start : start + count]


@fusable
def _survey(
    backend: Backend,
    problems: HostArray,
    everyone: Variables,
    last: LastRound | None,
    n_retained: int | None,
    jitter: Array,
    *,
    n_groups: int,
) -> Survey:
    xp, variables = backend.xp, everyone.of(problems, backend)
    slopes, each = Slopes.at(variables, n_groups, xp), backend.each_row(variables.beta)
    free, retained, sample = is_free(variables.beta, variables.lower, variables.upper), None, None
    if jitter is not None:
        retained = _strongest(xp.astype(free, jitter.dtype) + jitter - 1, n_retained, backend)
        sample = retained.positions
    elif last is not None:
        sample = backend.rows(last.positions, last.rows)
        if n_retained is not None:  # Newcomers have priority, so that the retained ones keep changing.
            priority = xp.astype(backend.pick(free, each, sample), backend.real)
            priority = priority + priority * xp.astype(backend.rows(last.is_new, last.rows), backend.real)
            best, priority = _strongest(priority, n_retained, backend)
            retained = Retained(backend.pick(sample, each, best), priority)

    violations = slopes.violations(slopes.midpoints(xp) if sample is None else _biases(slopes, sample, backend))
    violation = reduce(xp.maximum, violations)
    counts = [xp.count_nonzero(marked, axis=1, keepdims=True) for marked in (violation > 0, free)]
    return Survey(violations, violation, retained, _tops(slopes, xp), slopes.gap(xp)[:, None], *counts)


def _biases(slopes: Slopes, sample: Array, backend: Backend) -> list[Array]:
    """For each group, the mean gradient of the sample's free variables, or else the middle of the gap."""
    xp, each, biases = backend.xp, backend.each_row(sample), []
    for up, low, middle in zip(slopes.sides[::2], slopes.sides[1::2], slopes.midpoints(xp), strict=True):
        gradient = backend.pick(up, each, sample)
        free = xp.isfinite(gradient + backend.pick(low, each, sample))
        count = xp.sum(xp.astype(free, gradient.dtype), axis=1)
        biases.append(xp.where(count > 0, xp.sum(xp.where(free, gradient, 0.0), axis=1) / count, middle))
    return biases


@fusable
def _worst(backend: Backend, violation: Array) -> Array:
    return backend.xp.argmax(violation, axis=1)


@fusable
def _neighbours(backend: Backend, violation: Array, closeness: Array, jitter: Array, count: int) -> Retained:
    priority = backend.xp.where(violation > 0, backend.xp.astype(closeness, jitter.dtype) + TINY, -1.0)
    return _strongest(priority * (1 + jitter / 1024), count, backend)


def _strongest(priority: Array, count: Any, backend: Backend) -> Retained:
    best = backend.top_k(priority, count)
    return Retained(best, backend.pick(priority, backend.each_row(best), best))


@fusable
def _gather(
    backend: Backend,
    problems: HostArray,
    everyone: Variables,
    violations: list[Array],
    tops: list[Array],
    retained: Retained,
    jitter: Array,
    per_side: int,
    draw_below: int,
) -> tuple[Array, Array, Variables]:
    """Distinct variables, as many for each side: its worst violator, its share of the retained, then others.

    Return their positions, whether each is new, and the variables themselves.
    """
    xp, each, n_sides = backend.xp, backend.each_row(violations[0]), len(violations)
    huge, infinity = float(xp.finfo(backend.real).max) / 2, backend.zeros((1, 1)) + xp.inf
    floor = -huge * jitter  # A variable that cannot move still ranks above one that is taken.
    draws = xp.count_nonzero(retained.priority > 0, axis=1, keepdims=True) < draw_below
    ceiling = xp.where(draws, TINY * jitter, xp.inf)  # Cut off at this, the violators rank by chance.

    chosen: list[Array] = []
    is_new = []
    for side, violation in enumerate(violations):
        scores = xp.minimum(xp.maximum(violation, floor), ceiling)
        own, priority = (array[:, side::n_sides] for array in retained)
        scores = backend.put(scores, each, own, xp.where(priority > 0, huge, backend.pick(scores, each, own)))
        scores = backend.put(scores, each, xp.argmax(violation, axis=1, keepdims=True), infinity)
        for taken in chosen:
            scores = backend.put(scores, each, taken, -infinity)
        chosen.append(backend.top_k(scores, per_side))
        is_new.append(backend.pick(scores, each, chosen[-1]) < huge)
    positions, owners = xp.concat(chosen, axis=1), backend.array(problems)[:, None]
    variables = Variables(*(backend.pick(array, owners, positions) for array in everyone))
    return positions, xp.concat(is_new, axis=1), _from_the_top(variables, tops, xp)


@fusable
def _whole(backend: Backend, problems: HostArray, everyone: Variables, *, n_groups: int) -> tuple[Variables, Array]:
    xp, variables = backend.xp, everyone.of(problems, backend)
    slopes = Slopes.at(variables, n_groups, xp)
    return _from_the_top(variables, _tops(slopes, xp), xp), slopes.gap(xp)[:, None]


@fusable
def _in_order(backend: Backend, order: Array, arrays: tuple[Array, ...]) -> list[Array]:
    return [backend.pick(array, backend.each_row(order), order) for array in arrays]


def _tops(slopes: Slopes, xp: Any) -> list[Array]:
    return [xp.where(xp.isfinite(top), top, 0.0)[:, None] for top in slopes.steepest[::2]]


def _from_the_top(variables: Variables, tops: list[Array], xp: Any) -> Variables:
    top = tops[0] if len(tops) == 1 else xp.where(in_group(variables.upper, 0, 2), *tops)
    return variables._replace(gradient=variables.gradient - top)
