"""Make `tol` true although most kernel entries are float32.

Each entry of the gradient has an error bound, from the model in `kernels.rounding`. Before a problem may stop, every
entry whose bound could hide a violation is recomputed in full precision. The errors found in doing so correct the
bounds' safety factor, for hardware or data that round worse, or better, than modelled.
"""

from functools import reduce
from typing import Any

import numpy as np

from svm_xp.backends import Array, Backend, HostArray, fusable, to_host
from svm_xp.kernels.rounding import SAFETY, Rounding, overflow_error
from svm_xp.solver.iterate import Iterate
from svm_xp.solver.kkt import Slopes, Variables
from svm_xp.solver.progress import Progress

LIKELY_ERROR = 0.25  # What float32 usually makes, as a share of the modelled error.
ACCEPTED_BOUND = 0.35  # As a share of tol: one at each end of the gap leaves it under 2 * tol.
SKIPPED_BOUND = 0.03  # As a share of tol: what the entries that recomputing leaves out may add up to.
SAMPLED_PROBLEMS, SAMPLED_VARIABLES = 2, 32
ENOUGH_TO_TRUST = 256  # With this many errors seen, they may also lower the safety factor ...
LEAST_SAFETY = 0.5  # ... as far as this.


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
        return max(SAFETY * self.worst_error, LEAST_SAFETY if self.has_enough_samples else SAFETY)

    def verify(self, problems: HostArray, *, recompute: bool) -> None:
        """Settle each problem's gap and `worst_gap`."""
        iterate, progress, backend = self.iterate, self.progress, self.backend
        accepted = ACCEPTED_BOUND * progress.tol[problems]
        floor, largest_errors, excess = self._account_for_movement(problems, accepted)
        while recompute and not (self.was_spot_checked and self.safety * excess <= 1):
            errors = iterate.error, floor, self.safety
            suspects = _suspects(backend, problems, iterate.all_variables, *errors, accepted, n_groups=iterate.n_groups)
            suspects, beta = backend.read(suspects, iterate.beta)
            beta = beta[problems].astype(np.float64, copy=False)
            chosen = suspects if self.has_enough_samples or self._is_quick(suspects, beta) else _thinned(suspects)
            if not self.was_spot_checked:
                chosen, self.was_spot_checked = chosen | self._sample(problems, beta, largest_errors), True
            if not chosen.any():
                break
            self._recompute(problems, beta, chosen, floor)

        errors = iterate.error, floor, self.safety
        self.bounds, *gaps = _settled(
            backend, problems, iterate.all_variables, *errors, self.bounds, n_groups=iterate.n_groups
        )
        progress.gap[problems], self.worst_gap[problems] = backend.read(*gaps)

    def _account_for_movement(self, problems: HostArray, accepted: HostArray) -> tuple[Array, HostArray, float]:
        """Add the error of the moves since the last call.

        Return the error that even recomputing would leave, each problem's largest error, and the largest multiple of
        what is accepted.
        """
        iterate, backend, gram = self.iterate, self.backend, self.iterate.gram
        sampled = np.arange(0, gram.n_variables, 1 + gram.n_variables // 32)[None]
        arrays: Any = iterate.beta, iterate.gradient, iterate.error, iterate.checked_beta
        facts: Any = (
            iterate.views[problems],
            gram.noise,
            gram.rounding,
            iterate.squared_path[problems],
            accepted,
            sampled,
        )
        iterate.error, iterate.checked_beta, floor, report = _accounted(backend, problems, *arrays, *facts)
        iterate.squared_path[problems] = 0
        table = to_host(report)
        (is_finite, largest_errors, excess), sampled_floors = table[:, :3].T, table[:, 3:]
        if not is_finite.all():
            raise overflow_error()
        self.progress.rounding_floor[problems] = np.sort(sampled_floors)[:, sampled.size // 2]
        return floor, largest_errors, float(excess.max())

    def _is_quick(self, suspects: HostArray, beta: HostArray) -> bool:
        """Whether recomputing them all costs less than doing it in two stages would."""
        n_entries = np.count_nonzero(suspects, axis=1) @ np.count_nonzero(beta, axis=1)
        return bool(2 * n_entries * self.iterate.gram.kernel.entry_nanoseconds < self.backend.costs.round)

    def _sample(self, problems: HostArray, beta: HostArray, largest_errors: HostArray) -> HostArray:
        """In the problems with the largest errors: the noisiest variables, and some support vectors."""
        gram, sample = self.iterate.gram, np.zeros(beta.shape, bool)
        for row in np.argsort(-largest_errors)[:SAMPLED_PROBLEMS]:
            support, noise = (
                np.flatnonzero(beta[row]),
                gram.embedding.noise[gram.index.rows[self.iterate.views[problems[row]]]],
            )
            sample[row, support[:: 1 + len(support) // SAMPLED_VARIABLES]] = True
            sample[row, np.argpartition(noise, -min(4, len(noise)))[-4:]] = True
        return sample

    def _recompute(self, problems: HostArray, beta: HostArray, chosen: HostArray, floor: Array) -> None:
        """Make the `chosen` entries of the gradient exact, and learn from the errors that they had."""
        iterate, backend = self.iterate, self.backend
        # Far tiles are skipped here too, but only so small that all of them together could not matter.
        weight = float(np.abs(beta).sum(axis=1).max()) / LEAST_SAFETY
        allowed = SKIPPED_BOUND * float(self.progress.tol[problems].min()) / self.safety
        negligible = min(iterate.gram.rounding.negligible, allowed / weight if weight else 0.0)
        rows, positions, sums = iterate.gram.exact_products(iterate.views[problems], beta, chosen, negligible)
        places = np.stack([problems[rows], rows, positions], axis=1)
        linear = iterate.duals.linear[problems[rows], positions]
        iterate.gradient, iterate.error, found = _corrected(
            backend, places, linear, sums, iterate.gradient, iterate.error, floor, negligible * weight
        )
        self.worst_error = max(self.worst_error, float(to_host(found).max()))
        self.has_enough_samples |= bool(np.count_nonzero(chosen) >= ENOUGH_TO_TRUST)


@fusable
def _accounted(
    backend: Backend,
    problems: HostArray,
    all_beta: Array,
    all_gradient: Array,
    all_error: Array,
    all_checked: Array,
    views: HostArray,
    all_noise: Array,
    rounding: Rounding,
    squared_path: HostArray,
    accepted: HostArray,
    sampled: HostArray,
) -> tuple[Array, Array, Array, Array]:
    xp, noise = backend.xp, backend.take(all_noise, views)
    beta, gradient, error, checked = (
        backend.rows(a, problems) for a in (all_beta, all_gradient, all_error, all_checked)
    )
    move = beta - checked
    weighted = move * noise
    # An entry has the same error in each small step of a long move, so the longer of the two lengths counts.
    l2 = xp.sqrt(xp.maximum(xp.vecdot(weighted, weighted), backend.array(squared_path)))
    # Noise is at least size, so it stands in for that. Skipped entries err by at most the moves of one sign,
    # which is half of `one_sided`, as `LEAST_SAFETY` requires.
    one_sided = xp.sum(xp.abs(move), axis=1) + xp.abs(xp.sum(move, axis=1))
    norms = l2, xp.sum(xp.abs(weighted), axis=1), one_sided
    error = error + rounding.error(noise, noise, *(norm[:, None] for norm in norms))
    weighted = beta * noise
    floor = backend.eps * (xp.sqrt(xp.vecdot(weighted, weighted))[:, None] * noise + xp.abs(gradient))

    is_finite = xp.astype(xp.all(xp.isfinite(gradient), axis=1, keepdims=True), floor.dtype)
    excess = error / xp.maximum(backend.array(accepted)[:, None], floor)
    largest = [xp.max(array, axis=1, keepdims=True) for array in (error, excess)]
    report = xp.concat(
        [is_finite, *largest, backend.pick(floor, backend.each_row(floor), backend.array(sampled))], axis=1
    )
    all_error = backend.with_rows(all_error, problems, error)
    return all_error, backend.with_rows(all_checked, problems, xp.asarray(beta, copy=True)), floor, report


@fusable
def _suspects(
    backend: Backend,
    problems: HostArray,
    everyone: Variables,
    all_error: Array,
    floor: Array,
    safety: float,
    accepted: HostArray,
    *,
    n_groups: int,
) -> Array:
    """The variables whose error bound is too wide to accept, and could hide a violation."""
    xp, bounds = backend.xp, safety * backend.rows(all_error, problems)
    slopes = Slopes.at(everyone.of(problems, backend), n_groups, xp)
    could_violate = reduce(xp.maximum, slopes.violations(slopes.midpoints(xp))) + bounds > 0
    return could_violate & (bounds > xp.maximum(backend.array(accepted)[:, None], floor))


@fusable
def _corrected(
    backend: Backend,
    places: HostArray,
    linear: HostArray,
    sums: Array,
    gradient: Array,
    error: Array,
    floor: Array,
    skipped: float,
) -> tuple[Array, Array, Array]:
    """Put exact entries in place. Return the gradient and errors, and each error found as a multiple of its model."""
    xp, places = backend.xp, backend.array(places)
    problems, rows, positions = places[:, 0], places[:, 1], places[:, 2]
    exact, modelled = backend.array(linear) - sums, backend.pick(error, problems, positions)
    found = xp.abs(exact - backend.pick(gradient, problems, positions))
    found = xp.where(modelled > 0, (found - SAFETY * backend.pick(floor, rows, positions)) / modelled, 0.0)
    gradient = backend.put(gradient, problems, positions, exact)
    return gradient, backend.put(error, problems, positions, xp.zeros_like(exact) + skipped), found


@fusable
def _settled(
    backend: Backend,
    problems: HostArray,
    everyone: Variables,
    all_error: Array,
    floor: Array,
    safety: float,
    all_bounds: Array,
    *,
    n_groups: int,
) -> tuple[Array, Array, Array]:
    """All the error bounds, then each problem's gap, and the most that it can be."""
    xp, bounds = backend.xp, safety * backend.rows(all_error, problems) + floor
    slopes = Slopes.at(everyone.of(problems, backend), n_groups, xp)
    worst_gap = xp.maximum(Slopes.of([side + bounds for side in slopes.sides], xp).gap(xp), xp.min(floor, axis=1))
    return backend.with_rows(all_bounds, problems, bounds), slopes.gap(xp), worst_gap


def _thinned(suspects: HostArray) -> HostArray:
    """Just enough of them to correct the bounds, which may then clear the rest."""
    positions = np.flatnonzero(suspects.any(axis=0))
    kept = np.zeros(suspects.shape[1], bool)
    kept[positions[:: max(1, len(positions) // ENOUGH_TO_TRUST)]] = True
    return suspects & kept
