"""Choose the variables of the next round, on the device and without waiting for it."""

from typing import NamedTuple

import numpy as np

from svm_xp.backends import Array, Backend
from svm_xp.backends.smo_rules import can_fall, can_rise, in_group
from svm_xp.solver.optimality import Iterate

# The share of a working set that may stay for the next round. Without it, rounds undo each other.
KEPT_SHARE = [5 / 8]
W = dict(p=0.35)


class Kept(NamedTuple):
    """The last working set, with a claim to stay that is positive for the free variables."""

    positions: Array
    claims: Array


class Lottery:
    """Reproducible random factors in (0, 1], different in each round."""

    def __init__(self, n_variables: int, backend: Backend) -> None:
        self._n_variables, self._rng = n_variables, np.random.default_rng(0)
        self._factors = backend.array(1 - self._rng.random(2 * n_variables) / 2)

    def draw(self) -> Array:
        start = int(self._rng.integers(self._n_variables))
        return self._factors[start : start + self._n_variables]


def violations(iterate: Iterate, ends: list[Array], slopes: list[Array], kept: Kept | None, backend: Backend) -> list[Array]:
    xp = backend.xp
    each = backend.each_row(ends[0])
    out = []
    for group in range(len(ends) // 2):
        rise, fall = ends[2 * group : 2 * group + 2]
        level = (slopes[2 * group] - slopes[2 * group + 1]) / 2
        level = xp.where(xp.isfinite(level), level, 0.0)
        if kept is not None:
            r, f = rise[each, kept.positions], fall[each, kept.positions]
            free = xp.isfinite(r + f)
            count = xp.sum(xp.astype(free, r.dtype), axis=1)
            level = xp.where(count > 0, xp.sum(xp.where(free, r, 0.0), axis=1) / count, level)
        out += [rise - level[:, None], fall + level[:, None]]
    return out


def select_working_set(ends: list[Array], kept: Kept | None, size: int, luck: Array, backend: Backend) -> tuple[Array, Array]:
    """Take as many variables from each end: free ones of the last set, then the worst violators.

    Return their positions, and which of them are new. The `ends` are overwritten.
    """
    xp = backend.xp
    each = backend.each_row(ends[0])
    lowest = float(xp.finfo(backend.real).min) / 2
    share = size // len(ends)
    n_kept = int(share * KEPT_SHARE[0])
    cap = 1e-30
    if kept is not None:
        n_free = xp.count_nonzero(kept.claims, axis=1, keepdims=True)
        cap = xp.where(n_free < W["p"] * size, 1e-30, -lowest)
        best = backend.top_k(kept.claims, n_kept * len(ends))
        kept = Kept(kept.positions[each, best], kept.claims[each, best])

    chosen, fresh = [], []
    infinity = backend.zeros((1, 1)) + xp.inf
    for number, end in enumerate(ends):
        # A variable that cannot move this way still ranks above one that is already chosen.
        scores = xp.minimum(xp.maximum(end, lowest * luck), cap * luck)
        scores = backend.put(scores, each, xp.argmax(end, axis=1, keepdims=True), infinity)
        if kept is not None:
            positions, claims = (array[:, number :: len(ends)] for array in kept)
            scores = backend.put(scores, each, positions, xp.where(claims > 0, xp.inf, scores[each, positions]))
        for taken in chosen:
            scores = backend.put(scores, each, taken, -infinity)
        chosen.append(backend.top_k(scores, share))
        fresh.append(scores[each, chosen[-1]] < xp.inf)
    return xp.concat(chosen, axis=1), xp.concat(fresh, axis=1)
