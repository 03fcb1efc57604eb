"""The iterate and the selection of a round, with each worker at its own part of the gradient."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from svm_xp.backends import Array, HostArray
from svm_xp.cluster.gram import ClusterGram
from svm_xp.cluster.rows import stacked
from svm_xp.cluster.shard import Parcel, Shard
from svm_xp.cluster.workers import Future
from svm_xp.kernels.points import Points
from svm_xp.solver.duals import Duals
from svm_xp.solver.iterate import Iterate, Move, iterate_on
from svm_xp.solver.kkt import Slopes, Variables
from svm_xp.solver.schedule import Shape
from svm_xp.solver.survey import Survey
from svm_xp.solver.working_set import Selector, WorkingSets, measured_from_the_top, selector_for

# Dask remembers every move, to replay them if a worker dies. Once they outweigh the gradient by this factor, the
# workers start afresh from a copy of it. So that history stays small, and the copies add little to the traffic.
HISTORY_PER_GRADIENT = 8


class Part(NamedTuple):
    """A shard's part of an iterate. The gradient stands in for the linear term of its duals."""

    duals: Duals
    views: HostArray
    beta: Array

    def iterate(self, gram: Any) -> Iterate:
        """A copy, since a task may not change its arguments."""
        return Iterate(self.duals, self.views, self.beta, gram)


class Nominees(NamedTuple):
    """A shard's share of the working sets."""

    positions: HostArray
    gradient: HostArray
    n_violators: HostArray
    n_free: HostArray
    rows: HostArray  # Distinct ones, counted among the shard's.
    X: Any


class ClusterIterate(Iterate):
    """The client has `beta`. From a selection on, the workers have the gradient, until the client next reads it."""

    gram: ClusterGram
    _parts: list[Future] | None = None

    @property
    def gradient(self) -> HostArray:
        if self._parts is not None:
            self.gradient = self.gram.collected(self.views, self.gram.each(_gradient, self.gram.shards, self._parts))
        return self._gradient

    @gradient.setter
    def gradient(self, gradient: HostArray) -> None:
        self._gradient, self._parts, self._history = gradient, None, 0

    def parts(self) -> list[Future]:
        gram = self.gram
        if self._parts is None or self._history > HISTORY_PER_GRADIENT * self.beta.size:
            dealt = (gram.dealt(self.views, array) for array in (self.gradient, self.lower, self.upper, self.beta))
            parts = [
                Part(Duals(gradient, lower, upper, self.duals.sums), self.views, beta)
                for gradient, lower, upper, beta in zip(*dealt, strict=True)
            ]
            self._parts = gram.each(_uploaded, gram.shards, parts)
        return self._parts

    def advance(self, problems: HostArray, positions: HostArray, beta: HostArray, move: Move) -> None:
        if self._parts is None:
            return super().advance(problems, positions, beta, move)
        gram, views, count = self.gram, self.views[problems], len(self._parts)
        moved = np.nonzero(move.changes)
        owners, places, values = problems[moved[0]], positions[moved], beta[moved]
        self.beta[owners, places] = values
        self.squared_path[problems] += move.squared_length

        numbers, slots = np.divmod(gram.layout.slot_of_position[self.views[owners], places], gram.n_slots)
        own = [(owners[numbers == n], slots[numbers == n], values[numbers == n]) for n in range(count)]
        for parcel, pieces in gram.parcels(views, positions, move.changes, at_hand=True):
            self._parts = gram.each(_advanced, gram.shards, self._parts, own, shared=(problems, parcel, pieces))
            self._history += count * (2 * parcel.rows.size + sum(getattr(piece, "size", 0) for piece in pieces))


