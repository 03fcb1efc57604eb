"""Choose the variables of the next round, on the device and without waiting for it.

A working set has free variables to adjust, and violators to bring in from both ends of the gap.
It always holds the worst violating pair, which is what makes the rounds converge.
"""

from typing import NamedTuple

import numpy as np

from svm_xp.backends import Array, Backend

# How much of a working set may stay for the next round. Without that, rounds undo each other.
KEPT_SHARE = 5 / 8
# How much of it goes to the neighbours of the worst violator, where those are used.
NEIGHBOUR_SHARE = 7 / 8
# How much of a warm start's first set goes to the variables that were nearest the margin.
TIGHTEST_SHARE = 15 / 16
# With fewer free variables than this share of the set, most support vectors end at a bound. The
# worst violators then crowd together and a few would do for all, so a random draw gains more.
DRAW_BELOW_FREE_SHARE = 0.35


class Claims(NamedTuple):
    """Variables with a claim to a place: those of positive `strength`, the strongest first."""

    positions: Array
    strength: Array


def violations(ends: list[Array], slopes: list[Array], last: Claims | None, backend: Backend) -> list[Array]:
    """The `ends` measured from each group's level, so that a violator's value is positive.

    The level is the mean gradient of the last set's free variables, or else the middle of the gap.
    """
    xp, measured = backend.xp, []
    for rising, falling, top, bottom in zip(ends[::2], ends[1::2], slopes[::2], slopes[1::2], strict=True):
        level = xp.where(xp.isfinite(top - bottom), (top - bottom) / 2, 0.0)
        if last is not None:
            places = backend.each_row(level), last.positions
            gradient = backend.pick(rising, *places)
            free = xp.isfinite(gradient + backend.pick(falling, *places))
            count = xp.sum(xp.astype(free, level.dtype), axis=1)
            level = xp.where(count > 0, xp.sum(xp.where(free, gradient, 0.0), axis=1) / count, level)
        measured += [rising - level[:, None], falling + level[:, None]]
    return measured


class Selector:
    def __init__(self, n_variables: int, backend: Backend) -> None:
        self.backend, self.xp = backend, backend.xp
        self._rng = np.random.default_rng(0)
        self._factors = backend.array(1 - self._rng.random(2 * n_variables) / 2)
        self._huge, self._tiny = float(self.xp.finfo(backend.real).max) / 2, 1e-30
        self._infinity = backend.array(np.full((1, 1), np.inf))
        self.redraw()

    def redraw(self) -> None:
        """Give each variable a new random factor, for draws and to keep ties from slowing `top_k`."""
        n_variables = self._factors.shape[0] // 2
        start = int(self._rng.integers(n_variables))
        self._luck = self._factors[start : start + n_variables]

    def staying(self, last: Claims, size: int, n_ends: int) -> Claims:
        """The free variables of the last set, its newcomers first."""
        best, strength = self._strongest(last.strength, KEPT_SHARE * size, n_ends)
        return Claims(self.backend.pick(last.positions, self.backend.each_row(best), best), strength)

    def neighbours(self, violation: Array, closeness: Array, size: int, n_ends: int) -> Claims:
        """The free or violating variables that are closest to some point.

        When the free variables outnumber a set, slow progress comes from near rows that trade weight
        across rounds. Solving a whole neighbourhood at once settles it.
        """
        xp = self.xp
        strength = xp.where(violation > 0, xp.astype(closeness, violation.dtype) + self._tiny, -1.0) * (
            1 + self._luck / 1024
        )
        return self._strongest(strength, NEIGHBOUR_SHARE * size, n_ends)

    def tightest(self, slack: Array, size: int, n_ends: int) -> Claims:
        """The variables of least `slack`, with room left for the worst violators."""
        return self._strongest(1 / (slack + self._tiny), TIGHTEST_SHARE * size, n_ends)

    def select(self, ends: list[Array], claims: Claims | None, size: int) -> tuple[Array, Array]:
        """As many variables from each end, claims first. Return them, and which had no claim."""
        backend, xp = self.backend, self.xp
        each, ceiling = backend.each_row(ends[0]), self._tiny * self._luck
        if claims is not None:
            draws = xp.count_nonzero(claims.strength > 0, axis=1, keepdims=True) < round(DRAW_BELOW_FREE_SHARE * size)
            ceiling = xp.where(draws, ceiling, xp.inf)
        floor = -self._huge * self._luck  # One that cannot move still ranks above one already chosen.

        chosen: list[Array] = []
        unclaimed = []
        for number, end in enumerate(ends):
            scores = xp.minimum(xp.maximum(end, floor), ceiling)
            scores = backend.put(scores, each, xp.argmax(end, axis=1, keepdims=True), self._infinity)
            if claims is not None:
                positions, strength = (array[:, number :: len(ends)] for array in claims)
                claimed = xp.where(strength > 0, xp.inf, backend.pick(scores, each, positions))
                scores = backend.put(scores, each, positions, claimed)
            for taken in chosen:
                scores = backend.put(scores, each, taken, -self._infinity)
            chosen.append(backend.top_k(scores, size // len(ends)))
            unclaimed.append(backend.pick(scores, each, chosen[-1]) < xp.inf)
        return xp.concat(chosen, axis=1), xp.concat(unclaimed, axis=1)

    def _strongest(self, strength: Array, count: float, n_ends: int) -> Claims:
        best = self.backend.top_k(strength, int(min(count, strength.shape[1])) // n_ends * n_ends)
        return Claims(best, self.backend.pick(strength, self.backend.each_row(best), best))
