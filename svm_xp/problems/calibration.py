"""Learn how decision values map to probabilities, from values on held-out folds.

Binary machines get Platt's sigmoid, and one-vs-rest machines a softmax regression on all their scores. No machine's
own slope is negative: a larger margin never means a smaller probability.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, minimize
from scipy.special import expit, log_softmax

from svm_xp.backends import HostArray
from svm_xp.problems.formulations import Formulation
from svm_xp.problems.groups import ProblemGroup
from svm_xp.problems.machines import Machines, Solved
from svm_xp.problems.trainer import Trainer
from svm_xp.runtime.spans import spans
from svm_xp.solver import Status

N_FOLDS = 5
# A fold's total weight, over the model's. Its function is like the model's at 1 under a small C, where the function
# grows with the total, and at 0.8 under a large C, where each row's own bound counts.
FOLD_WEIGHT = 0.9
# A fold starts from the whole model, which has seen its held-out rows. It must be solved until what is left of that
# is small beside the differences between decision values: to this many times `tol` of their spread.
FOLD_TOL_FACTOR, MAX_FOLD_TOL = 50, 0.1
LEAST_SPREAD = 1e-4  # A function that is flatter still has nothing to calibrate.
# Ridge penalties on a softmax's terms beyond each class's own slope and offset, which few rows could not determine.
BEND_RIDGE, RIVAL_RIDGE = 1.0, 10.0


class Folds(NamedTuple):
    """The caller's training rows, each with its fold and its sample weight."""

    rows: HostArray
    fold: HostArray
    frequency: HostArray  # Without class weights, which change the model but not how often a class occurs.

    @classmethod
    def draw(cls, rows: HostArray, labels: HostArray, frequency: HostArray, lots: HostArray) -> "Folds":
        """Stratified folds, dealt in the order of the random `lots`.

        They depend only on these rows, so a search draws the same as a fit on them alone.
        """
        fold = np.empty(len(rows), int)
        fold[np.lexsort((lots[: len(rows)], labels[rows]))] = np.arange(len(rows)) % N_FOLDS
        return cls(rows, fold, frequency[rows])

    def totals(self, values: HostArray, n_rows: int) -> HostArray:
        """`(folds, n_rows)`: the sums of `values`, which has one for each of `rows`."""
        return np.bincount(self.fold * n_rows + self.rows, values, N_FOLDS * n_rows).reshape(N_FOLDS, n_rows)


