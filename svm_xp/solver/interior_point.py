"""Mehrotra's predictor-corrector method for one dual whose Gram matrix is `V @ V.T`.

Its iterations hardly depend on C or on the scale of the features, which are what slow pair steps
down. It only proposes a point: pair steps finish from there, and the usual check has the last word.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from svm_xp.backends import Array, Backend, HostArray, to_host
from svm_xp.backends.portable.smo_rules import in_group
from svm_xp.gram.low_rank import Factor
from svm_xp.solver.duals import Duals
from svm_xp.solver.limits import Limits

MAX_ITERATIONS = 150
TO_BOUNDARY = 0.995  # The share of the way to the nearest bound that a step may go.


class Point(NamedTuple):
    """Each array but `biases` is `(2, variables)`: the lower bound's side, then the upper's."""

    slacks: Array  # The distance to each bound. Keeping both keeps the digits of the nearer.
    prices: Array  # The bounds' multipliers.
    biases: Array  # The sums' multipliers.


def interior_point(factor: Factor, duals: Duals, beta: HostArray, backend: Backend, limits: Limits) -> HostArray | None:
    """A feasible point near the optimum, on its bounds exactly, if it is better than `beta`."""
    problem = LowRankDual(factor, duals, backend)
    point = problem.centre()
    for _ in range(MAX_ITERATIONS):
        following = None if limits.expired() or problem.is_solved(point) else problem.advance(point)
        if following is None:
            break
        point = following
    found = duals.nearest_feasible(problem.snap(point)[None])[0]
    return found if problem.objective(found) > problem.objective(beta) else None


class LowRankDual:
    def __init__(self, factor: Factor, duals: Duals, backend: Backend) -> None:
        self.backend, self.xp, self.duals = backend, backend.xp, duals
        xp = self.xp
        groups = np.array([in_group(duals.upper[0], g, duals.n_groups) for g in range(duals.n_groups)], float)
        self.rank, self.diagonal = factor.shape[0], factor.diagonal()
        self.rows = factor.with_rows(groups)  # V.T, then the sums' rows.
        self.scale = float(to_host(xp.max(self.diagonal)))
        # Past this size a coefficient's rounding swamps the gradient, so an infinite C stops here.
        self.gradient_scale = float(np.abs(duals.linear).max() or self.scale * np.abs(duals.sums).max())
        largest = max(self.gradient_scale / (backend.eps * max(self.scale, 1e-100)), np.abs(duals.sums).max())
        self.bounds = np.clip([duals.lower[0], duals.upper[0]], -largest, largest)
        self.linear, self.sums = backend.array(duals.linear[0]), backend.array(duals.sums[0])
        self.lower, self.upper = backend.array(self.bounds[0]), backend.array(self.bounds[1])
        self.signs = backend.array(np.array([[1.0], [-1.0]]))  # How each slack moves with beta.

    def objective(self, beta: HostArray) -> float:
        weights = to_host(self.rows.totals(self.backend.array(beta)))[: self.rank]
        return float(self.duals.linear[0] @ beta - weights @ weights / 2)

    def centre(self) -> Point:
        xp = self.xp
        slacks = xp.stack([(self.upper - self.lower) / 2] * 2)
        start = Point(slacks, xp.zeros_like(slacks), xp.zeros_like(self.sums))
        slope, _ = self._residuals(start)
        prices = xp.maximum(-self.signs * slope, 0.0) + xp.mean(xp.abs(slope)) + self.gradient_scale
        return start._replace(prices=prices)

    def beta(self, point: Point) -> Array:
        from_lower, from_upper = point.slacks[0, :], point.slacks[1, :]
        return self.xp.where(from_lower < from_upper, self.lower + from_lower, self.upper - from_upper)

    def is_solved(self, point: Point) -> bool:
        """Whether each variable is at a bound or is free, to within the gradient's rounding."""
        xp = self.xp
        undecided = xp.max(xp.minimum(point.slacks * self.scale, point.prices))
        return float(to_host(undecided)) < 1e-9 * self.gradient_scale

    def snap(self, point: Point) -> HostArray:
        """Put a variable on a bound if that changes the gradient by less than the bound's price."""
        slacks, prices = to_host(point.slacks), to_host(point.prices)
        pressed = (slacks * self.scale < prices) & (slacks <= slacks[::-1])
        return np.select(list(pressed), list(self.bounds), to_host(self.beta(point)))

    def advance(self, point: Point) -> Point | None:
        """One iteration, or None if rounding has made it useless."""
        xp, (slacks, prices, _) = self.xp, point
        slope, missing = self._residuals(point)
        system = NewtonSystem(self, xp.sum(prices / slacks, axis=0))

        def direction(wanted_products: Array) -> Point:
            wanted_prices = wanted_products / slacks
            change, biases = system.solve(slope + wanted_prices[0, :] - wanted_prices[1, :], missing)
            slack_change = self.signs * change
            return Point(slack_change, wanted_prices - prices - prices * slack_change / slacks, biases)

        def longest(step: Point) -> float:
            steepest = xp.minimum(xp.min(step.slacks / slacks), xp.min(step.prices / prices))
            return 1 / max(-float(to_host(steepest)), 1e-9)

        def moved(step: Point, length: float) -> Point:
            return Point(*(value + length * change for value, change in zip(point, step, strict=True)))

        # Predict how far the products `slack * price` can fall, then aim there and correct.
        predictor = direction(xp.zeros_like(slacks))
        predicted = moved(predictor, min(longest(predictor), 1.0))
        mean = xp.mean(slacks * prices)
        centring = mean * (xp.mean(predicted.slacks * predicted.prices) / mean) ** 3
        step = direction(centring - predictor.slacks * predictor.prices)
        length = min(TO_BOUNDARY * longest(step), 1.0)
        return moved(step, length) if length > 1e-8 else None

    def _residuals(self, point: Point) -> tuple[Array, Array]:
        """The gradient less its group's bias, and what each sum lacks."""
        totals = self.rows.totals(self.beta(point))
        slope = self.linear - self.rows.values(self.xp.concat([totals[: self.rank], point.biases]))
        return slope, self.sums - totals[self.rank :]


