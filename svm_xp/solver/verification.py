"""Make `tol` true although most kernel entries are float32.

Each entry of the gradient has an error bound, from the model in `kernels.rounding`. Before a problem may stop, every
entry whose bound could hide a violation is recomputed in full precision. The errors found in doing so correct the
bounds' safety factor, for hardware or data that round worse, or better, than modelled.
"""

from functools import reduce

import numpy as np

from svm_xp.backends import Array, HostArray, to_host
from svm_xp.kernels.rounding import SAFETY, overflow_error
from svm_xp.solver.iterate import Iterate
from svm_xp.solver.kkt import Slopes
from svm_xp.solver.progress import Progress

LIKELY_ERROR = 0.25  # What float32 usually makes, as a share of the modelled error.
ACCEPTED_BOUND = 0.35  # As a share of tol: one at each end of the gap leaves it under 2 * tol.
SAMPLED_PROBLEMS, SAMPLED_VARIABLES = 2, 32
ENOUGH_TO_TRUST = 256  # With this many errors seen, they may also lower the safety factor.


def reachable_gap(iterate: Iterate, progress: Progress) -> HostArray:
    """The gap to descend to: `tol`, or sooner the error that the gradient has probably gathered."""
    gram = iterate.gram
    rate = gram.rounding.entry_eps * gram.typical_noise * (SAFETY if gram.is_precise else LIKELY_ERROR)
    return np.maximum(np.maximum(progress.tol, SAFETY * progress.rounding_floor), rate * np.sqrt(iterate.squared_path))


