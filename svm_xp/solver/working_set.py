"""Choose the variables of the next round, on the device and without waiting for it."""

from typing import NamedTuple

from svm_xp.backends import Array, Backend

# The share of a working set that may stay for the next round. Without it, rounds undo each other.
KEPT_SHARE = [5 / 8]


class Kept(NamedTuple):
    """The last working set, with a claim to stay that is positive for the free variables."""

    positions: Array
    claims: Array


def select_working_set(
    ends: list[Array], kept: Kept | None, size: int, backend: Backend
) -> tuple[Array, Array]:
    """Take as many variables from each end: free ones of the last set, then the worst violators.

    Return their positions, and which of them are new. The `ends` are overwritten.
    """
    xp = backend.xp
    each = backend.each_row(ends[0])
    lowest = float(xp.finfo(backend.real).min)
    share = size // len(ends)
    n_kept = int(share * KEPT_SHARE[0])
    if kept is not None:
        best = backend.top_k(kept.claims, n_kept * len(ends))
        kept = Kept(kept.positions[each, best], kept.claims[each, best])

    chosen, fresh = [], []
    for number, end in enumerate(ends):
        # A variable that cannot move this way still ranks above one that is already chosen.
        scores = xp.maximum(end, lowest)
        if kept is not None:
            positions, claims = (array[:, number :: len(ends)] for array in kept)
            scores = backend.put(
                scores, each, positions, xp.where(claims > 0, xp.inf, scores[each, positions])
            )
        for taken in chosen:
            scores = backend.put(scores, each, taken, backend.zeros((1, 1)) - xp.inf)
        chosen.append(backend.top_k(scores, share))
        fresh.append(scores[each, chosen[-1]] < xp.inf)
    return xp.concat(chosen, axis=1), xp.concat(fresh, axis=1)
