"""Decide what follows a descent: stop with a status, or go on in some better way.

Every problem ends. After a descent that reached its goal, the verified gap must keep halving, or rounding is to
blame. After one that used up its allowance, the allowance grows. Once the problem has had a fair chance, its gap must
then fall by ever larger factors, as it does under linear convergence.
"""

import numpy as np

from svm_xp.backends import HostArray, to_host
from svm_xp.gram.factory import in_full_precision
from svm_xp.solver import acceleration
from svm_xp.solver.acceleration import Outcome
from svm_xp.solver.duals import Status
from svm_xp.solver.iterate import Iterate
from svm_xp.solver.kkt import Slopes
from svm_xp.solver.limits import NO_LIMIT, Limits
from svm_xp.solver.progress import Progress
from svm_xp.solver.verification import Verifier, reachable_gap

VERIFIED_SLACK = 1.25  # A verified gap may be this far over tol: the descent met tol, within the error bounds.
MAX_STRIKES = 3  # Verifications that do not halve the gap.
ALLOWANCE_GROWTH = 4
PATIENCE = 500  # The effort for each variable before slow progress counts as none. Ordinary problems take 1 to 30.
# Under this scale of the gradient, tol shrinks with it, in a few stages.
SMALL_SCALE, NEGLIGIBLE_SCALE, MAX_TIGHTENINGS = 0.3, 1e-6, 4
# A tighter tol may take this effort for each variable, or raise the total by this factor if that is more. Where classes
# overlap heavily, resolving their tiny margin could take a hundred times as long as the fit.
TIGHTENING_EFFORT, TIGHTENING_GROWTH = 64, 6


def scale_of_biases(biases: HostArray) -> HostArray:
    """Without a linear term, the only scale is the bias, or half the distance between the two groups' biases."""
    return np.abs(biases[0] if len(biases) == 1 else (biases[1] - biases[0]) / 2)


