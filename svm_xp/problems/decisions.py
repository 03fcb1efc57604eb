"""From the machines' decision values, `(rows, machines)`, to classes, scores and probabilities."""

from collections.abc import Callable

import numpy as np

from svm_xp.backends import Array, Backend, HostArray
from svm_xp.problems.model import Model
from svm_xp.problems.scheme import THE_REST, ManyColumns, Scheme

# No pair is taken as certain, which keeps the coupling's linear system regular.
LEAST_PAIR_CHANCE = 1e-7


class Decider:
    def __init__(self, scheme: Scheme, backend: Backend) -> None:
        self.scheme, self.backend, self.xp = scheme, backend, backend.xp
        if scheme.is_pairwise:
            self._machines = backend.array(scheme.machines_by_slot.ravel())
            self._is_first = backend.array(np.arange(scheme.n_slots) >= np.arange(scheme.n_classes)[:, None])

    def winners(self, values: Array) -> Array:
        """Class numbers. Among classes with equal votes the first wins, as in LIBSVM."""
        xp = self.xp
        if self.scheme.n_classes <= 2:
            return xp.astype(values[:, 0] > 0, xp.int32)
        return xp.argmax(self._votes(values > 0) if self.scheme.is_pairwise else values, axis=1)

    def untied_winners(self, values: Array) -> Array:
        """Among classes with equal votes, the highest of `class_scores` wins."""
        return self.xp.argmax(self.class_scores(values), axis=1) if self.scheme.is_pairwise else self.winners(values)

    def is_certain(self, values: Array, errors: Array) -> Array:
        """Whether no change of the values within `errors` can change the winner."""
        xp = self.xp
        if self.scheme.n_classes <= 2:
            return xp.abs(values[:, 0]) > errors[:, 0]
        least, most, clear = values - errors, values + errors, xp.all(xp.abs(values) > errors, axis=1)
        if self.scheme.is_pairwise:
            surely, perhaps = self._by_class(least > 0), self._by_class(most > 0)
            least = xp.count_nonzero(xp.where(self._is_first, surely, ~perhaps), axis=2)
            most = xp.count_nonzero(xp.where(self._is_first, perhaps, ~surely), axis=2)
        unrivalled = xp.count_nonzero(most >= xp.max(least, axis=1, keepdims=True), axis=1) == 1
        return (unrivalled & xp.all(xp.isfinite(values), axis=1)) | (clear & self.scheme.is_pairwise)

    def class_scores(self, values: Array) -> Array:
        """scikit-learn's score of a class: its votes, and its summed decisions squeezed under 1/3.

        Machines that are not pairs have their own scores.
        """
        xp = self.xp
        if not self.scheme.is_pairwise:
            return values
        own = self._by_class(values)
        total = xp.sum(xp.where(self._is_first, own, -own), axis=2)
        return xp.astype(self._votes(values > 0), values.dtype) + total / (3 * (xp.abs(total) + 1))

    def probabilities(self, values: Array, model: Model) -> Array:
        return self.chances(values, model.calibration, model.n_support > 0)

    def chances(self, values: Array, calibration: HostArray | None, has_vectors: HostArray) -> Array:
        """The probability of each class, given which classes have support vectors."""
        xp, parameters = self.xp, self.backend.array(calibration)
        odds = values * parameters[:, 0] + parameters[:, 1]
        if parameters.shape[1] > 2:
            odds = odds + xp.tanh(values) * parameters[:, 2] + values @ parameters[:, 3:].T
        if self.scheme.is_pairwise:
            chances = self._couple(xp.clip((1 + xp.tanh(odds / 2)) / 2, LEAST_PAIR_CHANCE, 1 - LEAST_PAIR_CHANCE))
        else:
            odds = xp.concat([xp.zeros_like(odds), odds], axis=1) if self.scheme.n_classes == 2 else odds
            chances = xp.exp(odds - xp.max(odds, axis=1, keepdims=True))
        if has_vectors.any():  # Then only a class without weight has none.
            chances = chances * self.backend.array(1.0 * has_vectors)
        chances = xp.maximum(chances, float(xp.finfo(chances.dtype).smallest_normal) ** 0.5)
        return chances / xp.sum(chances, axis=1, keepdims=True)

    def _by_class(self, by_machine: Array) -> Array:
        """`(rows, classes, rivals)`: each class's machine against each other class."""
        return self.xp.reshape(self.xp.take(by_machine, self._machines, axis=1), (-1, *self._is_first.shape))

    def _votes(self, first_wins: Array) -> Array:
        return self.xp.count_nonzero(self._by_class(first_wins) == self._is_first, axis=2)

    def _couple(self, first_wins: Array) -> Array:
        """The second method of Wu, Lin and Weng (2004): least squares on `r_ji * p_i - r_ij * p_j`."""
        xp, backend, k = self.xp, self.backend, self.scheme.n_classes
        own = self._by_class(first_wins)
        wins = xp.where(self._is_first, own, 1 - own)
        # Put each class's rivals back in their columns, around a diagonal.
        columns = np.minimum(np.arange(k) - (np.arange(k) > np.arange(k)[:, None]), k - 2)
        places = backend.array((columns + (k - 1) * np.arange(k)[:, None]).ravel())
        products = xp.take(xp.reshape(wins * (1 - wins), (-1, k * (k - 1))), places, axis=1)
        diagonal = xp.sum((1 - wins) ** 2, axis=2, keepdims=True)
        matrix = xp.where(backend.array(np.eye(k, dtype=bool)), diagonal, -xp.reshape(products, (-1, k, k)))
        # Adding ones makes it definite and only rescales the solution under `sum(p) = 1`.
        return xp.linalg.solve(matrix + 1, xp.ones_like(diagonal))[:, :, 0]


