"""Solve a batch of duals: find a start, then descend and review until every problem has a status."""

import numpy as np

from svm_xp.backends import HostArray
from svm_xp.gram import Gram
from svm_xp.gram.factory import in_full_precision
from svm_xp.solver.acceleration import break_even_effort
from svm_xp.solver.decomposition import descend
from svm_xp.solver.direct import can_solve_directly, solve_directly
from svm_xp.solver.duals import Duals, Solution, Status
from svm_xp.solver.iterate import Iterate, iterate_on
from svm_xp.solver.kkt import Variables, final_biases
from svm_xp.solver.limits import Limits
from svm_xp.solver.progress import Progress
from svm_xp.solver.start import feasible_start
from svm_xp.solver.stopping import Stopping

FLOAT32_RANGE = 1e-9, 1e9  # Of coefficients and targets for which float32 steps neither overflow nor underflow.


def solve(
    duals: Duals,
    views: HostArray,
    guess: HostArray | None,
    tol: float,
    unit: HostArray | float,
    gram: Gram,
    limits: Limits,
) -> tuple[Solution, Gram]:
    """Solve each dual to `tol` times its `unit`, from the feasible point nearest to `guess`.

    The unit is 1 unless the gradient has another scale, as it has for small regression targets.
    Return the operator to use from now on too, since a hard problem exchanges `gram` for one in full precision.
    """
    if not gram.is_precise and not _suits_float32(duals):
        gram = in_full_precision(gram)
    beta = feasible_start(duals, views, guess, gram, limits)
    tols, steps = np.full(len(views), tol * unit), np.zeros(len(views), np.int64)
    if can_solve_directly(gram, len(views)) and not limits.expired():
        solution = solve_directly(duals, views, beta, tols, gram, limits)
        if (solution.status == Status.CONVERGED.value).all():
            return solution, gram
        beta, steps = solution.beta, solution.steps  # The whole batch goes on from there.

    iterate = _first_iterate(duals, views, beta, gram, limits)
    progress = Progress(tols, break_even_effort(gram), limits.max_steps)
    progress.steps += steps
    stopping = Stopping(iterate, progress, tol, limits)
    while (problems := progress.open).size:
        descend(iterate, progress, problems, limits)
        stopping.review(problems)
    # Even if a tighter tol was then missed.
    progress.status[stopping.meets(stopping.asked_tol)] = Status.CONVERGED.value

    arrays = gram.backend.read(iterate.beta, iterate.gradient, stopping.verifier.bounds)
    beta, gradient, bounds = (array.astype(np.float64, copy=False) for array in arrays)
    variables = Variables(beta, gradient, iterate.duals.lower, iterate.duals.upper)
    biases = final_biases(variables, duals.sums, progress.status == Status.CONVERGED.value)
    gaps = progress.gap, stopping.verifier.worst_gap
    return Solution(beta, gradient, bounds, biases, *gaps, progress.steps, progress.status), iterate.gram


def _first_iterate(duals: Duals, views: HostArray, beta: HostArray, gram: Gram, limits: Limits) -> Iterate:
    if gram.backend.host_real != np.float64:  # The host must agree with the device on who is at a bound.
        lower, upper = (bound.astype(np.float32).astype(np.float64) for bound in (duals.lower, duals.upper))
        duals = duals._replace(lower=lower, upper=upper)
    iterate = iterate_on(gram, duals, views, beta)
    if beta.any():
        iterate.recompute_gradient(iterate.everyone, limits)
    return iterate


def _suits_float32(duals: Duals) -> bool:
    largest = max(duals.upper.max(), -duals.lower.min()), np.abs(duals.linear).max() or 1.0
    return all(FLOAT32_RANGE[0] < value < FLOAT32_RANGE[1] for value in largest)
