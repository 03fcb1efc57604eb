"""Evaluate a model on one backend, a tile of rows at a time."""

import itertools
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from svm_xp.backends import Array, Backend, HostArray, backend_of, to_host
from svm_xp.gram.plan import gains_from_float32
from svm_xp.kernels import Kernel
from svm_xp.kernels.formulas import Embedding, FeatureKernel
from svm_xp.kernels.places import order_by_place, skippable_share
from svm_xp.kernels.rounding import FLOAT32_EPS, NEGLIGIBLE_ENTRY, SAFETY, Rounding, overflow_error
from svm_xp.kernels.samples import check_finite, count_samples, moved_samples
from svm_xp.problems.decisions import decider_for
from svm_xp.problems.libsvm_decisions import LibsvmDecider
from svm_xp.problems.linear import WeightVectors
from svm_xp.problems.model import Model
from svm_xp.runtime.spans import spans

ORDERED_ROWS = 2**15  # Rows to predict are ordered by place so many at a time, since that copies them.
SAMPLE_ROWS = 16  # On these, float32's modelled errors are put to the test.
SAMPLE_SAFETY = 2 * SAFETY  # Twice the solver's, since so few rows are seen.
MAX_QUICK_COLUMNS = 16  # Of y. With more, too many rows would be in doubt in one of them.
MAX_MACHINES_FOR_OWN_SUMS = 64  # With more, weighing the entries costs most, and BLAS does that best.
MIN_CLASS_FOR_OWN_SUMS = 128  # With fewer support vectors in a class, tiles that span classes are quicker.


class Expansion:
    """The support vectors and coefficients in one precision, ready for kernel sums."""

    def __init__(self, model: Model, kernel: Kernel, vectors: Any, rows: HostArray, *, is_quick: bool) -> None:
        backend, scheme = kernel.backend, model.scheme
        self.model, self.kernel = model, kernel
        # A class's vectors are summed together for all its pairs. Other schemes need no classes.
        sizes = model.n_support if scheme.is_pairwise else [len(rows)]
        self.edges = np.cumulative_sum(sizes, include_initial=True).tolist()
        # Only float32 leaves entries out, so only there do places matter.
        self.negligible, order = 0.0, np.arange(len(rows))
        if is_quick and skippable_share(kernel, vectors, rows):
            placed = order_by_place(vectors, rows)
            by_class = np.argsort(np.searchsorted(self.edges, placed, "right"), kind="stable")
            self.negligible, order = NEGLIGIBLE_ENTRY, placed[by_class]
        found = kernel.quick_embedding(vectors, rows[order], may_round=True) if is_quick else None
        self.order, self.is_quick = order, found is not None
        self.embedding, self.dtype = found or (kernel.embed(vectors, rows[order], backend.real), backend.real)
        self.coefficients = backend.array(model.dual_coef.take(order, axis=1), self.embedding.points.dtype)
        self.intercept = backend.array(model.intercept)
        if scheme.is_pairwise:
            self.halves = [backend.array(half) for half in scheme.halves]

    def decisions(self, embedded: Embedding) -> Array:
        kernel, xp, points, vectors = self.kernel, self.kernel.backend.xp, embedded.points, self.embedding.points
        n_classes = len(self.edges) - 1
        if n_classes == 1 and self.coefficients.shape[0] > MAX_MACHINES_FOR_OWN_SUMS and not self.negligible:
            return kernel.tiled_sums(points, vectors, self.coefficients).T + self.intercept
        if n_classes == 1:
            return kernel.own_sums(points, vectors, self.coefficients, self.negligible).T + self.intercept
        if kernel.streams_quickly(points) and len(vectors) >= MIN_CLASS_FOR_OWN_SUMS * n_classes:
            classes = [slice(*pair) for pair in itertools.pairwise(self.edges)]
            sums = [kernel.own_sums(points, vectors.span(c), self.coefficients[:, c], self.negligible) for c in classes]
            table = xp.concat(sums).T
        else:
            table = kernel.tiled_sums(points, vectors, self.coefficients, self.edges).T
        return xp.take(table, self.halves[0], axis=1) + xp.take(table, self.halves[1], axis=1) + self.intercept

    def errors(self, embedded: Embedding) -> Array:
        """The modelled error of each float32 decision value."""
        noise, size = (self.kernel.backend.array(array[:, None]) for array in (embedded.noise, embedded.size))
        # The last two terms are worst cases already, so the safety factor is not to widen them.
        rounding = Rounding(
            max(embedded.points.eps, self.embedding.points.eps),
            FLOAT32_EPS / SAMPLE_SAFETY,
            self.negligible / SAMPLE_SAFETY,
        )
        return rounding.error(noise, size, *self._norms)

    @cached_property
    def _norms(self) -> list[Array]:
        coefficients, embedding = self.model.machine_coefficients()[:, self.order], self.embedding
        noise_l2, size_l1 = np.sqrt(coefficients**2 @ embedding.noise**2), abs(coefficients) @ embedding.size
        one_sided = (abs(coefficients).sum(axis=1) + abs(coefficients.sum(axis=1))) / 2
        return [self.kernel.backend.array(norm) for norm in (noise_l2, size_l1, one_sided)]


