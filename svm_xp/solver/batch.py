"""The device's half of a round: select working sets, build their blocks, take pair steps."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from svm_xp.backends import Array, HostArray, to_host
from svm_xp.backends.array_steps import Blocks
from svm_xp.backends.smo_rules import in_group
from svm_xp.kernels import Gram
from svm_xp.kernels.points import spans
from svm_xp.solver.optimality import Iterate, is_free, kkt_gap, steepest
from svm_xp.solver.state import State
from svm_xp.solver.working_set import Claims, Selector, violations

# A block is solved until its gap is this share of the problem's: the rest is about to change.
# A batch's steps run in parallel, so it takes more of them to save rounds.
BLOCK_REDUCTION, BLOCK_REDUCTION_IN_BATCH = 0.1, 0.03
# Aiming a little under the goal saves the round that would find it just missed.
GOAL_MARGIN = 0.8
# Bounds the time between two looks at the clock and at Ctrl-C.
MAX_STEPS_PER_VARIABLE = 25
# Handing less work than this many entries to a thread costs more than it saves.
MIN_ENTRIES_TO_SHARE, SCAN_COST = 400_000, 8


class Round(NamedTuple):
    """What a round did to each problem: all that the host reads of it."""

    positions: Array
    beta: Array
    gap_before: Array
    violators_before: Array
    steps: Array


class Selection(NamedTuple):
    """Working sets, with their variables' values, and what choosing them showed of each problem."""

    positions: Array
    unclaimed: Array
    beta: Array
    gradient: Array
    lower: Array
    upper: Array
    gap: Array
    violators: Array