class Verifier:
    def __init__(self, iterate: Iterate, progress: Progress) -> None:
        self.iterate, self.progress, self.backend = iterate, progress, iterate.backend
        self.was_spot_checked = iterate.gram.is_precise  # Otherwise not before the model has been tried on a sample.
        self.has_enough_samples = False
        self.worst_error = 0.0  # Ever found, as a multiple of its model. Older errors may be as bad as that.
        self.worst_gap = np.full(len(iterate.views), np.inf)  # The most that each gap can be.
        self.bounds = self.backend.zeros(iterate.beta.shape)

    @property
    def safety(self) -> float:
        return SAFETY * max(self.worst_error, 1 / 8 if self.has_enough_samples else 1)

    def verify(self, problems: HostArray, *, recompute: bool) -> None:
        """Settle each problem's gap and `worst_gap`."""
        iterate, progress, backend, xp = self.iterate, self.progress, self.backend, self.backend.xp
        rows = iterate.gram.index.rows[iterate.views[problems]]
        noise = backend.array(iterate.gram.embedding.noise[rows])
        floor = self._account_for_movement(problems, noise)
        sample = np.sort(to_host(floor[:, :: 1 + floor.shape[1] // 32]))
        progress.rounding_floor[problems] = sample[:, sample.shape[1] // 2]
        if not to_host(xp.all(xp.isfinite(iterate.gradient))):
            raise overflow_error()
        if recompute and not self.was_spot_checked:
            self._recompute(problems, self._sample(problems, to_host(noise)), floor)
            self.was_spot_checked = True

        accepted = xp.maximum(backend.array(ACCEPTED_BOUND * progress.tol[problems, None]), floor)
        while True:
            slopes = Slopes.at(iterate.variables(problems), iterate.n_groups, xp)
            bounds = self.safety * iterate.rows(iterate.error, problems)
            if not (recompute and to_host(xp.any(bounds > accepted))):
                break
            could_violate = reduce(xp.maximum, slopes.violations(slopes.midpoints(xp))) + bounds > 0
            suspects = to_host(could_violate & (bounds > accepted))
            if not suspects.any():
                break
            self._recompute(problems, suspects if self.has_enough_samples else _thinned(suspects), floor)

        bounds = bounds + floor
        self.bounds = iterate.with_rows(self.bounds, problems, bounds)
        worst_gap = xp.maximum(Slopes.of([side + bounds for side in slopes.sides], xp).gap(xp), xp.min(floor, axis=1))
        progress.gap[problems], self.worst_gap[problems] = to_host(slopes.gap(xp)), to_host(worst_gap)

    def _account_for_movement(self, problems: HostArray, noise: Array) -> Array:
        """Add the error of the moves since the last call. Return the error that even recomputing would leave."""
        iterate, backend, xp = self.iterate, self.backend, self.backend.xp
        beta, gradient = iterate.rows(iterate.beta, problems), iterate.rows(iterate.gradient, problems)
        move = beta - iterate.rows(iterate.checked_beta, problems)
        weighted = move * noise
        # An entry has the same error in each small step of a long move, so the longer of the two lengths counts.
        l2 = xp.sqrt(xp.maximum(xp.vecdot(weighted, weighted), backend.array(iterate.squared_path[problems])))
        # Noise is at least size, so it stands in for that. Skipped entries err by at most the moves of one sign,
        # which is half of `one_sided`, and the safety factor is never under a half.
        one_sided = xp.sum(xp.abs(move), axis=1) + xp.abs(xp.sum(move, axis=1))
        norms = l2, xp.sum(xp.abs(weighted), axis=1), one_sided
        added = iterate.gram.rounding.error(noise, noise, *(norm[:, None] for norm in norms))
        iterate.error = iterate.with_rows(iterate.error, problems, iterate.rows(iterate.error, problems) + added)
        iterate.checked_beta = iterate.with_rows(iterate.checked_beta, problems, xp.asarray(beta, copy=True))
        iterate.squared_path[problems] = 0
        weighted = beta * noise
        return backend.eps * (xp.sqrt(xp.vecdot(weighted, weighted))[:, None] * noise + xp.abs(gradient))

    def _sample(self, problems: HostArray, noise: HostArray) -> HostArray:
        """In the problems with the largest errors: the noisiest variables, and some support vectors."""
        iterate, sample = self.iterate, np.zeros(noise.shape, bool)
        largest = to_host(self.backend.xp.max(iterate.rows(iterate.error, problems), axis=1))
        for row in np.argsort(-largest)[:SAMPLED_PROBLEMS]:
            support = np.flatnonzero(to_host(iterate.beta[int(problems[row]), :]))
            sample[row, support[:: 1 + len(support) // SAMPLED_VARIABLES]] = True
            sample[row, np.argpartition(noise[row], -min(4, noise.shape[1]))[-4:]] = True
        return sample

    def _recompute(self, problems: HostArray, chosen: HostArray, floor: Array) -> None:
        """Replace the `chosen` entries of the gradient by exact ones, and learn from their errors."""
        iterate, backend, xp = self.iterate, self.backend, self.backend.xp
        views, involved = iterate.views[problems], chosen.any(axis=1)
        beta = to_host(iterate.rows(iterate.beta, problems)).astype(np.float64, copy=False)

        def exact_entries(view: int) -> HostArray:
            rows = np.flatnonzero(involved & (views == view))  # Problems of one view share the kernel's entries.
            positions = np.flatnonzero(chosen[rows].any(axis=0))
            exact = iterate.duals.linear[np.ix_(problems[rows], positions)]
            exact -= iterate.gram.exact_product(view, beta[rows], positions)
            return np.stack(np.broadcast_arrays(rows[:, None], positions, exact)).reshape(3, -1)

        rows, positions, exact = np.hstack(backend.map(exact_entries, np.unique(views[involved]).tolist()))
        own, rows, positions = (
            backend.array(a.astype(np.int64)) for a in (problems[rows.astype(int)], rows, positions)
        )
        exact, modelled = backend.array(exact), backend.pick(iterate.error, own, positions)
        found = xp.abs(exact - backend.pick(iterate.gradient, own, positions))
        found = xp.where(modelled > 0, (found - SAFETY * backend.pick(floor, rows, positions)) / modelled, 0.0)
        iterate.gradient = backend.put(iterate.gradient, own, positions, exact)
        iterate.error = backend.put(iterate.error, own, positions, xp.zeros_like(exact))
        self.worst_error = max(self.worst_error, float(to_host(xp.max(found))))
        self.has_enough_samples |= bool(np.count_nonzero(chosen) >= ENOUGH_TO_TRUST)


def _thinned(suspects: HostArray) -> HostArray:
    """Just enough of them to correct the bounds, which may then clear the rest."""
    positions = np.flatnonzero(suspects.any(axis=0))
    kept = np.zeros(suspects.shape[1], bool)
    kept[positions[:: max(1, len(positions) // ENOUGH_TO_TRUST)]] = True
    return suspects & kept