class ClusterSelector(Selector):
    """Each worker selects an equal share. Its own worst violators are among them, and so are the worst of all."""

    iterate: ClusterIterate
    _last: tuple[HostArray, WorkingSets]  # The last round's problems and sets.

    def choose(self, problems: HostArray, shape: Shape) -> WorkingSets:
        gram = self.iterate.gram
        centres = self._next_centres(problems) if shape.is_neighbourhood else None
        request = problems, shape._replace(size=shape.size // len(gram.shards)), centres, self._rng.integers(2**32)
        found = gram.workers.gather(gram.each(_nominees, gram.shards, self.iterate.parts(), shared=request))
        rows = np.concatenate([own_rows[own.rows] for own_rows, own in zip(gram.own_rows, found, strict=True)])
        gram.points.receive(rows, stacked([own.X for own in found]))
        self._last = problems, self._joined(problems, found)
        return self._last[1]

    def _joined(self, problems: HostArray, found: list[Nominees]) -> WorkingSets:
        iterate, gram, each = self.iterate, self.iterate.gram, np.arange(len(problems))
        slots = np.hstack([own.positions + number * gram.n_slots for number, own in enumerate(found)])
        positions = gram.layout.position_of_slot[iterate.views[problems][:, None], slots]
        # Padding cannot move, so any variable whose row is at hand stands in for it.
        is_real = positions >= 0
        positions = np.where(is_real, positions, positions.max(axis=1, keepdims=True))
        places = problems[:, None], positions
        beta, lower, upper = (array[places] * is_real for array in (iterate.beta, iterate.lower, iterate.upper))
        variables = Variables(beta, np.hstack([own.gradient for own in found]), lower, upper)
        variables, gap = measured_from_the_top(self.backend, each, variables, n_groups=iterate.n_groups)
        counts = sum(own.n_violators for own in found), sum(own.n_free for own in found)
        return WorkingSets(positions, *variables, gap, *counts)

    def _next_centres(self, problems: HostArray) -> Any:
        """The data of one of the last round's worst violators. Finding the worst of all would take another trip.

        It is drawn at random, since the very worst is often in the neighbourhood that has just been solved.
        """
        (earlier, sets), gram = self._last, self.iterate.gram
        slopes = Slopes.at(Variables(sets.beta, sets.gradient, sets.lower, sets.upper), self.iterate.n_groups, np)
        violation = np.max(slopes.violations(slopes.midpoints(np)), axis=0)
        own = np.searchsorted(earlier, problems)
        worst = np.argsort(violation[own], axis=1)[:, -1 - self._rng.integers(1 + violation.shape[1] // 8)]
        return gram.points.data_of(gram.index.rows[0, sets.positions[own, worst]])


class ShardSelector(Selector):
    centres: Points
    problems: HostArray

    def _centres(self, problems: HostArray, found: Survey) -> Points:
        return self.centres.take(np.searchsorted(self.problems, problems))


@iterate_on.register
def _iterate_on(gram: ClusterGram, duals: Duals, views: HostArray, beta: HostArray, **options: bool) -> Iterate:
    return ClusterIterate(duals, views, beta, gram, **options)


selector_for.register(ClusterIterate, ClusterSelector)


# The workers' tasks


def _uploaded(shard: Shard, part: Part) -> Part:
    with shard.running():
        return Part(part.duals.rearranged(shard.backend.array), part.views, shard.backend.array(part.beta))


def _gradient(shard: Shard, part: Part) -> HostArray:
    with shard.running():
        return shard.backend.read(part.duals.linear)[0]


def _advanced(
    shard: Shard, part: Part, own: tuple[HostArray, ...], problems: HostArray, parcel: Parcel, pieces: Sequence[Any]
) -> Part:
    """`own` has the problems, positions and new values of the shard's variables that moved."""
    with shard.running() as gram:
        backend, iterate = shard.backend, part.iterate(gram)
        iterate.gradient[backend.array(problems)] -= gram.sums(part.views[problems], shard.terms(parcel, pieces))
        beta = backend.put(iterate.beta, *map(backend.array, own))
        return Part(part.duals._replace(linear=iterate.gradient), part.views, beta)


def _nominees(shard: Shard, part: Part, problems: HostArray, shape: Shape, centres: Any, seed: int) -> Nominees:
    with shard.running() as gram:
        backend, iterate = shard.backend, part.iterate(gram)
        selector = ShardSelector(iterate, seed)
        selector.problems, selector.centres = problems, None if centres is None else shard.embed(centres)
        sets = selector.choose(problems, shape)
        gradient = backend.pick(iterate.gradient, backend.array(problems)[:, None], sets.positions)
        positions, gradient, n_violators, n_free = backend.read(sets.positions, gradient, sets.n_violators, sets.n_free)
        rows = np.unique(gram.index.rows_at(part.views[problems], positions))
        return Nominees(positions, gradient, n_violators, n_free, rows, shard.X[shard.rows[rows]])
