"""The kernels. Each is a comparison of two sets of points, then a function of every entry."""

import math
import sys
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from svm_xp.backends import Array, Backend, DType, HostArray
from svm_xp.kernels.frame import Frame
from svm_xp.kernels.gaussian import FAR_IN_FULL_PRECISION, FEW_POINTS, fill_gaussian, limit_for_products
from svm_xp.kernels.points import Points, spans


class Embedding(NamedTuple):
    """Points, with two numbers for each that stand in for its row of the Gram matrix."""

    points: Points
    size: HostArray  # |K[i, j]| is at most about size[i] * size[j] ...
    noise: HostArray  # ... and is rounded by about eps * noise[i] * noise[j].

    def take(self, rows: HostArray) -> "Embedding":
        return Embedding(self.points.take(rows), self.size[rows], self.noise[rows])

    def suits_float32(self) -> bool:
        """Whether entries are well within float32's range, and keep three digits or more."""
        largest = self.size.max()
        return bool(1e-4 < largest < 1e4 and self.noise.max() < 64 * largest)


class Kernel(ABC):
    """A kernel function, set up for one backend and for the data that it was fitted to."""

    backend: Backend
    entry_nanoseconds: float  # The modelled cost of an entry.
    stacked_width = 0  # The numbers in a point, if `fill` takes stacks of them.
    may_use_float32 = True
    entry_error = 0.0  # Beyond rounding, as a share of `noise[i] * noise[j]`.
    is_local = False  # Whether an entry measures how close two rows are.

    @property
    def is_dear(self) -> bool:
        """Whether entries cost so much that nothing else in a round counts."""
        return self.entry_nanoseconds >= 8

    @abstractmethod
    def embed(self, X: Any, rows: HostArray, dtype: DType) -> Embedding:
        """Prepare `X[rows]` for `fill`."""

    @abstractmethod
    def fill(self, left: Points, right: Points, out: Array) -> None:
        """Write the kernel of every left and right point into the contiguous `out`."""

    def entries(self, left: Points, right: Points) -> Array:
        out = self.backend.empty((len(left), len(right)), left.dtype)
        self.fill(left, right, out)
        return out

    def product(self, left: Points, right: Points, weights: Array) -> Array:
        """`K[left, right] @ weights`, a tile at a time."""
        backend = self.backend
        out = backend.zeros((len(left), weights.shape[1]))
        # Cheap entries take less time to compute than to fetch back from beyond the CPU's cache.
        tile = backend.tile_entries // (8 if self.stacked_width and not self.is_dear else 1)

        def multiply_band(band: slice) -> None:
            for strip in spans(len(right), min(tile // (band.stop - band.start), backend.tile_entries // 512)):
                backend.stop_if_abandoned()
                out[band, :] += self.entries(left.span(band), right.span(strip)) @ weights[strip, :]

        backend.map(multiply_band, self.bands(len(left), len(right)))
        return out

    def bands(self, height: int, width: int, longest: int = sys.maxsize) -> list[slice]:
        """Cut rows into a task for each thread or more, each with strips of one tile."""
        backend = self.backend
        worth_threads = height * width * self.entry_nanoseconds > 5e5
        longest = min(longest, backend.tile_entries // min(width, backend.tile_entries // 512))
        return spans(height, longest, backend.n_threads if worth_threads else 1)


class FeatureKernel(Kernel):
    """A built-in kernel: a function of the points `z = scale * (x - origin)`."""

    def __init__(self, frame: Frame, gamma: float, degree: int, coef0: float) -> None:
        self.frame, self.gamma, self.degree, self.coef0 = frame, gamma, degree, coef0
        self.backend, self.entry_nanoseconds = frame.backend, frame.entry_nanoseconds
        self.stacked_width = 0 if frame.sparse else int(frame.width) + 2


class LinearKernel(FeatureKernel):
    """`x @ y`."""

    def embed(self, X: Any, rows: HostArray, dtype: DType) -> Embedding:
        points, norms = self.frame.embed(X, rows, 1.0, lambda norms: 0 * norms, dtype)
        return Embedding(points, np.sqrt(norms), np.sqrt(norms))

    def fill(self, left: Points, right: Points, out: Array) -> None:
        left.products_into(right, out)


class AffineKernel(FeatureKernel):
    """A function of `gamma * x @ y + coef0`."""

    def embed(self, X: Any, rows: HostArray, dtype: DType) -> Embedding:
        scale, half = math.sqrt(self.gamma), self.coef0 / 2
        points, norms = self.frame.embed(X, rows, scale, lambda norms: 0 * norms + half, dtype)
        return Embedding(points, *self.size_and_noise(np.sqrt(norms + abs(self.coef0))))

    @abstractmethod
    def size_and_noise(self, lengths: HostArray) -> tuple[HostArray, HostArray]:
        """The embedding's bounds, given that an argument is at most `lengths[i] * lengths[j]`."""


class PolynomialKernel(AffineKernel):
    """`(gamma * x @ y + coef0) ** degree`."""

    def size_and_noise(self, lengths: HostArray) -> tuple[HostArray, HostArray]:
        size = lengths**self.degree
        return size, size * math.sqrt(max(1, self.degree))

    def fill(self, left: Points, right: Points, out: Array) -> None:
        left.products_into(right, out)
        self.backend.power(out, self.degree)


class SigmoidKernel(AffineKernel):
    """`tanh(gamma * x @ y + coef0)`."""

    def size_and_noise(self, lengths: HostArray) -> tuple[HostArray, HostArray]:
        return np.minimum(lengths, 1), lengths

    def fill(self, left: Points, right: Points, out: Array) -> None:
        left.products_into(right, out)
        self.backend.apply("tanh", out)


class RbfKernel(FeatureKernel):
    """`exp(-gamma * |x - y|^2)`."""

    is_local = True

    def embed(self, X: Any, rows: HostArray, dtype: DType) -> Embedding:
        scale = math.sqrt(2) * math.sqrt(self.gamma)
        points, norms = self.frame.embed(X, rows, scale, lambda norms: -0.5 * norms, dtype)
        far = limit_for_products(dtype, self.backend)
        errors = np.minimum(norms, far)
        if points.reach > far and dtype != self.backend.real:
            # Rounded coordinates err by |z|. And with many far points, checking float32 would cost what it saves.
            errors = norms if np.mean(norms > far) > FEW_POINTS else np.maximum(errors, np.sqrt(norms))
        return Embedding(points, np.ones(len(rows)), np.sqrt(1 + errors))

    def fill(self, left: Points, right: Points, out: Array) -> None:
        fill_gaussian(left, right, out, self.backend)


class LaplacianKernel(FeatureKernel):
    """`exp(-gamma * |x - y|_1)`."""

    is_local = True

    def embed(self, X: Any, rows: HostArray, dtype: DType) -> Embedding:
        points, norms = self.frame.embed(X, rows, self.gamma, lambda norms: norms, dtype)
        lengths = np.minimum(np.sqrt(norms * max(1, self.frame.width)), FAR_IN_FULL_PRECISION)
        return Embedding(points, np.ones(len(rows)), np.sqrt(1 + lengths))

    def fill(self, left: Points, right: Points, out: Array) -> None:
        left.distances_into(right, 1, out)
        out *= -1
        self.backend.apply("exp", out)
