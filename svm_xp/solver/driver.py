"""The outer loop: descend, verify, and escalate what that did not solve.

Every problem ends. After a descent that reached its goal, the verified gap must keep halving, or
rounding is to blame. After one that used up its allowance, the allowance grows. Once the problem has
had a fair chance, its gap must then fall by ever larger factors, as it does under linear convergence.
"""

import numpy as np

from svm_xp.backends import HostArray
from svm_xp.kernels import Gram
from svm_xp.solver import precision, shortcut
from svm_xp.solver.continuation import Start
from svm_xp.solver.duals import Duals, Solution, Status
from svm_xp.solver.first_guess import first_guess
from svm_xp.solver.limits import Limits
from svm_xp.solver.optimality import levels
from svm_xp.solver.rounds import descend
from svm_xp.solver.state import State

# A verified gap may be this far over tol: the descent met tol, and the error was within bounds.
VERIFIED_SLACK = 1.25
MAX_STRIKES = 3  # Verifications that do not halve the gap.
ALLOWANCE_GROWTH = 4
# Under this scale of the gradient, tol shrinks with it, in a few stages.
SMALL_SCALE, NEGLIGIBLE_SCALE, MAX_TIGHTENINGS = 0.3, 1e-6, 4
# The effort for each variable before slow progress counts as none. Ordinary problems take 1 to 30.
PATIENCE = 500
# Coefficients and targets for which float32 steps neither overflow nor underflow.
FLOAT32_RANGE = 1e-9, 1e9


def solve(
    duals: Duals,
    layouts: HostArray,
    start: Start | None,
    tol: float,
    unit: HostArray | float,
    gram: Gram,
    limits: Limits,
) -> Solution:
    """Solve each dual to `tol` times its `unit`, from the feasible point nearest to `start`."""
    state = _initial_state(duals, layouts, start, tol * unit, gram, limits)
    judge, slack = Judge(state, tol, gram, limits), start and start.slack
    while (problems := np.flatnonzero(state.status == Status.OPEN.value)).size:
        descend(state, problems, gram, limits, slack)
        slack = None
        settled = state.idle[problems] | ~(state.gap > precision.goal(state, gram))[problems]
        stopping = settled | (state.steps[problems] >= limits.max_steps) | limits.expired()
        if stopping.any():
            judge.review_stopped(problems[stopping])
        if not stopping.all():
            judge.review_crawling(problems[~stopping])
    state.status[judge.meets(tol * unit)] = Status.CONVERGED.value  # Even if a tighter tol was then missed.
    # A variable that only rounding keeps off its bound must not decide the intercept.
    beta, _, lower, upper = iterate = state.iterate(np.arange(len(layouts)))
    crumb = 1e-13 * np.minimum(np.abs(beta).max(axis=1, keepdims=True), 1e3 / gram.noise.max() ** 2)
    snapped = np.where(beta - lower < crumb, lower, np.where(upper - beta < crumb, upper, beta))
    final = levels(iterate._replace(beta=np.where(upper - lower > 1e3 * crumb, snapped, beta)), duals.n_groups)
    return Solution(
        state.beta, state.gradient, state.error, final, state.gap, state.worst_gap, state.steps, state.status
    )


def _initial_state(
    duals: Duals, layouts: HostArray, start: Start | None, tol: HostArray | float, gram: Gram, limits: Limits
) -> State:
    if not gram.is_precise and not _suits_float32(duals):
        gram.promote()
    beta = first_guess(duals, layouts, start and start.beta, gram, limits)
    if gram.backend.host_real != np.float64:  # The host must agree on who is at a bound.
        lower, upper, beta = (a.astype(np.float32).astype(np.float64) for a in (duals.lower, duals.upper, beta))
        duals = duals._replace(lower=lower, upper=upper)
    state = State(duals, layouts, beta, np.full(len(beta), tol))
    state.allowance[:] = shortcut.break_even_effort(gram)
    if beta.any():
        state.restart_gradient(np.arange(len(beta)), gram, limits, start and start.landmark)
    return state


def _suits_float32(duals: Duals) -> bool:
    largest = max(duals.upper.max(), -duals.lower.min()), np.abs(duals.linear).max() or 1.0
    return all(FLOAT32_RANGE[0] < value < FLOAT32_RANGE[1] for value in largest)


