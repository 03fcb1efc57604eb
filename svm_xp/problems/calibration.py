"""Learn how decision values map to probabilities, from values on held-out folds.

Binary machines get Platt's sigmoid. One-vs-rest machines share a softmax temperature. No slope is
negative: a larger margin never means a smaller probability.
"""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_softmax

from svm_xp.backends import HostArray
from svm_xp.kernels import Gram
from svm_xp.kernels.points import spans
from svm_xp.problems.formulations import Formulation
from svm_xp.problems.machines import Machines
from svm_xp.problems.trainer import Trainer
from svm_xp.problems.waves import Wave
from svm_xp.solver import Status

N_FOLDS = 5
# Two parameters fitted to thousands of values need each value only roughly.
FOLD_TOL = 0.2


class Calibrator:
    def __init__(self, trainer: Trainer, weights: HostArray, rng: np.random.RandomState) -> None:
        """Calibrate the model of the merged `weights`, with those weights."""
        self.trainer, self.weights = trainer, weights
        labels = trainer.set.labels
        self.fold_of = np.empty(len(labels), int)
        self.fold_of[np.lexsort((rng.random_sample(len(labels)), labels, weights == 0))] = (
            np.arange(len(labels)) % N_FOLDS
        )
        self.parameters = np.tile([1.0, 0.0], (trainer.data.scheme.n_machines, 1))

    def add_wave(self, wave: Wave, gram: Gram, formulation: Formulation, machines: Machines, tol: float) -> None:
        """Solve the wave's folds as one batch, on its cache and from its solution."""
        scores, signs = np.zeros((2, len(wave.machines), gram.n_variables))
        fold_weights = self.weights * (self.fold_of != np.arange(N_FOLDS)[:, None])
        starts = [machines.beta] * N_FOLDS
        for solved in self.trainer.solve(wave, gram, [formulation], fold_weights, starts, max(tol, FOLD_TOL)):
            problem, variable = np.nonzero(self.fold_of[solved.rows] == solved.weightings[:, None])
            scores[solved.members[problem], variable] = solved.decisions()[problem, variable]
            signs[solved.members] = solved.signs
            late = solved.machines[solved.solution.status == Status.MAX_TIME]
            machines.status[late] = Status.MAX_TIME

        # Weights count as rows, for how far the data is trusted, unless they are fractions.
        counts = self.weights / min(1.0, self.weights[self.weights > 0].mean())
        counts = counts[wave.rows[wave.layouts.rows[wave.layout_of]]] * wave.layouts.real[wave.layout_of]
        scheme = self.trainer.data.scheme
        if scheme.n_classes > 2 and scheme.one_vs_rest:
            self.parameters[:, 0] = fit_softmax(scores, signs > 0, counts[0])
            return

        def fit_part(part: slice) -> None:
            self.parameters[wave.machines[part]] = fit_sigmoids(scores[part], signs[part] > 0, counts[part])

        gram.backend.map(fit_part, spans(len(scores), 2**15 // gram.n_variables))

    def finish(self) -> HostArray:
        """The slope and offset of each machine. A pair with an absent class is a sure thing."""
        scheme = self.trainer.data.scheme
        if scheme.is_pairwise:
            absent = np.bincount(self.trainer.set.labels, self.weights, scheme.n_classes) == 0
            self.parameters[absent[scheme.pairs[0]] | absent[scheme.pairs[1]]] = 50, 0
        return self.parameters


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


def fit_softmax(scores: HostArray, own_class: HostArray, counts: HostArray) -> float:
    """The factor on the `(classes, rows)` scores whose softmax has the least log loss."""
    doubt = 1 / (counts.sum() + 2)  # As in Platt's targets.
    targets = np.where(own_class, 1 - doubt, doubt / (len(scores) - 1)) * counts

    def loss(log_factor: float) -> float:
        return -float(np.vdot(targets, log_softmax(np.exp(log_factor) * scores, axis=0)))

    return float(np.exp(minimize_scalar(loss, bounds=(-10, 10), method="bounded", options={"xatol": 1e-3}).x))