class Predictor:
    """It keeps the support vectors in the kernel's form, so that one row is quick to predict.

    With `known_sums`, the kernel's part of each decision value, it serves only the rows that those are of.
    """

    def __init__(self, model: Model, backend: Backend, home: Backend, known_sums: Array, *, sparsify: bool) -> None:
        self.model, self.backend, self.home, self._known_sums = model, backend, home, known_sums
        scheme, order = model.scheme, model.libsvm_order
        self.decider = decider_for(scheme, backend) if order is None else LibsvmDecider(scheme, backend, order)
        self._expansions: dict[bool, Expansion] = {}
        self.kernel: Kernel | None = None
        if model.coef is not None:
            self._weight_vectors = WeightVectors(model.coef, backend)
        elif model.support.size and known_sums is None:
            vectors = model.support_vectors
            self._rows = model.support if vectors is None else np.arange(len(model.support))
            if callable(model.kernel.name):
                self._vectors = moved_samples(vectors, home)  # It gets both sides from one library.
            else:
                on_host = vectors is None or sp.issparse(vectors)
                self._vectors = vectors if on_host else backend.array(vectors, backend.real)
            self.kernel = model.kernel.bind(
                backend, self._vectors, self._rows, training=False, zero_sum=False, sparsify=sparsify
            )

    @property
    def checks_its_rows(self) -> bool:
        """Whether it refuses rows that are not finite as it goes, or knows them from the fit. That saves a pass."""
        return isinstance(self.kernel, FeatureKernel) or self._known_sums is not None

    def evaluate(self, X: Any, finish: Callable[[Array], Array], to: Backend, rows: HostArray | None = None) -> Array:
        """`finish` of the decision values in full precision, for all or some rows of `X`, as an array of `to`."""
        backend = self.backend
        stays = to.device == backend.device and to.xp is backend.xp

        def evaluate_part(part: slice) -> Array:
            values = self._decisions(X, np.arange(part.start, part.stop) if rows is None else rows[part])
            result = finish(values)
            are_finite, *on_host = backend.read(backend.finite_flags(values), *[result] * (not stays))
            if not are_finite.all():
                raise overflow_error()
            return result if stays else on_host[0]

        parts = self._row_tiles(count_samples(X) if rows is None else len(rows))
        # A callable gets the threads itself, for BLAS.
        results = (
            [*map(evaluate_part, parts)] if callable(self.model.kernel.name) else backend.map(evaluate_part, parts)
        )
        return to.array(results[0] if len(results) == 1 else (backend.xp if stays else np).concat(results))

    def winners(self, X: Any) -> HostArray:
        """Class numbers: from float32 where its error cannot matter, and else from full precision."""
        decider, n_rows, kernel = self.decider, count_samples(X), self.kernel
        if kernel is None or not self._gains_from_float32(X, kernel):
            return self.evaluate(X, decider.winners, backend_of(None))
        quick = self._expansion(kernel, is_quick=True)
        safety, order = self._safety(X, quick), np.arange(n_rows)
        for part in spans(n_rows, ORDERED_ROWS) if quick.negligible else ():
            if skippable_share(kernel, X, order[part]):
                check_finite(X[part])
                order[part] = order[part][order_by_place(X, order[part])]

        def guess(part: slice) -> HostArray:
            embedded = kernel.embed(X, order[part], quick.dtype)
            values = quick.decisions(embedded)
            certain = to_host(decider.is_certain(values, safety * quick.errors(embedded)))
            return np.where(certain & (embedded.noise < 1e4), to_host(decider.winners(values)).T, -1).T

        guesses = np.concatenate(self.backend.map(guess, self._row_tiles(n_rows)))
        winners = np.empty(guesses.shape, np.intp)
        winners[order] = guesses
        if (doubtful := np.flatnonzero(winners.reshape(n_rows, -1)[:, 0] < 0)).size:
            winners[doubtful] = self.evaluate(X, decider.winners, backend_of(None), doubtful)
        return winners

    def _gains_from_float32(self, X: Any, kernel: Kernel) -> bool:
        n_rows = count_samples(X)
        if n_rows < 4 * SAMPLE_ROWS or self.model.scheme.n_machines > len(self._rows):  # Then the votes cost most.
            return False
        if len(self.model.scheme.columns) > MAX_QUICK_COLUMNS:
            return False
        n_entries = n_rows * len(self._rows) / 3  # Its check costs thrice the solver's, and waits for the device often.
        if n_entries * kernel.entry_nanoseconds < 10 * self.backend.costs.wait or not gains_from_float32(
            kernel, n_entries
        ):
            return False
        return self._expansion(kernel, is_quick=True).is_quick and bool(1e-9 < np.abs(self.model.dual_coef).max() < 1e9)

    def _safety(self, X: Any, quick: Expansion) -> float:
        """The factor that puts the modelled errors well beyond those found on a sample of rows."""
        xp, sample = self.backend.xp, np.arange(SAMPLE_ROWS) * (count_samples(X) // SAMPLE_ROWS)
        embedded = quick.kernel.embed(X, sample, quick.dtype)
        found = to_host(xp.abs(quick.decisions(embedded) - self._decisions(X, sample)))
        return SAMPLE_SAFETY * float(np.max(found / to_host(quick.errors(embedded)), where=found != 0, initial=1))

    def _decisions(self, X: Any, rows: HostArray) -> Array:
        backend, model = self.backend, self.model
        if self.kernel is not None:
            return self._expansion(self.kernel, is_quick=False).decisions(self.kernel.embed(X, rows, backend.real))
        if self._known_sums is not None:
            sums = backend.take(backend.array(self._known_sums), rows)
        else:
            sums = backend.zeros((len(rows), 1)) if model.coef is None else self._weight_vectors.times(X, rows)
        return sums + backend.array(model.intercept)

    def _expansion(self, kernel: Kernel, *, is_quick: bool) -> Expansion:
        if is_quick not in self._expansions:
            self._expansions[is_quick] = Expansion(self.model, kernel, self._vectors, self._rows, is_quick=is_quick)
        return self._expansions[is_quick]

    def _row_tiles(self, n_rows: int) -> list[slice]:
        """So many rows at a time that their points, and their tables of class pairs, each stay within a tile."""
        vectors, tile = self.model.support_vectors, self.backend.tile_entries
        n_features = 0 if sp.issparse(vectors) else math.prod(getattr(vectors, "shape", (0, 0))[1:])
        width = max(2 * self.model.scheme.n_machines, n_features)
        if self.kernel is None:
            return spans(n_rows, tile // 4 // width)
        worth_sharing = n_rows * len(self._rows) * self.kernel.entry_nanoseconds > 2 * self.backend.costs.least_work
        return spans(n_rows, min(tile // width, tile // 256), self.backend.n_threads if worth_sharing else 1)
