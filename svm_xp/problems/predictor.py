"""Evaluate a model on one backend, a band of rows at a time."""

import itertools
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from svm_xp.backends import Array, Backend, DType, HostArray, to_host
from svm_xp.kernels import Kernel
from svm_xp.kernels.formulas import Embedding
from svm_xp.kernels.gram import overflow_error
from svm_xp.kernels.points import spans
from svm_xp.kernels.samples import count_samples, moved_samples
from svm_xp.problems.decisions import Decider
from svm_xp.problems.linear import WeightVectors
from svm_xp.problems.model import Model

# Less work than this is done in full precision at once.
MIN_NANOSECONDS_FOR_FLOAT32 = 1e6
# Rows on which float32's error bars are put to the test, and how far they must exceed its errors.
SAMPLE_ROWS, SAMPLE_SAFETY = 16, 8


class Expansion:
    """The support vectors and coefficients in one precision, ready for kernel products."""

    def __init__(self, model: Model, kernel: Kernel, vectors: Any, rows: HostArray, dtype: DType) -> None:
        backend, scheme = kernel.backend, model.scheme
        self.model, self.kernel, self.dtype, self.tile_entries = model, kernel, dtype, backend.tile_entries
        self.embedding = kernel.embed(vectors, rows, dtype)
        self.intercept = backend.array(model.intercept)
        # A class's vectors are summed together for all its pairs. Other schemes need no classes.
        sizes = model.n_support if scheme.is_pairwise else [len(rows)]
        starts = np.cumulative_sum(sizes, include_initial=True).tolist()
        self.n_groups = len(sizes)
        coefficients = backend.array(np.ascontiguousarray(model.dual_coef.T), dtype)
        self.strips = []
        for strip in spans(len(rows), backend.tile_entries // 512):
            edges = np.clip(starts, strip.start, strip.stop).tolist()
            pieces = [
                (group, slice(start - strip.start, stop - strip.start), coefficients[start:stop, :])
                for group, (start, stop) in enumerate(itertools.pairwise(edges))
                if start < stop
            ]
            self.strips.append((self.embedding.points.span(strip), pieces))
        if scheme.is_pairwise:
            first, second = scheme.pairs
            self.halves = [backend.array(c * scheme.n_slots + s) for c, s in ((first, second - 1), (second, first))]

    def decisions(self, embedded: Embedding) -> Array:
        backend, xp, points = self.kernel.backend, self.kernel.backend.xp, embedded.points
        sums: list[Any] = [None] * self.n_groups
        for vectors, pieces in self.strips:
            backend.stop_if_abandoned()
            entries = self.kernel.entries(points, vectors)
            for group, columns, coefficients in pieces:
                part = entries[:, columns] @ coefficients
                sums[group] = part if sums[group] is None else xp.astype(sums[group], backend.real) + part
        if self.n_groups == 1:
            return sums[0] + self.intercept
        shape = len(points), self.model.scheme.n_slots
        table = xp.concat([backend.zeros(shape) if part is None else part for part in sums], axis=1)
        return xp.take(table, self.halves[0], axis=1) + xp.take(table, self.halves[1], axis=1) + self.intercept

    def errors(self, embedded: Embedding) -> Array:
        """Error bars for float32: the entries' random errors, and the rounding of their long sums."""
        factors = np.stack([embedded.noise, embedded.size], axis=1)
        return self.kernel.backend.array(factors) @ self._error_rates

    @cached_property
    def _error_rates(self) -> Array:
        magnitudes, eps = abs(self.model.machine_coefficients()), np.finfo(np.float32).eps
        random = 8 * np.sqrt(magnitudes**2 @ self.embedding.noise**2)
        return self.kernel.backend.array(eps * np.stack([random, magnitudes @ self.embedding.size]))


class Predictor:
    """It keeps the support vectors in the kernel's form, so that one row is quick to predict.

    With `known_sums`, the kernel's part of each decision value, it serves only the rows that those are of.
    """

    def __init__(self, model: Model, backend: Backend, home: Backend, known_sums: Array, *, sparsify: bool) -> None:
        self.model, self.backend, self.home, self._known_sums = model, backend, home, known_sums
        self.decider = Decider(model.scheme, backend)
        self._expansions: dict[DType, Expansion] = {}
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

    def evaluate(self, X: Any, finish: Callable[[Array], Array], rows: HostArray | None = None) -> HostArray:
        """`finish` of the decision values in full precision, for all or some rows of `X`."""
        xp = self.backend.xp

        def evaluate_band(band: slice) -> HostArray:
            values = self._decisions(X, np.arange(band.start, band.stop) if rows is None else rows[band])
            if not to_host(xp.all(xp.isfinite(values))):
                raise overflow_error()
            return to_host(finish(values))

        results = self.backend.map(evaluate_band, self._bands(count_samples(X) if rows is None else len(rows)))
        return results[0] if len(results) == 1 else np.concatenate(results)

    def winners(self, X: Any) -> HostArray:
        """Class numbers: from float32 where its error cannot matter, and else from full precision."""
        decider, n_rows, kernel = self.decider, count_samples(X), self.kernel
        if kernel is None or not self._gains_from_float32(X, kernel):
            return self.evaluate(X, decider.winners)
        quick = self._expansion(kernel, self.backend.xp.float32)
        widening = self._widening(X, quick)

        def guess_band(band: slice) -> HostArray:
            embedded = kernel.embed(X, np.arange(band.start, band.stop), quick.dtype)
            values = quick.decisions(embedded)
            certain = to_host(decider.is_certain(values, widening * quick.errors(embedded)))
            return np.where(certain & (embedded.noise < 1e4), to_host(decider.winners(values)), -1)

        winners = np.concatenate(self.backend.map(guess_band, self._bands(n_rows)))
        if (doubtful := np.flatnonzero(winners < 0)).size:
            winners[doubtful] = self.evaluate(X, decider.winners, doubtful)
        return winners

    def _gains_from_float32(self, X: Any, kernel: Kernel) -> bool:
        n_rows, xp = count_samples(X), self.backend.xp
        work = n_rows * len(self._rows) * kernel.entry_nanoseconds
        if not kernel.may_use_float32 or work < MIN_NANOSECONDS_FOR_FLOAT32 or n_rows < 4 * SAMPLE_ROWS:
            return False
        if self.model.scheme.n_machines > len(self._rows):  # The votes cost more than the kernel.
            return False
        if not self.backend.has_true_float32():
            return False
        quick = self._expansion(kernel, xp.float32)
        return quick.embedding.suits_float32() and bool(1e-9 < np.abs(self.model.dual_coef).max() < 1e9)

    def _widening(self, X: Any, quick: Expansion) -> float:
        """The factor that puts the error bars well beyond the errors found on a sample of rows."""
        xp, sample = self.backend.xp, np.arange(SAMPLE_ROWS) * (count_samples(X) // SAMPLE_ROWS)
        embedded = quick.kernel.embed(X, sample, quick.dtype)
        found = to_host(xp.abs(quick.decisions(embedded) - self._decisions(X, sample)))
        return float(np.max(SAMPLE_SAFETY * found / to_host(quick.errors(embedded)), where=found != 0, initial=1))

    def _decisions(self, X: Any, rows: HostArray) -> Array:
        backend, model = self.backend, self.model
        if self.kernel is not None:
            return self._expansion(self.kernel, backend.real).decisions(self.kernel.embed(X, rows, backend.real))
        if self._known_sums is not None:
            sums = backend.take(backend.array(self._known_sums), rows)
        else:
            sums = backend.zeros((len(rows), 1)) if model.coef is None else self._weight_vectors.times(X, rows)
        return sums + backend.array(model.intercept)

    def _expansion(self, kernel: Kernel, dtype: DType) -> Expansion:
        kept = self._expansions.get(dtype)
        if kept is None or kept.tile_entries > self.backend.tile_entries:  # A GPU's tiles follow its free memory.
            kept = self._expansions[dtype] = Expansion(self.model, kernel, self._vectors, self._rows, dtype)
        return kept

    def _bands(self, n_rows: int) -> list[slice]:
        """Bands whose kernel tiles, and whose tables of class pairs, each stay within a tile."""
        vectors, tile = self.model.support_vectors, self.backend.tile_entries
        n_features = 0 if sp.issparse(vectors) else math.prod(getattr(vectors, "shape", (0, 0))[1:])
        width = max(2 * self.model.scheme.n_machines, n_features)
        if self.kernel is None:
            return spans(n_rows, tile // 4 // width)
        return self.kernel.bands(n_rows, len(self._rows), longest=tile // width)