class NewtonSystem:
    """`(D + V @ V.T) @ change + A.T @ biases = slope`, with `A @ change = missing`.

    Eliminating a variable divides by its stiffness `D`, which tends to zero for the free ones.
    That is what breaks the usual normal equations. So the softest variables, as many as can be
    free at a vertex, stay in a small dense system, and only the stiff ones are eliminated.
    """

    def __init__(self, problem: LowRankDual, stiffness: Array) -> None:
        self.problem = problem
        backend, rows = problem.backend, problem.rows
        n_rows, n_variables = rows.shape
        stiffness = stiffness + backend.eps * problem.diagonal  # Equal rows must not be singular.
        softness = (problem.diagonal + backend.eps * problem.scale) / stiffness
        self.soft = backend.top_k(softness[None, :], min(n_variables, n_rows + 8))
        self.compliance = self._with_soft(1 / stiffness, backend.zeros((1,)))
        inner = rows.weighted_square(self.compliance) + np.diag(np.arange(n_rows) < problem.rank)
        border = rows.columns(self.soft[0, :])
        matrix = np.block([[np.diag(to_host(stiffness[self.soft[0, :]])), border.T], [border, -inner]])
        self.lu, self.pivots, _ = lapack.dgetrf(matrix)

    def solve(self, slope: Array, missing: Array) -> tuple[Array, Array]:
        problem, backend, xp = self.problem, self.problem.backend, self.problem.xp
        totals = xp.concat([backend.zeros((problem.rank,)), missing]) - problem.rows.totals(slope * self.compliance)
        right_side = to_host(xp.concat([slope[self.soft[0, :]], totals]))
        solution = backend.array(lapack.dgetrs(self.lu, self.pivots, right_side)[0])
        soft_change, weights = solution[: self.soft.shape[1]], solution[self.soft.shape[1] :]
        change = self._with_soft((slope - problem.rows.values(weights)) * self.compliance, soft_change)
        return change, weights[problem.rank :]

    def _with_soft(self, values: Array, soft_values: Array) -> Array:
        backend = self.problem.backend
        return backend.put(values[None, :], backend.each_row(self.soft), self.soft, soft_values[None, :])[0, :]
