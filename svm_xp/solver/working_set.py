"""Choose the working sets of the next round, on the device and without waiting for it.

A round takes as many violators from the up set as from the low set, after some *retained* variables:

- Usually, the free variables of the last round. Without them, rounds undo each other.
- If the free variables outnumber a working set, the neighbours of the worst violator. Progress is then slow because
  near rows trade weight from round to round, and solving a whole neighbourhood at once settles it.
- In a round of several sets, any free variables. The choice is then cut into sets by place.

A round of one set always has the worst violating pair, which is what makes the rounds converge.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from svm_xp.backends import Array, Backend, HostArray
from svm_xp.backends.portable.smo_rules import in_group
from svm_xp.solver.iterate import Iterate
from svm_xp.solver.kkt import Slopes, Variables, is_free
from svm_xp.solver.schedule import Shape

FREE_SHARE, NEIGHBOUR_SHARE = 5 / 8, 7 / 8  # Of a round's variables, the most that are retained.
# With fewer retained than this share, most support vectors end at a bound. The worst violators then lie close
# together and a few would do for all, so a random draw of violators gains more.
DRAW_BELOW_SHARE = 0.35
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


class Selector:
    def __init__(self, iterate: Iterate) -> None:
        self.iterate, self.backend, self.xp = iterate, iterate.backend, iterate.backend.xp
        self.is_whole, self.n_variables = iterate.gram.is_whole, iterate.gram.n_variables
        self._last: tuple[HostArray, Retained] | None = None
        if not self.is_whole:
            self._rng = np.random.default_rng(0)
            self._factors = self.backend.array(1 - self._rng.random(2 * self.n_variables) / 2)

    def select(self, problems: HostArray, shape: Shape) -> WorkingSets:
        if self.is_whole:
            return WorkingSets(*self.iterate.scan(problems, self._everything))
        jitter = self._jitter(self.n_variables)
        sets = WorkingSets(*self.iterate.scan(problems, lambda some: self._choose(some, shape, jitter)))
        return sets if shape.n_sets == 1 else self._cut_by_place(int(problems[0]), sets, shape)

    def remember(self, problems: HostArray, sets: WorkingSets, beta: Array) -> None:
        """Note who is free after the round. Newcomers have priority, so that the retained ones keep changing."""
        if not self.is_whole:
            xp, free = self.xp, is_free(beta, sets.lower, sets.upper)
            priority = xp.astype(free, xp.int32) + xp.astype(free & sets.is_new, xp.int32)
            self._last = problems, Retained(sets.positions, priority)

    def violations(self, problems: HostArray, slopes: Slopes, last: Retained | None = None) -> list[Array]:
        """Measured from the mean gradient of the last round's free variables, or else from the middle of the gap."""
        backend, xp, biases = self.backend, self.xp, slopes.midpoints(self.xp)
        if last := last or self._last_round(problems):
            places = backend.each_row(last.positions), last.positions
            for group, (up, low) in enumerate(zip(slopes.sides[::2], slopes.sides[1::2], strict=True)):
                gradient = backend.pick(up, *places)
                free = xp.isfinite(gradient + backend.pick(low, *places))
                count = xp.sum(xp.astype(free, gradient.dtype), axis=1)
                mean = xp.sum(xp.where(free, gradient, 0.0), axis=1) / count
                biases[group] = xp.where(count > 0, mean, biases[group])
        return slopes.violations(biases)

    def _everything(self, problems: HostArray) -> WorkingSets:
        xp, variables = self.xp, self.iterate.variables(problems)
        slopes = Slopes.at(variables, self.iterate.n_groups, xp)
        positions = xp.broadcast_to(xp.arange(self.n_variables, device=self.backend.device), variables.beta.shape)
        gap = slopes.gap(xp)[:, None]
        # Nothing reads `is_new` or the counts of a whole problem, so any array stands in for them.
        return WorkingSets(positions, positions, *self._from_the_top(variables, slopes), gap, gap, gap)

    def _choose(self, problems: HostArray, shape: Shape, jitter: Array) -> WorkingSets:
        backend, xp, count = self.backend, self.xp, shape.n_sets * shape.size
        variables = self.iterate.variables(problems)
        slopes = Slopes.at(variables, self.iterate.n_groups, xp)
        free, last = is_free(variables.beta, variables.lower, variables.upper), self._last_round(problems)
        if shape.n_sets > 1:
            last = strongest(xp.astype(free, jitter.dtype) + jitter - 1, FREE_SHARE * count, backend)
        violations = self.violations(problems, slopes, last)
        violation = reduce(xp.maximum, violations)

        if shape.is_neighbourhood:
            closeness = xp.astype(self.iterate.gram.rows(xp.argmax(violation, axis=1)), jitter.dtype)
            priority = xp.where(violation > 0, closeness + TINY, -1.0) * (1 + jitter / 1024)
            retained: Retained | None = strongest(priority, NEIGHBOUR_SHARE * count, backend)
        elif last is not None:
            best, priority = strongest(last.priority, FREE_SHARE * count, backend)
            retained = Retained(backend.pick(last.positions, backend.each_row(best), best), priority)
        else:
            retained = None
        positions, is_new = choose_violators(violations, retained, count, jitter, backend)

        chosen = Variables(*(backend.pick(array, backend.each_row(positions), positions) for array in variables))
        counts = (xp.count_nonzero(marked, axis=1, keepdims=True) for marked in (violation > 0, free))
        return WorkingSets(positions, is_new, *self._from_the_top(chosen, slopes), slopes.gap(xp)[:, None], *counts)

    def _cut_by_place(self, problem: int, sets: WorkingSets, shape: Shape) -> WorkingSets:
        coordinates = self.iterate.gram.coordinates(int(self.iterate.views[problem]), sets.positions[0, :])
        order = split_spatially(coordinates, shape.size, self._jitter(coordinates.shape[0]), self.backend)
        return WorkingSets(*(array if array.shape[1] == 1 else self.xp.take(array, order, axis=1) for array in sets))

    def _from_the_top(self, variables: Variables, slopes: Slopes) -> Variables:
        xp = self.xp
        tops = [xp.where(xp.isfinite(top), top, 0.0)[:, None] for top in slopes.steepest[::2]]
        top = tops[0] if len(tops) == 1 else xp.where(in_group(variables.upper, 0, 2), *tops)
        return variables._replace(gradient=variables.gradient - top)

    def _last_round(self, problems: HostArray) -> Retained | None:
        if self._last is None:
            return None
        earlier, last = self._last
        if len(earlier) == len(problems):
            return last
        return Retained(*(self.backend.take(array, np.searchsorted(earlier, problems)) for array in last))

    def _jitter(self, count: int) -> Array:
        """Random factors between 1/2 and 1, for draws and to keep ties from slowing `top_k`."""
        start = int(self._rng.integers(self._factors.shape[0] - count))
        return self._factors[start : start + count]


