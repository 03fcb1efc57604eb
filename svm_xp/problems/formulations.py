"""The five machines, each a few lines that build the solver's one dual, in LIBSVM's scaling.

`signs` says which way each variable may go from zero, and `weights` how far, in units of `bound`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from svm_xp.backends import HostArray
from svm_xp.solver import Duals, Solution, Status

# Stands in for an infinite C. No coefficient can come near it and still be resolved.
LARGEST_BOUND = 1e100
SMALL_TARGETS = 0.25  # Under this spread of the targets, tol shrinks in proportion.


@dataclass(frozen=True)
class Formulation(ABC):
    C: float = 1.0
    nu: float = 0.5
    epsilon: float = 0.1

    variables_per_row: ClassVar[int] = 1
    zero_sum: ClassVar[bool] = True

    @property
    def bound(self) -> float:
        return min(float(self.C), LARGEST_BOUND)

    def duals(self, signs: HostArray, targets: HostArray, weights: HostArray) -> Duals:
        extent = signs * np.minimum(self.bound * weights, LARGEST_BOUND)
        linear, sums = self.linear_and_sums(signs, targets, np.abs(extent))
        return Duals(linear, np.minimum(extent, 0), np.maximum(extent, 0), sums)

    @abstractmethod
    def linear_and_sums(self, signs: HostArray, targets: HostArray, bounds: HostArray) -> tuple[HostArray, HostArray]:
        """The linear term, and the one or two sums that stay fixed."""

    def start_from(self, coefficients: HostArray, duals: Duals) -> HostArray:
        """A guess at the optimum from an earlier model's coefficients. It need not be feasible."""
        return coefficients

    def unit(self, targets: HostArray, weights: HostArray, tol: float) -> float:
        """The unit in which `tol` is measured. Labels are 1 and -1, so for them it is 1."""
        return 1.0

    def intercepts(self, duals: Duals, solution: Solution) -> HostArray:
        return solution.biases.sum(axis=1) / solution.biases.shape[1]

    def margins(self, solution: Solution) -> HostArray:
        """What each decision function is divided by, or 0 where that cannot be told from zero."""
        return np.ones(len(solution.gap))


class CClassification(Formulation):
    def linear_and_sums(self, signs: HostArray, targets: HostArray, bounds: HostArray) -> tuple[HostArray, HostArray]:
        return signs, np.zeros((len(signs), 1))


class Regression(Formulation):
    variables_per_row = 2

    def unit(self, targets: HostArray, weights: HostArray, tol: float) -> float:
        """The gap is in the units of the targets, so `tol` shrinks with targets that it would otherwise hide."""
        order, shares = targets.argsort(), weights / weights.sum()
        low, high = targets[order[shares[order].cumsum().searchsorted((0.16, 0.84))]].tolist()
        if high - low >= 2 * SMALL_TARGETS:
            return 1.0
        # For normal targets, half that range is the standard deviation. It ignores outliers, but can be zero.
        deviation = np.sqrt(shares @ (targets - shares @ targets) ** 2)
        spread = max((high - low) / 2, deviation / 1e4) if high > low else deviation
        resolvable = 1e-11 * np.abs(targets).max() / tol
        return min(1.0, max(spread / SMALL_TARGETS, resolvable)) or 1.0


class EpsilonRegression(Regression):
    def linear_and_sums(self, signs: HostArray, targets: HostArray, bounds: HostArray) -> tuple[HostArray, HostArray]:
        return targets - self.epsilon * signs, np.zeros((len(signs), 1))


class NuRegression(Regression):
    def linear_and_sums(self, signs: HostArray, targets: HostArray, bounds: HostArray) -> tuple[HostArray, HostArray]:
        each_side = self.nu * bounds.sum(axis=1) / 4  # Half of nu, and every row is counted twice.
        return targets, np.stack([each_side, -each_side], axis=1)


class Homogeneous(Formulation):
    """With no linear term, coefficients have no scale but that of their sums."""

    def start_from(self, coefficients: HostArray, duals: Duals) -> HostArray:
        total = np.abs(coefficients).sum(axis=1, keepdims=True)
        start = coefficients * np.where(total > 0, np.abs(duals.sums).sum(axis=1, keepdims=True) / total, 0)
        extent = duals.lower + duals.upper
        return np.where(np.abs(start - extent) <= 1e-12 * np.abs(extent), extent, start)


class NuClassification(Homogeneous):
    def linear_and_sums(self, signs: HostArray, targets: HostArray, bounds: HostArray) -> tuple[HostArray, HostArray]:
        positive, negative = (np.sum(bounds * (signs == sign), axis=1) for sign in (1, -1))
        # A fold can have less of a class than the data for which nu was checked.
        each_side = np.minimum(self.nu * (positive + negative) / 2, np.minimum(positive, negative))
        return np.zeros_like(signs), np.stack([each_side, -each_side], axis=1)

    def margins(self, solution: Solution) -> HostArray:
        margin = (solution.biases[:, 1] - solution.biases[:, 0]) / 2
        resolved = np.where(solution.status == Status.CONVERGED.value, 4 * solution.worst_gap, 0)
        return np.where(margin > resolved, margin, 0)


class OneClass(Homogeneous):
    zero_sum = False

    def linear_and_sums(self, signs: HostArray, targets: HostArray, bounds: HostArray) -> tuple[HostArray, HostArray]:
        return np.zeros_like(signs), self.nu * bounds.sum(axis=1, keepdims=True)

    def intercepts(self, duals: Duals, solution: Solution) -> HostArray:
        """Just high enough that every row under its bound is an inlier, so that at most `nu` of the weight is not.

        The rows on the boundary have decision values within `tol` of zero, and would otherwise fall on either side.
        """
        highest = solution.gradient + solution.error_bounds + 1e-12 * np.abs(solution.gradient) + 1e-300
        clear = np.max(highest, axis=1, where=solution.beta < duals.upper, initial=-np.inf)
        bias = super().intercepts(duals, solution)
        return np.where(np.isfinite(clear) & (solution.status == Status.CONVERGED.value), np.maximum(bias, clear), bias)


def largest_feasible_nu(class_totals: HostArray, *, one_vs_rest: bool) -> float:
    """Each side of a machine must have room for half of nu times their total weight."""
    totals = class_totals[class_totals > 0]
    if one_vs_rest:
        return float(2 * np.minimum(totals, totals.sum() - totals).min() / totals.sum())
    return float(2 * totals.min() / (totals.min() + totals.max()))