class Calibrator:
    def __init__(self, trainer: Trainer, weights: HostArray, folds: Sequence[Folds]) -> None:
        """Calibrate the model that has these `weights` on the caller's rows. Each column of y has its own of both."""
        self.trainer, scheme = trainer, trainer.data.scheme
        self.fold_weights, self.counts = np.empty((2, N_FOLDS, *trainer.set.labels.shape))
        for column, own in enumerate(folds):
            self.fold_weights[:, column] = self._fold_weights(column, weights[column], own)
            # Weights count as rows, for how far the data is trusted, unless they are fractions.
            counts = own.totals(own.frequency / min(1.0, own.frequency.mean()), weights.shape[1])
            self.counts[:, column] = trainer.set.merge(counts)
        # Equal rows share a variable, which may then be held out in several folds. Otherwise one layer holds all.
        self.n_layers = N_FOLDS if np.count_nonzero(self.counts, axis=0).max() > 1 else 1
        self.spreads, self.means = np.ones(scheme.n_machines), np.zeros((scheme.n_machines, N_FOLDS))
        self.parameters = np.zeros((scheme.n_machines, scheme.calibration_width))
        self.parameters[:, 0] = 1

    def _fold_weights(self, column: int, weights: HostArray, folds: Folds) -> HostArray:
        trainer = self.trainer
        held_out = folds.totals(np.ones(len(folds.rows)), len(weights))
        kept = trainer.set.merge(weights * (1 - held_out / np.maximum(held_out.sum(axis=0), 1)))
        # Each class keeps its share of the weight, or under a small C the fold would lean to whichever lost less.
        labels, whole = trainer.set.labels[column], np.bincount(trainer.labels[column], weights)
        totals = np.array([np.bincount(labels, own, len(whole)) for own in kept])
        return kept * np.where(totals > 0, FOLD_WEIGHT * whole / totals, 0)[:, labels]

    def note_model(self, solved: Solved, weighting: int) -> None:
        """Keep what the folds need to know of the whole model's decision values."""
        own = solved.batch.weighting_of == weighting
        self.spreads[solved.batch.machines[own]] = np.clip(solved.spreads()[own], LEAST_SPREAD, 1)
        decisions, used = solved.decisions(), solved.duals.lower < solved.duals.upper
        for fold in range(N_FOLDS):
            weights = self.fold_weights[fold].take(solved.batch.places)
            self.means[solved.batch.machines[own], fold] = _mean(decisions, weights * used)[own]

    def add_group(self, group: ProblemGroup, formulation: Formulation, machines: Machines, tol: float) -> None:
        """Solve the group's folds as one batch, on its cache and from its solution."""
        scores, signs, counts = np.zeros((3, len(group.machines), self.n_layers, group.index_map.n_variables))
        starts, tol = [machines.beta] * N_FOLDS, min(FOLD_TOL_FACTOR * tol, max(MAX_FOLD_TOL, tol))
        for solved in self.trainer.solve(group, [formulation], self.fold_weights, starts, tol, self.spreads):
            own_counts = solved.batch.at_variables(self.counts)
            problem, variable = np.nonzero(own_counts * solved.batch.is_own)
            places = solved.batch.members[problem], solved.batch.weighting_of[problem] % self.n_layers, variable
            decisions, used = solved.decisions(), solved.duals.lower < solved.duals.upper
            # Unless both have found their margin, a fold takes the model's scale.
            unscaled = (solved.margins == 0) | (machines.status[solved.batch.machines] == Status.NO_MARGIN.value)
            decisions *= np.where(unscaled, solved.divisors / machines.divisor[solved.batch.machines], 1)[:, None]
            # The intercept is arbitrary within a range if no variable is free. So a fold takes the one at which it
            # agrees with the model on average, on the rows that both were trained on.
            own_mean = _mean(decisions, solved.batch.at_variables(self.fold_weights) * used)
            decisions += (self.means[solved.batch.machines, solved.batch.weighting_of] - own_mean)[:, None]
            scores[places], counts[places] = decisions[problem, variable], own_counts[problem, variable]
            signs[solved.batch.members] = solved.batch.signs[:, None]
            for limit in Status.MAX_ITER, Status.MAX_TIME:  # The user must hear if one cut a fold short.
                machines.status[solved.batch.machines[solved.solution.status == limit.value]] = limit
        scores, signs, counts = (table.reshape(len(table), -1) for table in (scores, signs, counts))
        positive = signs > 0

        scheme, takes_sigmoid = self.trainer.data.scheme, np.ones(len(scores), bool)
        columns = scheme.column_of[group.machines]
        for column in set(columns.tolist()):
            if scheme.columns[column].is_softmax:
                members = np.flatnonzero(columns == column)
                takes_sigmoid[members], used = False, counts[members[0]] > 0
                present = members[(positive[members] * counts[members]).any(axis=1)]
                own, terms = np.ix_(present, used), np.r_[:3, 3 + group.positive_class[present]]
                self.parameters[np.ix_(group.machines[present], terms)] = fit_softmax(
                    scores[own], positive[own], counts[members[0], used]
                )

        def fit_part(part: HostArray) -> None:
            self.parameters[group.machines[part], :2] = fit_sigmoids(scores[part], positive[part], counts[part])

        rest = np.flatnonzero(takes_sigmoid)
        self.trainer.data.backend.map(fit_part, [rest[part] for part in spans(len(rest), 2**15 // scores.shape[1])])

    def finish(self) -> HostArray:
        """The parameters of each machine: see `Model.calibration`. A pair with an absent class is a sure thing."""
        scheme, counts = self.trainer.data.scheme, self.counts.sum(axis=0)
        for column, (own, machines) in enumerate(zip(scheme.columns, scheme.machine_spans, strict=True)):
            if own.is_pairwise:
                absent = np.bincount(self.trainer.set.labels[column], counts[column], own.n_classes) == 0
                self.parameters[machines][absent[own.sides].any(axis=0)] = 50, 0
        return self.parameters


def _mean(values: HostArray, weights: HostArray) -> HostArray:
    return np.vecdot(values, weights) / (weights.sum(axis=1) + 1e-300)


def fit_sigmoids(scores: HostArray, positive: HostArray, counts: HostArray) -> HostArray:
    """For each row, `(a, b)` with `P(positive) = expit(a * score + b)`, by Newton's method."""
    n_positive, n_negative = (np.vecdot(counts, side)[:, None] for side in (positive, ~positive))
    # Platt's targets stop short of 0 and 1, so that separable scores give a finite slope.
    targets = np.where(positive, (n_positive + 1) / (n_positive + 2), 1 / (n_negative + 2))
    counts = np.where(counts.any(axis=1, keepdims=True), counts, 1.0)
    counts /= counts.sum(axis=1, keepdims=True)
    spread = np.sqrt(np.vecdot(counts, scores**2))[:, None] + 1e-100
    features = np.stack([scores / spread, np.ones_like(scores)], axis=1)
    prior = np.log(np.vecdot(counts, targets) / np.vecdot(counts, 1 - targets))

    def loss_at(parameters: HostArray) -> tuple[HostArray, HostArray]:
        odds = (parameters[:, None, :] @ features)[:, 0]
        softplus = np.maximum(odds, 0) + np.log1p(np.exp(-np.abs(odds)))
        return np.vecdot(counts, softplus - targets * odds), odds

    flat = np.stack([0 * prior, prior], axis=1)
    parameters, length = flat, np.ones(len(scores))
    loss, odds = loss_at(parameters)
    for _ in range(100):
        chances = expit(odds)
        slope = features @ (counts * (targets - chances))[:, :, None]
        bend = (features * (counts * chances * (1 - chances))[:, None, :]) @ features.mT + 1e-12 * np.eye(2)
        step = np.linalg.solve(bend, slope)[:, :, 0] * length[:, None]
        if not np.abs(step).max() > 1e-3:
            break
        trial_loss, trial_odds = loss_at(parameters + step)
        better = trial_loss < loss
        parameters = np.where(better[:, None], parameters + step, parameters)
        loss, odds = np.where(better, trial_loss, loss), np.where(better[:, None], trial_odds, odds)
        length = np.where(better, 1, length / 4)
    return np.where(parameters[:, :1] > 0, parameters, flat) / np.hstack([spread, np.ones_like(spread)])


def fit_softmax(scores: HostArray, own_class: HostArray, counts: HostArray) -> HostArray:
    """The parameters of least log loss for `(classes, rows)` scores: see `Model.calibration`.

    A slope and an offset alone leave the log loss up to a tenth above that of class pairs.
    """
    k, total = len(scores), counts.sum()
    doubt = 1 / (total + 2)  # As in Platt's targets.
    targets = np.where(own_class, 1 - doubt, doubt / (k - 1))
    features = np.stack([scores, np.tanh(scores)])
    centres = features @ counts / total
    spreads = np.sqrt((features - centres[..., None]) ** 2 @ counts / total)
    spreads[spreads < 1e-12] = np.inf  # A constant gets no slope.
    linear, bent = (features - centres[..., None]) / spreads[..., None]
    ridge = np.column_stack([np.zeros(k), np.full(k, BEND_RIDGE), RIVAL_RIDGE * (1 - np.eye(k))])

    def loss_and_gradient(flat: HostArray) -> tuple[float, HostArray]:
        table = flat.reshape(ridge.shape)  # An offset, a bend, and a slope on each score.
        log_chances = log_softmax(table[:, :1] + table[:, 1:2] * bent + table[:, 2:] @ linear, axis=0)
        residuals = (np.exp(log_chances) - targets) * counts
        loss = np.sum(ridge * table**2) / 2 - np.sum(targets * log_chances, axis=0) @ counts
        gradient = np.column_stack([residuals.sum(axis=1), np.vecdot(residuals, bent), residuals @ linear.T])
        return loss / total, (gradient + ridge * table).ravel() / total

    start = np.column_stack([np.log(targets @ counts / total), np.zeros(k), np.eye(k)])
    lowest = np.column_stack([np.full(k, -np.inf), np.zeros(k), np.where(np.eye(k), 0, -np.inf)])
    options = {"jac": True, "method": "L-BFGS-B", "bounds": Bounds(lowest.ravel()), "options": {"maxiter": 300}}
    table = minimize(loss_and_gradient, start.ravel(), **options).x.reshape(ridge.shape)
    bends, slopes = table[:, 1] / spreads[1], table[:, 2:] / spreads[0]
    offsets = table[:, 0] - bends * centres[1] - slopes @ centres[0]
    return np.column_stack([slopes.diagonal(), offsets, bends, slopes * (1 - np.eye(k))])