def strongest(priority: Array, count: float, backend: Backend) -> Retained:
    """About `count` of them: a multiple of 4, so that they can be shared equally among the sides."""
    best = backend.top_k(priority, int(min(count, priority.shape[1])) // 4 * 4)
    return Retained(best, backend.pick(priority, backend.each_row(best), best))


def choose_violators(
    violations: list[Array], retained: Retained | None, count: int, jitter: Array, backend: Backend
) -> tuple[Array, Array]:
    """`count` distinct variables, as many for each side: its worst violator, its share of the retained, then others.

    Return them, and whether each is new.
    """
    xp, each, n_sides = backend.xp, backend.each_row(violations[0]), len(violations)
    huge, infinity = float(xp.finfo(backend.real).max) / 2, backend.zeros((1, 1)) + xp.inf
    floor = -huge * jitter  # A variable that cannot move still ranks above one that is taken.
    ceiling = TINY * jitter  # Cut off at this, the violators rank by chance.
    if retained is not None:
        n_retained = xp.count_nonzero(retained.priority > 0, axis=1, keepdims=True)
        ceiling = xp.where(n_retained < round(DRAW_BELOW_SHARE * count), ceiling, xp.inf)

    chosen: list[Array] = []
    is_new = []
    for side, violation in enumerate(violations):
        scores = xp.minimum(xp.maximum(violation, floor), ceiling)
        if retained is not None:
            own, priority = (array[:, side::n_sides] for array in retained)
            scores = backend.put(scores, each, own, xp.where(priority > 0, huge, backend.pick(scores, each, own)))
        scores = backend.put(scores, each, xp.argmax(violation, axis=1, keepdims=True), infinity)
        for taken in chosen:
            scores = backend.put(scores, each, taken, -infinity)
        chosen.append(backend.top_k(scores, count // n_sides))
        is_new.append(backend.pick(scores, each, chosen[-1]) < huge)
    return xp.concat(chosen, axis=1), xp.concat(is_new, axis=1)


def split_spatially(coordinates: Array, size: int, jitter: Array, backend: Backend) -> Array:
    """An order of the rows in which each `size` in a row are close together. There are 2, 4, 8 ... times as many.

    Each part is halved across its longest direction, again and again. That direction is found only roughly, by a step
    of the power method from a random start, so the borders move from round to round.
    """
    xp = backend.xp
    parts = xp.arange(coordinates.shape[0], device=backend.device)[None, :]
    while (length := parts.shape[1]) > size:
        sample = backend.take(coordinates, parts[:, :: max(2, length // 64)])
        sample = sample - xp.mean(sample, axis=1, keepdims=True)
        direction = sample.mT @ xp.astype(jitter[: sample.shape[1], None] - 0.75, sample.dtype)
        along = backend.take(coordinates, parts) @ (sample.mT @ (sample @ direction))
        order = xp.argsort(along[:, :, 0], axis=1, stable=False)
        parts = xp.reshape(backend.pick(parts, backend.each_row(parts), order), (-1, length // 2))
    return xp.reshape(parts, (-1,))
