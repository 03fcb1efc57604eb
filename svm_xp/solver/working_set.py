"""Choose the working sets of the next round, on the device and without waiting for it.

A round takes as many violators from the up set as from the low set, after some *retained* variables:

- Usually, the free variables of the last round. Without them, rounds undo each other.
- If the free variables outnumber a working set, the neighbours of the worst violator. Progress is then slow because
  near rows trade weight from round to round, and solving a whole neighbourhood at once settles it.
- In a round of several sets, any free variables. The choice is then cut into sets by place.

A round of one set always has the worst violating pair, which is what makes the rounds converge.
"""

from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np

from svm_xp.backends import Array, Backend, HostArray, fusable
from svm_xp.backends.portable.smo_rules import in_group
from svm_xp.kernels.points import Points
from svm_xp.solver.iterate import Iterate
from svm_xp.solver.kkt import Slopes, Variables
from svm_xp.solver.schedule import Shape
from svm_xp.solver.survey import LastRound, Retained, Survey, strongest, survey, tops_of

FREE_SHARE, NEIGHBOUR_SHARE = 5 / 8, 7 / 8  # Of a round's variables, the most that are retained.
# With fewer retained than this share, most support vectors end at a bound. The worst violators then lie close
# together and a few would do for all, so a random draw of violators gains more.
DRAW_BELOW_SHARE = 0.35
DIRECTION_SAMPLE = 64  # About so many rows of a part show its longest direction.
TINY = 1e-30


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
        sets = self.choose(problems, shape)
        return sets if shape.n_sets == 1 else self._cut_by_place(int(problems[0]), sets, shape)

    def choose(self, problems: HostArray, shape: Shape) -> WorkingSets:
        """The round's variables, not yet cut into sets."""
        jitter = self._jitter(self.n_variables)
        self._last = problems, WorkingSets(*self.iterate.scan(problems, lambda some: self._choose(some, shape, jitter)))
        return self._last[1]

    def survey(self, problems: HostArray, share: float | None = None, count: int = 0, jitter: Array = None) -> Survey:
        """It retains a `share` of `count` variables: free ones of the last round, or given a `jitter` any free ones."""
        last, n_retained = None, None if share is None else int(share * count)
        if self._last is not None and jitter is None:
            earlier, sets = self._last
            last = LastRound(np.searchsorted(earlier, problems), sets.positions, sets.is_new)
        if n_retained is not None:  # A multiple of 4, so that they can be shared equally among the sides.
            n_retained = min(n_retained, last.positions.shape[1] if last else count) // 4 * 4
        everyone, n_groups = self.iterate.all_variables, self.iterate.n_groups
        return survey(self.backend, problems, everyone, last, n_retained, jitter, n_groups=n_groups)

    def _everything(self, problems: HostArray) -> WorkingSets:
        backend = self.backend
        variables, gap = measured_from_the_top(
            backend, problems, self.iterate.all_variables, n_groups=self.iterate.n_groups
        )
        positions = self.xp.broadcast_to(backend.array(np.arange(self.n_variables)), variables.beta.shape)
        # `is_new` and the counts steer only the choice of sets, so here any array stands in for them.
        return WorkingSets(positions, positions, *variables, gap, gap, gap)

    def _choose(self, problems: HostArray, shape: Shape, jitter: Array) -> WorkingSets:
        backend, count = self.backend, shape.n_sets * shape.size
        retained: Retained | None
        if shape.is_neighbourhood:
            survey = self.survey(problems)
            closeness = self.iterate.gram.rows(self._centres(problems, survey))
            retained = _neighbours(backend, survey.violation, closeness, jitter, int(NEIGHBOUR_SHARE * count) // 4 * 4)
        else:
            survey = self.survey(problems, FREE_SHARE, count, jitter if shape.n_sets > 1 else None)
            retained = survey.retained
        per_side, draw_below = count // len(survey.violations), round(DRAW_BELOW_SHARE * count) if retained else 0
        # Before the first round, a few without priority stand in, so that one compiled form serves all rounds.
        retained = retained or Retained(backend.array(np.arange(4)[None]), backend.zeros((1, 4)))
        everyone, own = self.iterate.all_variables, (survey.violations, survey.tops, retained)
        positions, is_new, chosen = _gather(backend, problems, everyone, *own, jitter, per_side, draw_below)
        return WorkingSets(positions, is_new, *chosen, survey.gap, survey.n_violators, survey.n_free)

    def _centres(self, problems: HostArray, survey: Survey) -> Points:
        """Of the neighbourhoods."""
        return self.iterate.gram.points_at(_worst(self.backend, survey.violation))

    def _cut_by_place(self, problem: int, sets: WorkingSets, shape: Shape) -> WorkingSets:
        """Halve them again and again, until each part is a set. Random starts move the borders from round to round."""
        backend, count = self.backend, shape.n_sets * shape.size
        coordinates = self.iterate.gram.coordinates(int(self.iterate.views[problem]), sets.positions[0, :])
        parts, start = backend.array(np.arange(count)[None]), self._jitter(count)[0, :]
        while (length := parts.shape[1]) > shape.size:
            stride = max(2, length // DIRECTION_SAMPLE)
            parts = backend.halve_by_place(coordinates, parts, stride, start[: -(-length // stride)])
        *by_variable, gap, n_violators, n_free = sets
        ordered = _in_order(backend, self.xp.reshape(parts, (1, -1)), by_variable)
        return WorkingSets._make([*ordered, gap, n_violators, n_free])

    def _jitter(self, count: int) -> Array:
        """A row of random factors between 1/2 and 1, for draws and to keep ties from slowing `top_k`."""
        start = int(self._rng.integers(self._factors.shape[1] - count))
        return self._factors[:, start : start + count]


@singledispatch
def selector_for(iterate: Iterate) -> Selector:
    """The `cluster` package registers its own."""
    return Selector(iterate)


@fusable
def _worst(backend: Backend, violation: Array) -> Array:
    return backend.xp.argmax(violation, axis=1)


@fusable
def _neighbours(backend: Backend, violation: Array, closeness: Array, jitter: Array, count: int) -> Retained:
    priority = backend.xp.where(violation > 0, backend.xp.astype(closeness, jitter.dtype) + TINY, -1.0)
    return strongest(priority * (1 + jitter / 1024), count, backend)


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

    Scores rank them: the worst violator (infinity), the retained (`huge`), the rest by their violation, those that
    cannot move that way (`floor`), and those that another side has taken.

    Return their positions, whether each is new, and the variables themselves.
    """
    xp, each, n_sides = backend.xp, backend.each_row(violations[0]), len(violations)
    huge, infinity = float(xp.finfo(backend.real).max) / 2, backend.zeros((1, 1)) + xp.inf
    floor = -huge * jitter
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
def measured_from_the_top(
    backend: Backend, problems: HostArray, everyone: Variables, *, n_groups: int
) -> tuple[Variables, Array]:
    """These problems' variables as in `WorkingSets`, and their gaps."""
    xp, variables = backend.xp, everyone.of(problems, backend)
    slopes = Slopes.at(variables, n_groups, xp)
    return _from_the_top(variables, tops_of(slopes, xp), xp), slopes.gap(xp)[:, None]


@fusable
def _in_order(backend: Backend, order: Array, arrays: list[Array]) -> list[Array]:
    return [backend.pick(array, backend.each_row(order), order) for array in arrays]


def _from_the_top(variables: Variables, tops: list[Array], xp: Any) -> Variables:
    top = tops[0] if len(tops) == 1 else xp.where(in_group(variables.upper, 0, 2), *tops)
    return variables._replace(gradient=variables.gradient - top)
