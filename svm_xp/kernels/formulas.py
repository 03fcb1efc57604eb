"""The kernels. Each is a comparison of two sets of points, then a function of every entry."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from typing import Any, NamedTuple

import numpy as np

from svm_xp.backends import Array, Backend, DType, HostArray
from svm_xp.backends.formula import Chosen, Distance, Formula
from svm_xp.kernels.centring import Centring, Offset
from svm_xp.kernels.gaussian import (
    FAR,
    FAR_IN_FULL_PRECISION,
    FEW_POINTS,
    fill_and_mend,
    gaussian_formula,
    limit_for_products,
)
from svm_xp.kernels.points import Points
from svm_xp.runtime.spans import spans

MAX_TASK_NANOSECONDS = 5e8
# With this many rows for each feature, two passes over the data beat reading kernel rows.
ROWS_PER_LINEAR_FEATURE = 10
MIN_FUSED_POINTS = 16  # Fewer targets would leave most lanes of the fused loop's vectors empty.
# By the processor's integer lanes. Narrower rows take the fused loop, or gain less than their check costs.
MIN_ROUNDED_WIDTH = {16: 65, 8: 450, 0: math.inf}
# Up to this width, writing a tile and reading it back should cost more than BLAS saves over a gatherer's products. Its
# sums take a pass for each row of weights, and need enough targets to fill the device.
MAX_GATHERED_WIDTH, MAX_GATHERED_WEIGHTS, MIN_GATHERED_TARGETS = 128, 8, 1024


class Embedding(NamedTuple):
    """Points, with two numbers for each that stand in for its row of the Gram matrix."""

    points: Points
    size: HostArray  # |K[i, j]| is at most about size[i] * size[j] ...
    noise: HostArray  # ... and is rounded by about eps * noise[i] * noise[j].

    def take(self, rows: HostArray) -> "Embedding":
        return Embedding(self.points.take(rows), self.size[rows], self.noise[rows])

    def keeps_its_digits(self) -> bool:
        """Whether quick entries are well within float32's range, and keep three digits or more."""
        largest = self.size.max()
        return bool(1e-4 < largest < 1e4 and self.points.eps * self.noise.max() ** 2 < 2**-11 * largest**2)