class ColumnDecider:
    """A `Decider` for every column of y. Their results stand side by side."""

    def __init__(self, scheme: ManyColumns, backend: Backend) -> None:
        self.scheme, self.backend, self.xp = scheme, backend, backend.xp
        self._deciders = {
            count: Decider(Scheme(count, scheme.one_vs_rest), backend) for count in set(scheme.class_counts)
        }

    def winners(self, values: Array) -> Array:
        return self._each(Decider.winners, values)

    def untied_winners(self, values: Array) -> Array:
        return self._each(Decider.untied_winners, values)

    def is_certain(self, values: Array, errors: Array) -> Array:
        return self.xp.all(self._each(Decider.is_certain, values, errors), axis=1)

    def class_scores(self, values: Array) -> Array:
        return self._each(Decider.class_scores, values)

    def probabilities(self, values: Array, model: Model) -> Array:
        assert model.calibration is not None
        results, is_used = [], np.count_nonzero(model.dual_coef, axis=1) > 0
        for column, machines in zip(self.scheme.columns, self.scheme.machine_spans, strict=True):
            has_vectors = np.full(column.n_classes, column.n_classes == 2)
            classes = column.sides[:, is_used[machines]]
            has_vectors[classes[classes != THE_REST]] = True
            calibration = model.calibration[machines, : column.calibration_width]
            results.append(self._deciders[column.n_classes].chances(values[:, machines], calibration, has_vectors))
        return self.xp.concat(results, axis=1)

    def _each(self, rule: Callable[..., Array], *tables: Array) -> Array:
        """Columns with equally many classes are decided at once, as further rows."""
        xp, backend, counts = self.xp, self.backend, np.array(self.scheme.class_counts)
        results, owners = [], []
        for count, decider in self._deciders.items():
            columns = np.flatnonzero(counts == count)
            machines = backend.array(np.flatnonzero(counts[self.scheme.column_of] == count))
            own = [xp.reshape(xp.take(table, machines, axis=1), (-1, decider.scheme.n_machines)) for table in tables]
            results.append(xp.reshape(rule(decider, *own), (tables[0].shape[0], -1)))
            owners.append(columns.repeat(results[-1].shape[1] // len(columns)))
        if len(results) == 1:
            return results[0]
        order = backend.array(np.argsort(np.concatenate(owners), kind="stable"))
        return xp.take(xp.concat(results, axis=1), order, axis=1)


def decider_for(scheme: Scheme, backend: Backend) -> Decider | ColumnDecider:
    return ColumnDecider(scheme, backend) if isinstance(scheme, ManyColumns) else Decider(scheme, backend)
