"""The device's half of a round: select working sets, build their blocks, take pair steps."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from svm_xp.backends import Array, HostArray, to_host
from svm_xp.backends.array_steps import Blocks
from svm_xp.backends.smo_rules import can_fall, can_rise, in_group
from svm_xp.kernels import Gram
from svm_xp.kernels.points import spans
from svm_xp.solver.optimality import Iterate, kkt_gap, steepest
from svm_xp.solver.state import State
from svm_xp.solver.working_set import Claims, Selector, violations

# A block is solved until its gap is this share of the problem's: the rest is about to change.
BLOCK_REDUCTION = 0.1
# Aiming a little under the goal saves the round that would find it just missed.
GOAL_MARGIN = 0.8
# Bounds the time between two looks at the clock and at Ctrl-C.
MAX_STEPS_PER_VARIABLE = 25
# Handing less work than this many entries to a thread costs more than it saves.
MIN_ENTRIES_TO_SHARE = 400_000


class Round(NamedTuple):
    """What a round did to each problem: all that the host reads of it."""

    positions: Array
    beta: Array
    gap_before: Array
    violators_before: Array
    steps: Array


class Batch:
    """The problems that are still descending, on the device."""

    def __init__(self, state: State, problems: HostArray, gram: Gram) -> None:
        self.state, self.problems, self.gram, self.backend = state, problems, gram, gram.backend
        self.n_groups, self.size = state.duals.n_groups, gram.working_set_size
        self.is_whole = self.size == gram.n_variables
        if not self.is_whole:
            self.selector = Selector(gram.n_variables, self.size, self.backend)
        self.last: Claims | None = None
        self.upload()

    def upload(self) -> None:
        self.iterate = Iterate(
            *(self.backend.array(array.copy()) for array in self.state.iterate(self.problems))
        )

    def download(self, members: HostArray) -> None:
        """Write these problems' gradients to the state, which has their `beta` already."""
        self.state.gradient[self.problems[members]] = to_host(
            self.backend.take(self.iterate.gradient, members)
        )

    def keep_only(self, going_on: HostArray) -> None:
        if going_on.all():
            return
        self.download(np.flatnonzero(~going_on))
        take, staying = self.backend.take, np.flatnonzero(going_on)
        self.problems = self.problems[staying]
        if staying.size:
            self.iterate = Iterate(*(take(array, staying) for array in self.iterate))
            self.last = self.last and Claims(*(take(array, staying) for array in self.last))

    def gap(self) -> HostArray:
        xp = self.backend.xp

        def gap_of(part: slice) -> Array:
            return kkt_gap(steepest(self._part(part).ends(self.n_groups, xp), xp), xp)

        return to_host(xp.concat(self.backend.map(gap_of, self._parts(0))))

    def update_gradient(self, positions: HostArray, changes: HostArray) -> None:
        gradient = self.iterate.gradient
        gradient -= self.gram.product(self.state.layouts[self.problems], positions, changes)

    def optimise(self, goal: HostArray, steps_left: HostArray, *, by_neighbourhood: bool) -> Round:
        """Improve a working set of each problem, and wait for the device once."""
        backend, xp, size = self.backend, self.backend.xp, self.size
        target = backend.array(GOAL_MARGIN * goal)
        max_steps = backend.array(
            np.minimum(steps_left, MAX_STEPS_PER_VARIABLE * max(size, 1000 // len(goal)))
        )

        def optimise_part(part: slice) -> tuple[Array, ...]:
            return self._optimise_part(part, target[part], max_steps[part], by_neighbourhood)

        parts = backend.map(optimise_part, self._parts(size))
        positions, beta, strength, *counts = (
            parts[0] if len(parts) == 1 else map(xp.concat, zip(*parts, strict=True))
        )
        if self.is_whole:
            self.iterate = self.iterate._replace(beta=beta)
        else:
            everywhere = backend.put(self.iterate.beta, backend.each_row(beta), positions, beta)
            self.iterate, self.last = self.iterate._replace(beta=everywhere), Claims(positions, strength)
            self.selector.redraw()

        columns = [
            xp.astype(array, beta.dtype, copy=False)
            for array in (positions, beta, *(c[:, None] for c in counts))
        ]
        read = to_host(xp.concat(columns, axis=1)).astype(np.float64, copy=False)
        gap, violators, steps = read[:, -3:].T
        return Round(
            read[:, :size].astype(np.int64), read[:, size:-3], gap, violators, steps.astype(np.int64)
        )

    def _optimise_part(
        self, part: slice, target: Array, max_steps: Array, by_neighbourhood: bool
    ) -> tuple[Array, ...]:
        """Some problems from start to end, while their blocks are in one core's cache."""
        backend, xp, gram = self.backend, self.backend.xp, self.gram
        iterate = self._part(part)
        ends = iterate.ends(self.n_groups, xp)
        slopes = steepest(ends, xp)
        gap, each = kkt_gap(slopes, xp), backend.each_row(iterate.beta)
        if self.is_whole:
            positions = xp.broadcast_to(xp.arange(self.size, device=backend.device), iterate.beta.shape)
            reduction = 1000 * gram.eps  # As far as the block's own gradient can be trusted.
        else:
            positions, unclaimed, violators = self._select(part, ends, slopes, by_neighbourhood)
            iterate, reduction = Iterate(*(array[each, positions] for array in iterate)), BLOCK_REDUCTION
        beta, gradient, lower, upper = iterate

        # Only differences within a group matter. Measured from its top, they keep their digits.
        tops = [xp.where(xp.isfinite(top), top, 0.0)[:, None] for top in slopes[::2]]
        gradient = gradient - (tops[0] if len(tops) == 1 else xp.where(in_group(upper, 0, 2), *tops))
        block = gram.block(self.state.layouts[self.problems[part]], positions)
        gradient, target = xp.astype(gradient, block.dtype, copy=False), xp.maximum(target, reduction * gap)
        beta, steps = backend.pair_steps(
            Blocks(block, gradient, beta, lower, upper, target, max_steps, self.n_groups)
        )

        if self.is_whole:
            return positions, beta, beta, gap, xp.zeros_like(steps), steps
        free = can_rise(beta, upper) & can_fall(beta, lower)
        strength = xp.astype(free, xp.int32) + xp.astype(free & unclaimed, xp.int32)
        return positions, beta, strength, gap, violators, steps

    def _select(
        self, part: slice, ends: list[Array], slopes: list[Array], by_neighbourhood: bool
    ) -> tuple[Array, Array, Array]:
        xp, last = self.backend.xp, self.last and Claims(*(array[part, :] for array in self.last))
        ends = violations(ends, slopes, last, self.backend)
        violation = reduce(xp.maximum, ends)
        if by_neighbourhood:
            closeness = self.gram.whole_rows(xp.argmax(violation, axis=1))
            claims: Claims | None = self.selector.neighbours(violation, closeness, len(ends))
        else:
            claims = last and self.selector.staying(last, len(ends))
        return *self.selector.select(ends, claims), xp.count_nonzero(violation > 0, axis=1)

    def _part(self, part: slice) -> Iterate:
        return Iterate(*(array[part, :] for array in self.iterate))

    def _parts(self, block_size: int) -> list[slice]:
        """Groups of problems that make a tile's worth of work."""
        entries, count = block_size**2 + 8 * self.gram.n_variables, len(self.problems)
        threads = self.backend.n_threads if entries * count > MIN_ENTRIES_TO_SHARE else 1
        return spans(count, self.backend.tile_entries // entries, threads)