class Batch:
    """The problems that are still descending, on the device."""

    def __init__(self, state: State, problems: HostArray, gram: Gram) -> None:
        self.state, self.problems, self.gram, self.backend = state, problems, gram, gram.backend
        self.n_groups = state.duals.n_groups
        self.is_whole = gram.working_set_size == gram.n_variables
        if not self.is_whole:
            self.selector = Selector(gram.n_variables, self.backend)
        self.last: Claims | None = None
        self.upload()

    def upload(self) -> None:
        self.iterate = Iterate(*(self.backend.array(array.copy()) for array in self.state.iterate(self.problems)))

    def download(self, members: HostArray) -> None:
        """Write these problems' gradients to the state, which has their `beta` already."""
        self.state.gradient[self.problems[members]] = to_host(self.backend.take(self.iterate.gradient, members))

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

        def gap_of(part: slice) -> tuple[Array]:
            return (kkt_gap(steepest(self._part(part).ends(self.n_groups, xp), xp), xp),)

        return to_host(self._in_parts(gap_of, self._scans())[0])

    def update_gradient(self, positions: HostArray, changes: HostArray) -> None:
        gradient = self.iterate.gradient
        gradient -= self.gram.product(self.state.layouts[self.problems], positions, changes)

    def optimise(
        self, goal: HostArray, steps_left: HostArray, size: int, slack: HostArray | None, *, by_neighbourhood: bool
    ) -> Round:
        """Improve a working set of `size` variables in each problem, and wait for the device once."""
        backend, xp = self.backend, self.backend.xp
        chosen = Selection(*self._in_parts(partial(self._select, size, slack, by_neighbourhood), self._scans()))
        reduction = BLOCK_REDUCTION if len(goal) == 1 else BLOCK_REDUCTION_IN_BATCH
        if self.is_whole:  # It goes as far as its block's own gradient can be trusted.
            reduction = min(reduction, 1000 * self.gram.eps)
        target = xp.maximum(backend.array(GOAL_MARGIN * goal), reduction * xp.minimum(chosen.gap, self.state.wild_gap))
        max_steps = backend.array(np.minimum(steps_left, MAX_STEPS_PER_VARIABLE * max(size, 1000 // len(goal))))

        def step(part: slice) -> tuple[Array, Array]:
            block = self.gram.block(self.state.layouts[self.problems[part]], chosen.positions[part, :])
            gradient = xp.astype(chosen.gradient[part, :], block.dtype, copy=False)
            beta, lower, upper = chosen.beta[part, :], chosen.lower[part, :], chosen.upper[part, :]
            blocks = Blocks(block, gradient, beta, lower, upper, target[part], max_steps[part], self.n_groups)
            return backend.pair_steps(blocks)

        beta, steps = self._in_parts(step, self._parts(size**2))
        self._accept(chosen, beta)
        columns = chosen.positions, beta, chosen.gap[:, None], chosen.violators[:, None], steps[:, None]
        read = to_host(xp.concat([xp.astype(column, beta.dtype, copy=False) for column in columns], axis=1))
        read = read.astype(np.float64, copy=False)
        gap, violators, steps = read[:, -3:].T
        return Round(read[:, :size].astype(np.int64), read[:, size:-3], gap, violators, steps.astype(np.int64))

    def _select(self, size: int, slack: HostArray | None, by_neighbourhood: bool, part: slice) -> Selection:
        backend, xp, iterate = self.backend, self.backend.xp, self._part(part)
        ends = iterate.ends(self.n_groups, xp)
        slopes = steepest(ends, xp)
        gap = kkt_gap(slopes, xp)
        if self.is_whole:
            positions = xp.broadcast_to(xp.arange(size, device=backend.device), iterate.beta.shape)
            unclaimed, violators = positions, xp.zeros_like(gap)
        else:
            last = self.last and Claims(*(array[part, :] for array in self.last))
            ends = violations(ends, slopes, last, backend)
            violation = reduce(xp.maximum, ends)
            violators = xp.count_nonzero(violation > 0, axis=1)
            if by_neighbourhood:
                closeness = self.gram.whole_rows(xp.argmax(violation, axis=1))
                claims: Claims | None = self.selector.neighbours(violation, closeness, size, len(ends))
            elif slack is not None:
                claims = self.selector.tightest(backend.array(slack[part]), size, len(ends))
            else:
                claims = last and self.selector.staying(last, size, len(ends))
            positions, unclaimed = self.selector.select(ends, claims, size)
            iterate = Iterate(*(backend.pick(array, backend.each_row(gap), positions) for array in iterate))
        beta, gradient, lower, upper = iterate
        # Only differences within a group matter. Measured from its top, they keep their digits.
        tops = [xp.where(xp.isfinite(top), top, 0.0)[:, None] for top in slopes[::2]]
        gradient = gradient - (tops[0] if len(tops) == 1 else xp.where(in_group(upper, 0, 2), *tops))
        return Selection(positions, unclaimed, beta, gradient, lower, upper, gap, violators)

    def _accept(self, chosen: Selection, beta: Array) -> None:
        backend, xp = self.backend, self.backend.xp
        if not self.is_whole:
            free = is_free(beta, chosen.lower, chosen.upper)
            strength = xp.astype(free, xp.int32) + xp.astype(free & chosen.unclaimed, xp.int32)
            self.last = Claims(chosen.positions, strength)
            self.selector.redraw()
            beta = backend.put(self.iterate.beta, backend.each_row(beta), chosen.positions, beta)
        self.iterate = self.iterate._replace(beta=beta)

    def _part(self, part: slice) -> Iterate:
        return Iterate(*(array[part, :] for array in self.iterate))

    def _in_parts(self, function: Callable[[slice], tuple[Array, ...]], parts: list[slice]) -> Sequence[Array]:
        results = self.backend.map(function, parts)
        return results[0] if len(parts) == 1 else [self.backend.xp.concat(a) for a in zip(*results, strict=True)]

    def _scans(self) -> list[slice]:
        """Parts for passes over all variables, which take about as long as a few kernel entries each."""
        return self._parts(SCAN_COST * self.gram.n_variables)

    def _parts(self, entries_each: int) -> list[slice]:
        """Groups of problems that make a tile's worth of work."""
        count = len(self.problems)
        threads = self.backend.n_threads if entries_each * count > MIN_ENTRIES_TO_SHARE else 1
        return spans(count, self.backend.tile_entries // entries_each, threads)