class Judge:
    """Decides what follows a descent."""

    def __init__(self, state: State, tol: float, gram: Gram, limits: Limits) -> None:
        self.state, self.gram, self.limits = state, gram, limits
        self.tol = tol
        self.verifier = precision.Verifier(state, gram)
        count = len(state.beta)
        self.strikes = np.zeros(count, int)
        self.least_verified_gap = np.full(count, np.inf)
        self.earlier_least_gap = np.full(count, np.inf)  # When the last allowance ran out.
        self.required_fall = np.full(count, 2.0)
        self.is_homogeneous = not state.duals.linear.any()
        self.tightenings = np.zeros(count, int)
        self.shortcuts_left = np.full(count, shortcut.MAX_ATTEMPTS)

    def meets(self, tol: HostArray | float) -> HostArray:
        trusted = self.gram.is_precise or self.verifier.confirmed
        return (self.state.gap <= VERIFIED_SLACK * tol) & (self.state.worst_gap <= 2 * tol) & trusted

    def review_stopped(self, problems: HostArray) -> None:
        state, expired = self.state, self.limits.expired()
        self.verifier.verify(problems, recompute=not expired)
        converged = self.meets(state.tol)[problems]
        state.status[problems[converged]] = Status.CONVERGED.value
        if self.is_homogeneous and not expired:
            self._tighten(problems[converged])
        if converged.all():
            return
        problems = problems[~converged]
        gap = state.gap[problems]
        self.strikes[problems] += ~(gap < self.least_verified_gap[problems] / 2)
        self.least_verified_gap[problems] = np.minimum(self.least_verified_gap[problems], gap)
        if expired:
            state.status[problems] = Status.MAX_TIME
        state.status[problems[state.steps[problems] >= self.limits.max_steps]] = Status.MAX_ITER
        failing = (self.strikes[problems] >= MAX_STRIKES) & (state.status[problems] == Status.OPEN.value)
        self._give_up(problems[failing], Status.ROUNDING)

    def review_crawling(self, problems: HostArray) -> None:
        state, gram = self.state, self.gram
        state.allowance[problems] = ALLOWANCE_GROWTH * state.effort[problems]
        self.verifier.verify(problems, recompute=False)  # It may be crawling under its resolution.
        slow = ~(state.least_gap < self.earlier_least_gap / self.required_fall)[problems]
        self.earlier_least_gap[problems] = state.least_gap[problems]

        hopeful = problems[self.shortcuts_left[problems] > 0]
        outcomes = shortcut.attempt(state, hopeful, gram, self.limits)
        self.shortcuts_left[hopeful[outcomes == shortcut.Outcome.TAKEN]] -= 1
        self.shortcuts_left[hopeful[outcomes == shortcut.Outcome.NEVER]] = 0
        hopeless = ~np.isin(problems, hopeful[outcomes != shortcut.Outcome.NEVER])
        had_a_chance = state.effort[problems] > PATIENCE * gram.n_variables
        self.required_fall[problems[hopeless & had_a_chance]] **= ALLOWANCE_GROWTH - 1
        self._give_up(problems[slow & hopeless & had_a_chance], Status.STALLED)

    def _tighten(self, problems: HostArray) -> None:
        """Reopen problems whose whole gradient is so small that `tol` says nothing about them.

        Without a linear term, the only scale is the level itself, or half the distance between two.
        """
        state = self.state
        found = levels(state.iterate(problems), state.duals.n_groups)
        scale = np.abs(found[:, 0] if found.shape[1] == 1 else (found[:, 1] - found[:, 0]) / 2)
        wanted = self.tol * np.maximum(scale, state.gap[problems] / 100) / SMALL_SCALE
        # Where the optimum is the zero function, the scale falls with the gap for ever.
        reach = np.abs(state.duals.sums[problems]).sum(axis=1) * self.gram.typical_noise**2
        wanted = np.maximum(wanted, self.tol * NEGLIGIBLE_SCALE * np.minimum(reach, 1))
        again = (state.gap[problems] > VERIFIED_SLACK * wanted) & (self.tightenings[problems] < MAX_TIGHTENINGS)
        problems = problems[again]
        state.status[problems], state.tol[problems] = Status.OPEN, wanted[again]
        self.tightenings[problems] += 1

    def _give_up(self, problems: HostArray, status: Status) -> None:
        """Unless float32 may be to blame: then every open problem gets a new start without it."""
        state = self.state
        if not problems.size:
            return
        if self.gram.is_precise:
            self.verifier.verify(problems, recompute=True)
            state.status[problems] = status
            return
        self.gram.promote()
        state.restart_gradient(np.flatnonzero(state.status == Status.OPEN.value), self.gram, self.limits)
        self.verifier = precision.Verifier(state, self.gram)
        self.strikes[:], self.least_verified_gap[:], self.required_fall[:] = 0, np.inf, 2
