"""Choose the working sets of the next round, on the device and without waiting for it.

A round takes as many variables from the up set as from the low set. First come the *retained* ones:

- Usually these are the free variables, or a draw of them. Without them, rounds undo each other.
- Under a local kernel, once the free variables outnumber a working set, progress is slow because near rows trade weight
  from round to round. The violators nearest to the worst one are then retained, which settles a neighbourhood at once.

The other places go to the worst violators or, while few variables are retained, to a random draw of violators. In a
round of several sets, the choice is then cut into sets by place.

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
from svm_xp.solver.survey import Survey, survey, tops_of

FREE_SHARE, NEIGHBOUR_SHARE = 3 / 4, 7 / 8  # Of a round's variables, the most that are retained.
# With fewer retained than this share, most support vectors end at a bound. The worst violators then lie close
# together and a few would do for all, so a random draw of violators gains more.
DRAW_BELOW_SHARE = 0.35
DIRECTION_SAMPLE = 64  # About so many rows of a part show its longest direction.
TINY = 1e-30


class WorkingSets(NamedTuple):
    """Each array has a row for each problem, in which its sets stand one after the other."""

    positions: Array
    beta: Array
    gradient: Array  # Only differences matter, so it is measured from its group's top, which keeps float32's digits.
    lower: Array
    upper: Array
    # Of the whole problem, as a column each:
    gap: Array
    n_violators: Array
    n_free: Array


class Selector:
    def __init__(self, iterate: Iterate, seed: int = 0) -> None:
        self.iterate, self.backend, self.xp = iterate, iterate.backend, iterate.backend.xp
        if not iterate.gram.is_whole:
            self._rng = np.random.default_rng(seed)
            self._factors = self.backend.array(1 - self._rng.random((1, 2 * iterate.gram.n_variables)) / 2)

    def select(self, problems: HostArray, shape: Shape) -> WorkingSets:
        if self.iterate.gram.is_whole:
            return WorkingSets(*self.iterate.scan(problems, self._everything))
        sets = self.choose(problems, shape)
        return sets if shape.n_sets == 1 else self._cut_by_place(int(problems[0]), sets, shape)

    def choose(self, problems: HostArray, shape: Shape) -> WorkingSets:
        """The round's variables, not yet cut into sets."""
        iterate, backend, count = self.iterate, self.backend, shape.n_sets * shape.size
        jitter, everyone = self._jitter(iterate.gram.n_variables), iterate.all_variables
        share = NEIGHBOUR_SHARE if shape.is_neighbourhood else FREE_SHARE
        n_retained = int(share * count) // 4 * 4  # So that two or four sides can share them equally.
        per_side, draw_below = count // (2 * iterate.n_groups), round(DRAW_BELOW_SHARE * count)

        def choose_for(some: HostArray) -> WorkingSets:
            found = survey(backend, some, everyone, n_groups=iterate.n_groups)
            closeness = iterate.gram.rows(self._centres(some, found)) if shape.is_neighbourhood else None
            positions, chosen = _chosen(
                backend, some, everyone, found, closeness, jitter, n_retained, per_side, draw_below
            )
            return WorkingSets(positions, *chosen, found.gap, found.n_violators, found.n_free)

        return WorkingSets(*iterate.scan(problems, choose_for))

    def _everything(self, problems: HostArray) -> WorkingSets:
        backend, iterate = self.backend, self.iterate
        variables, gap = measured_from_the_top(backend, problems, iterate.all_variables, n_groups=iterate.n_groups)
        positions = self.xp.broadcast_to(backend.array(np.arange(iterate.gram.n_variables)), variables.beta.shape)
        zeros = positions[:, :1]  # The counts steer only the choice of sets.
        return WorkingSets(positions, *variables, gap, zeros, zeros)

    def _centres(self, problems: HostArray, found: Survey) -> Points:
        """Of the neighbourhoods."""
        return self.iterate.gram.points_at(_worst(self.backend, found.largest))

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
def _chosen(
    backend: Backend,
    problems: HostArray,
    everyone: Variables,
    found: Survey,
    closeness: Array,
    jitter: Array,
    n_retained: int,
    per_side: int,
    draw_below: int,
) -> tuple[Array, Variables]:
    """Distinct variables and their positions. Each side has its worst violator, its share of the retained, then others.

    Scores rank them: the worst violator (infinity), the retained (`huge`), the rest by their violation, those that
    cannot move that way (`floor`), and those that another side has taken.
    """
    xp, each, n_sides = backend.xp, backend.each_row(found.largest), len(found.by_side)
    retained, is_kept = _retained(backend, found, closeness, jitter, n_retained)
    huge, infinity = float(xp.finfo(backend.real).max) / 2, backend.zeros((1, 1)) + xp.inf
    floor = -huge * jitter
    draws = xp.count_nonzero(is_kept, axis=1, keepdims=True) < draw_below
    ceiling = xp.where(draws, TINY * jitter, xp.inf)  # Cut off at this, the violators rank by chance.

    chosen: list[Array] = []
    for side, violation in enumerate(found.by_side):
        scores = xp.minimum(xp.maximum(violation, floor), ceiling)
        own, kept = retained[:, side::n_sides], is_kept[:, side::n_sides]
        scores = backend.put(scores, each, own, xp.where(kept, huge, backend.pick(scores, each, own)))
        scores = backend.put(scores, each, xp.argmax(violation, axis=1, keepdims=True), infinity)
        for taken in chosen:
            scores = backend.put(scores, each, taken, -infinity)
        chosen.append(backend.top_k(scores, per_side))
    positions, owners = xp.concat(chosen, axis=1), backend.array(problems)[:, None]
    variables = Variables(*(backend.pick(array, owners, positions) for array in everyone))
    return positions, _from_the_top(variables, found.tops, xp)


def _retained(backend: Backend, found: Survey, closeness: Array, jitter: Array, count: int) -> tuple[Array, Array]:
    """`count` positions, and which of them deserve a place, since fewer may."""
    xp = backend.xp
    if closeness is None:  # Positive just for the free variables, and in random order.
        priority = xp.astype(found.is_free, jitter.dtype) + (jitter - 1)
    else:  # Positive just for the violators, and highest for the nearest.
        priority = xp.where(found.largest > 0, xp.astype(closeness, jitter.dtype) + TINY, -1.0) * (1 + jitter / 1024)
    positions = backend.top_k(priority, count)
    return positions, backend.pick(priority, backend.each_row(positions), positions) > 0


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
