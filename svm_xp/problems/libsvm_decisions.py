"""Decide as LIBSVM does, so that a model from it or from scikit-learn keeps its answers to the last digits."""

import numpy as np

from svm_xp.backends import Array, Backend, HostArray, to_host
from svm_xp.problems.decisions import LEAST_PAIR_CHANCE, Decider
from svm_xp.problems.model import Model
from svm_xp.problems.scheme import Scheme

# LIBSVM's limits on coupling. The tolerance is shared among the classes.
COUPLING_TOL, COUPLING_SWEEPS = 0.005, 100


class LibsvmDecider(Decider):
    """Both tied votes and the coupling depend on the `order` in which LIBSVM had the classes."""

    def __init__(self, scheme: Scheme, backend: Backend, order: HostArray) -> None:
        super().__init__(scheme, backend)
        self.order, self._device_order = order, backend.array(order)

    def winners(self, values: Array) -> Array:
        if not self.scheme.is_pairwise:
            return super().winners(values)
        xp, order = self.xp, self._device_order
        return xp.take(order, xp.argmax(xp.take(self._votes(values > 0), order, axis=1), axis=1))

    def probabilities(self, values: Array, model: Model) -> Array:
        assert model.calibration is not None
        odds = to_host(values) * model.calibration[:, 0] + model.calibration[:, 1]
        positive_wins = np.clip((1 + np.tanh(odds / 2)) / 2, LEAST_PAIR_CHANCE, 1 - LEAST_PAIR_CHANCE).T
        k = self.scheme.n_classes
        positive, negative = self.scheme.pairs if k > 2 else ([1], [0])
        wins = np.zeros((k, k, len(odds)))
        wins[positive, negative], wins[negative, positive] = positive_wins, 1 - positive_wins
        return self.backend.array(_couple_by_sweeps(wins, self.order).T.copy(), values.dtype)


def _couple_by_sweeps(wins: HostArray, order: HostArray) -> HostArray:
    """Minimise `p @ matrix @ p` under `sum(p) = 1`, one class at a time, stopping each row where LIBSVM would.

    `wins[i, j, row]` is the chance that class `i` beats class `j`. The result is `(classes, rows)`.
    """
    k = len(order)
    matrix = -wins * wins.swapaxes(0, 1)
    matrix[np.diag_indices(k)] = (wins**2).sum(axis=0)
    chances = np.full(wins.shape[1:], 1 / k)
    for _ in range(max(COUPLING_SWEEPS, k)):
        slopes = np.einsum("ijr,jr->ir", matrix, chances)
        is_open = np.abs(slopes - (slopes * chances).sum(axis=0)).max(axis=0) >= COUPLING_TOL / k
        if not is_open.any():
            break
        for own in order:
            step = is_open * ((slopes * chances).sum(axis=0) - slopes[own]) / matrix[own, own]
            chances[own] += step
            chances, slopes = chances / (1 + step), (slopes + step * matrix[own]) / (1 + step)
    return chances