class Stopping:
    def __init__(self, iterate: Iterate, progress: Progress, tol: float, limits: Limits) -> None:
        self.iterate, self.progress, self.tol, self.limits = iterate, progress, tol, limits
        self.verifier = Verifier(iterate, progress)
        count = len(iterate.views)
        self.strikes = np.zeros(count, int)
        self.least_verified_gap = np.full(count, np.inf)
        self.earlier_least_gap = np.full(count, np.inf)  # When the last allowance ran out.
        self.required_fall = np.full(count, 2.0)
        self.has_no_linear_term = not iterate.duals.linear.any()
        self.tightenings, self.asked_tol = np.zeros(count, int), progress.tol.copy()
        self.tightening_limit = np.full(count, NO_LIMIT)  # The effort at which a tighter tol is given up.
        self.attempts_left = np.full(count, acceleration.MAX_ATTEMPTS)

    def meets(self, tol: HostArray | float) -> HostArray:
        verifier = self.verifier
        return (self.progress.gap <= VERIFIED_SLACK * tol) & (verifier.worst_gap <= 2 * tol) & verifier.was_spot_checked

    def review(self, problems: HostArray) -> None:
        progress, limits = self.progress, self.limits
        if self.has_no_linear_term:
            self._stop_tightening(problems[(progress.effort >= self.tightening_limit)[problems]])
        arrived = ~(progress.gap > reachable_gap(self.iterate, progress))[problems]
        stopped = (
            arrived | progress.stood_still[problems] | (progress.steps[problems] >= limits.max_steps) | limits.expired()
        )
        if stopped.any():
            self._review_stopped(problems[stopped])
        if not stopped.all():
            self._review_slow(problems[~stopped])

    def _review_stopped(self, problems: HostArray) -> None:
        progress, expired = self.progress, self.limits.expired()
        self.verifier.verify(problems, recompute=not expired)
        converged = self.meets(progress.tol)[problems]
        progress.status[problems[converged]] = Status.CONVERGED.value
        if self.has_no_linear_term and converged.any() and not expired:
            self._tighten(problems[converged])
        if converged.all():
            return
        problems = problems[~converged]
        gap = progress.gap[problems]
        self.strikes[problems] += ~(gap < self.least_verified_gap[problems] / 2)
        self.least_verified_gap[problems] = np.minimum(self.least_verified_gap[problems], gap)
        if expired:
            progress.status[problems] = Status.MAX_TIME
        progress.status[problems[progress.steps[problems] >= self.limits.max_steps]] = Status.MAX_ITER
        failing = (self.strikes[problems] >= MAX_STRIKES) & (progress.status[problems] == Status.OPEN.value)
        self._stop_or_retry_in_float64(problems[failing], Status.ROUNDING)

    def _review_slow(self, problems: HostArray) -> None:
        """These have used up their allowance."""
        progress = self.progress
        progress.allowance[problems] = np.minimum(ALLOWANCE_GROWTH * progress.effort, self.tightening_limit)[problems]
        self.verifier.verify(problems, recompute=False)  # It may be slow because it is under its rounding floor.
        slow = ~(progress.least_gap < self.earlier_least_gap / self.required_fall)[problems]
        self.earlier_least_gap[problems] = progress.least_gap[problems]

        hopeful = problems[self.attempts_left[problems] > 0]
        outcomes = acceleration.attempt(self.iterate, progress, hopeful, self.limits)
        if (outcomes == Outcome.TAKEN).any():
            self.verifier.worst_gap[hopeful[outcomes == Outcome.TAKEN]] = np.inf
            self._restart_in_full_precision()  # A problem this hard has no use for float32.
        self.attempts_left[hopeful[outcomes == Outcome.TAKEN]] -= 1
        self.attempts_left[hopeful[outcomes == Outcome.NEVER]] = 0
        cannot_accelerate = ~np.isin(problems, hopeful[outcomes != Outcome.NEVER])
        past_patience = progress.effort[problems] > PATIENCE * self.iterate.gram.n_variables
        self.required_fall[problems[cannot_accelerate & past_patience]] **= ALLOWANCE_GROWTH - 1
        self._stop_or_retry_in_float64(problems[slow & cannot_accelerate & past_patience], Status.STALLED)

    def _tighten(self, problems: HostArray) -> None:
        """Reopen problems whose whole gradient is so small that `tol` says nothing about them."""
        iterate, progress, xp = self.iterate, self.progress, self.iterate.backend.xp
        biases = to_host(xp.stack(Slopes.at(iterate.variables(problems), iterate.n_groups, xp).midpoints(xp)))
        scale = scale_of_biases(biases)
        wanted = self.tol * np.maximum(scale, progress.gap[problems] / 100) / SMALL_SCALE
        # Where the optimum is the zero function, the scale falls with the gap for ever.
        reach = np.abs(iterate.duals.sums[problems]).sum(axis=1) * iterate.gram.typical_noise**2
        wanted = np.maximum(wanted, self.tol * NEGLIGIBLE_SCALE * np.minimum(reach, 1))
        again = (progress.gap[problems] > VERIFIED_SLACK * wanted) & (self.tightenings[problems] < MAX_TIGHTENINGS)
        problems = problems[again]
        progress.status[problems], progress.tol[problems] = Status.OPEN, wanted[again]
        first = problems[self.tightenings[problems] == 0]
        least = TIGHTENING_EFFORT * max(iterate.gram.n_variables, 400)
        self.tightening_limit[first] = np.maximum(
            progress.effort[first] + least, TIGHTENING_GROWTH * progress.effort[first]
        )
        progress.allowance = np.minimum(progress.allowance, self.tightening_limit)
        self.tightenings[problems] += 1

    def _stop_tightening(self, problems: HostArray) -> None:
        """Go back to the tol that was asked for. The formulation then judges whether the margin is resolved."""
        self.progress.tol[problems], self.tightening_limit[problems] = self.asked_tol[problems], NO_LIMIT
        self.tightenings[problems] = MAX_TIGHTENINGS
        self.progress.allowance[problems] = ALLOWANCE_GROWTH * self.progress.effort[problems]

    def _stop_or_retry_in_float64(self, problems: HostArray, status: Status) -> None:
        """Unless float32 may be to blame: then every open problem gets a new start without it."""
        if not problems.size:
            return
        if self.iterate.gram.is_precise:
            self.verifier.verify(problems, recompute=True)
            self.progress.status[problems] = status
            return
        self._restart_in_full_precision()
        self.strikes[:], self.least_verified_gap[:], self.required_fall[:] = 0, np.inf, 2

    def _restart_in_full_precision(self) -> None:
        self.iterate.gram = in_full_precision(self.iterate.gram)
        self.iterate.recompute_gradient(self.progress.open, self.limits)
        self.progress.gap[self.progress.open] = np.inf
        self.verifier.was_spot_checked, self.verifier.has_enough_samples, self.verifier.worst_error = True, False, 0.0