class Kernel(ABC):
    """A kernel function, set up for one backend and for the data that it was fitted to."""

    backend: Backend
    entry_nanoseconds: float  # The modelled cost of an entry.
    stacked_width = 0  # The numbers in a point, if `fill` takes stacks of them.
    n_features = 0
    may_use_float32 = True
    entry_error = 0.0  # Beyond rounding, as a share of `noise[i] * noise[j]`.
    is_local = False  # Whether an entry measures how close two rows are.

    @property
    def relative_cost(self) -> float:
        """Of an entry, where 1 is the cheapest that this backend can compute."""
        return self.entry_nanoseconds / self.backend.costs.entry[0]

    @property
    def is_expensive(self) -> bool:
        """Whether it is far quicker to copy an entry, from a cache or across the diagonal, than to compute it."""
        return self.relative_cost > 5

    @abstractmethod
    def embed(self, X: Any, rows: HostArray, dtype: DType) -> Embedding:
        """Prepare `X[rows]` for `fill`."""

    @abstractmethod
    def fill(self, left: Points, right: Points, out: Array) -> None:
        """Write the kernel of every left and right point into the contiguous `out`."""

    def quick_embedding(self, X: Any, rows: HostArray, *, may_round: bool) -> tuple[Embedding, DType] | None:
        """The embedding in the quickest precision that suits these rows, with that type. None if they need it all."""
        xp = self.backend.xp
        for dtype in [xp.int16, xp.float32] if may_round and self.gains_from_integers else [xp.float32]:
            if (embedding := self.embed(X, rows, dtype)).keeps_its_digits():
                return embedding, dtype
        return None

    @property
    def gains_from_integers(self) -> bool:
        return False

    def entries(self, left: Points, right: Points) -> Array:
        out = self.backend.empty((len(left), len(right)), left.dtype)
        self.fill(left, right, out)
        return out

    def sums(self, targets: Points, sources: Points, weights: Array, negligible: float = 0.0) -> Array:
        """`weights @ K[targets, sources].T` in full precision, on all threads. Entries under `negligible` may be 0."""
        backend = self.backend
        work = len(targets) * len(sources) * self.entry_nanoseconds
        n_tasks = backend.n_own_threads * (1 + (work > 100 * backend.costs.least_work))
        # A task is short enough for Ctrl-C to be prompt.
        longest = int(MAX_TASK_NANOSECONDS / self.entry_nanoseconds) // max(1, len(sources))
        parts = spans(len(targets), longest, n_tasks if work > backend.costs.least_work else 1)
        results = backend.map(lambda part: self.own_sums(targets.span(part), sources, weights, negligible), parts)
        return results[0] if len(results) == 1 else backend.xp.concat(results, axis=1)

    def own_sums(self, targets: Points, sources: Points, weights: Array, negligible: float) -> Array:
        """`sums` on this thread, in the quickest way that this kernel has."""
        return self.tiled_sums(targets, sources, weights)

    def tiled_sums(self, targets: Points, sources: Points, weights: Array, edges: list[int] | None = None) -> Array:
        """The definition of `sums`: a tile of entries at a time.

        With `edges`, the sources between each two are summed apart, and the results stand one below the other.
        """
        backend, xp, edges = self.backend, self.backend.xp, edges or [0, len(sources)]
        weights, tile = backend.array(weights, targets.dtype), backend.tile_entries
        results = []
        for rows in spans(len(targets), max(512, tile // max(1, len(sources)))):
            row_tile = targets.span(rows)
            sums: list[Any] = [None] * (len(edges) - 1)
            for columns in spans(len(sources), tile // len(row_tile)):
                backend.stop_if_abandoned()
                entries = self.entries(row_tile, sources.span(columns))
                for part in range(bisect_right(edges, columns.start) - 1, bisect_left(edges, columns.stop)):
                    start, stop = max(edges[part], columns.start), min(edges[part + 1], columns.stop)
                    piece = entries[:, start - columns.start : stop - columns.start] @ weights[:, start:stop].T
                    sums[part] = piece if sums[part] is None else xp.astype(sums[part], backend.real) + piece
            shape = len(row_tile), weights.shape[0]
            results.append(xp.concat([backend.zeros(shape) if own is None else own for own in sums], axis=1))
        return xp.astype(results[0] if len(results) == 1 else xp.concat(results), backend.real, copy=False).T

    def streams_quickly(self, points: Points) -> bool:
        """Whether `sums` on these points is as quick as reading stored entries: under a linear kernel, or if narrow."""
        return False

    def fused_formula(self, points: Points) -> Formula | None:
        """The kernel among these points, if the backend's fused loops can compute it."""
        return None


class FeatureKernel(Kernel):
    """A built-in kernel: a function of the points `z = scale * (x - origin)`."""

    centring_type = Centring

    def __init__(self, centring: Centring, gamma: float, degree: int, coef0: float) -> None:
        self.centring, self.gamma, self.degree, self.coef0 = centring, gamma, degree, coef0
        self.backend, self.entry_nanoseconds = centring.backend, centring.entry_nanoseconds
        self.n_features = centring.n_features
        self.stacked_width = 0 if centring.sparse else int(centring.width) + 2

    @abstractmethod
    def formula(self, left: Points, right: Points) -> Formula: ...

    def fill(self, left: Points, right: Points, out: Array) -> None:
        backend, formula = self.backend, self.formula(left, right)
        if backend.gatherer and self._suits_gatherer(formula):
            return backend.gatherer.entries_into(formula, Chosen(left.packed), Chosen(right.packed), out[None])
        if formula.distance:
            left.distances_into(right, formula.distance, out)
            out *= -1 / formula.distance.power
        else:
            left.products_into(right, out)
        if formula.function == "pow":
            backend.power(out, formula.degree)
        elif formula.function == "tanimoto":
            backend.tanimoto(out, left.offsets, right.offsets)
        elif formula.function:
            backend.apply(formula.function, out)

    def own_sums(self, targets: Points, sources: Points, weights: Array, negligible: float) -> Array:
        backend, formula = self.backend, self.formula(sources, targets)
        is_thin = weights.shape[0] <= MAX_GATHERED_WEIGHTS and len(targets) >= MIN_GATHERED_TARGETS
        if backend.gatherer and is_thin and self._suits_gatherer(formula):
            return backend.gatherer.sums(formula, Chosen(sources.packed), Chosen(targets.packed), weights)
        return self.tiled_sums(targets, sources, weights)

    def fused_formula(self, points: Points) -> Formula | None:
        return self.formula(points, points) if self._is_narrow() and self.streams_quickly(points) else None

    @property
    def gains_from_integers(self) -> bool:
        return not self.centring.sparse and self.centring.width >= MIN_ROUNDED_WIDTH[self.backend.integer_lanes]

    def _suits_gatherer(self, formula: Formula) -> bool:
        return bool(formula.distance) or self.centring.sparse or self.centring.width <= MAX_GATHERED_WIDTH

    def _is_narrow(self) -> bool:
        """Whether the backend has a fused loop for rows like these."""
        max_nonzeros, max_columns = self.backend.fused_shape
        centring = self.centring
        return centring.width <= max_nonzeros and centring.n_features <= max_columns and centring.columns is None


class ProductKernel(FeatureKernel):
    """The plain product of two points, so that a weighted sum of entries is one product with a sum of points."""

    def embed(self, X: Any, rows: HostArray, dtype: DType) -> Embedding:
        points, norms = self.centring.embed(X, rows, 1.0, Offset(0.0, 0.0), dtype)
        return Embedding(points, np.sqrt(norms), np.sqrt(norms))

    def formula(self, left: Points, right: Points) -> Formula:
        return Formula()

    def sums(self, targets: Points, sources: Points, weights: Array, negligible: float = 0.0) -> Array:
        if targets.dtype != self.backend.real:
            return super().sums(targets, sources, weights)
        return targets.project(sources.combine(self.backend.array(weights)))


class LinearKernel(ProductKernel):
    """`x @ y`."""

    def streams_quickly(self, points: Points) -> bool:
        return len(points) > ROWS_PER_LINEAR_FEATURE * self.centring.width


class AffineKernel(FeatureKernel):
    """A function of `gamma * x @ y + coef0`."""

    def embed(self, X: Any, rows: HostArray, dtype: DType) -> Embedding:
        scale, half = math.sqrt(self.gamma), self.coef0 / 2
        points, norms = self.centring.embed(X, rows, scale, Offset(0.0, half), dtype)
        return Embedding(points, *self.size_and_noise(np.sqrt(norms + abs(self.coef0))))

    @abstractmethod
    def size_and_noise(self, lengths: HostArray) -> tuple[HostArray, HostArray]:
        """The embedding's bounds, given that an argument is at most `lengths[i] * lengths[j]`."""


class PolynomialKernel(AffineKernel):
    """`(gamma * x @ y + coef0) ** degree`."""

    def size_and_noise(self, lengths: HostArray) -> tuple[HostArray, HostArray]:
        size = lengths**self.degree
        return size, size * math.sqrt(max(1, self.degree))

    def formula(self, left: Points, right: Points) -> Formula:
        return Formula("pow", self.degree)

    def streams_quickly(self, points: Points) -> bool:
        return self._is_narrow() and len(points) >= MIN_FUSED_POINTS

    def own_sums(self, targets: Points, sources: Points, weights: Array, negligible: float) -> Array:
        if not self.streams_quickly(targets):
            return super().own_sums(targets, sources, weights, negligible)
        return self.backend.fused_sums(targets.packed, sources.packed, weights, self.degree, 0.0)


class SigmoidKernel(AffineKernel):
    """`tanh(gamma * x @ y + coef0)`."""

    def size_and_noise(self, lengths: HostArray) -> tuple[HostArray, HostArray]:
        return np.minimum(lengths, 1), lengths

    def formula(self, left: Points, right: Points) -> Formula:
        return Formula("tanh")


class RbfKernel(FeatureKernel):
    """`exp(-gamma * |x - y|^2)`."""

    is_local = True

    def embed(self, X: Any, rows: HostArray, dtype: DType) -> Embedding:
        scale = math.sqrt(2) * math.sqrt(self.gamma)
        points, norms = self.centring.embed(X, rows, scale, Offset(-0.5, 0.0), dtype)
        far = limit_for_products(dtype, self.backend)
        errors = np.minimum(norms, far)
        if points.reach > far and dtype != self.backend.real:
            # Rounded coordinates err by |z|. And with many far points, checking float32 would cost what it saves.
            errors = norms if np.mean(norms > far) > FEW_POINTS else np.maximum(errors, np.sqrt(norms))
        return Embedding(points, np.ones(len(rows)), np.sqrt(1 + errors))

    def formula(self, left: Points, right: Points) -> Formula:
        return gaussian_formula(left, right, self.backend)

    def fill(self, left: Points, right: Points, out: Array) -> None:
        # A gatherer takes differences nearly as quickly as products, and mending would wait for its device.
        if self.backend.gatherer or not fill_and_mend(left, right, out, self.backend):
            super().fill(left, right, out)

    def streams_quickly(self, points: Points) -> bool:
        return self._is_narrow() and points.reach <= FAR and len(points) >= MIN_FUSED_POINTS

    def own_sums(self, targets: Points, sources: Points, weights: Array, negligible: float) -> Array:
        if not self.streams_quickly(targets) or sources.reach > FAR:
            return super().own_sums(targets, sources, weights, negligible)
        return self.backend.fused_sums(targets.packed, sources.packed, weights, None, negligible)


class LaplacianKernel(FeatureKernel):
    """`exp(-gamma * |x - y|_1)`."""

    is_local = True
    gains_from_integers = False  # It takes no products.

    def embed(self, X: Any, rows: HostArray, dtype: DType) -> Embedding:
        points, norms = self.centring.embed(X, rows, self.gamma, Offset(1.0, 0.0), dtype)
        lengths = np.minimum(np.sqrt(norms * max(1, self.centring.width)), FAR_IN_FULL_PRECISION)
        return Embedding(points, np.ones(len(rows)), np.sqrt(1 + lengths))

    def formula(self, left: Points, right: Points) -> Formula:
        return Formula("exp", distance=Distance.CITYBLOCK)
