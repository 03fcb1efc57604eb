"""The Tanimoto kernel, for fingerprints: bits, counts or any real numbers."""

import math
from typing import Any

import numpy as np
import scipy.sparse as sp

from svm_xp.backends import Array, Backend, DType, HostArray
from svm_xp.backends.formula import Formula
from svm_xp.kernels.bits import BitPoints, packed_words
from svm_xp.kernels.centring import Centring, Offset, sample_of
from svm_xp.kernels.formulas import Embedding, FeatureKernel
from svm_xp.kernels.points import Points, summing_noise

NOISE = 2**0.5  # The ratio doubles a product's relative error at most.
# A ratio needs the digits of the smallest rows too. Float32 has none for `|z|^2` outside this range.
LEAST_NORM, GREATEST_NORM, HOPELESS_NOISE = 1e-24, 1e24, 1e4


class Fingerprints(Centring):
    """A sample gives the data's unit, and says whether it is worth trying to pack rows as bits."""

    def __init__(self, backend: Backend, X: Any, rows: HostArray, *, centred: bool, sparsify: bool):
        super().__init__(backend, X, rows, centred=centred, sparsify=sparsify)
        sample = sample_of(backend, X, rows)
        values = sample.data if sp.issparse(sample) else sample
        values = values[values != 0].astype(np.float64)
        typical = np.median(np.abs(values)) if values.size else 1.0
        self.scale = 2.0 ** -round(math.log2(np.clip(typical, 1e-300, 1e300)))  # A power of two keeps counts exact.
        self._bit_nanoseconds = backend.costs.entry[0] + backend.bit_nanoseconds * self.n_features
        self.expects_bits = bool((values == 1).all()) and self._bit_nanoseconds < super().entry_nanoseconds

    @property
    def entry_nanoseconds(self) -> float:
        return self._bit_nanoseconds if self.expects_bits else super().entry_nanoseconds


class TanimotoKernel(FeatureKernel):
    """`x @ y / (|x|^2 + |y|^2 - x @ y)`. Two rows of zeros give 1, as all equal rows do."""

    centring: Fingerprints
    centring_type = Fingerprints
    gains_from_integers = False  # They would round a tiny row to one of zeros.

    def __init__(self, centring: Fingerprints, gamma: float, degree: int, coef0: float) -> None:
        super().__init__(centring, gamma, degree, coef0)
        if centring.expects_bits:
            self.stacked_width = 0

    def embed(self, X: Any, rows: HostArray, dtype: DType) -> Embedding:
        words = packed_words(self.backend, X, rows) if self.centring.expects_bits else None
        if words is None:
            return self._embed_numbers(X, rows, dtype)
        points = BitPoints(self.backend, words, np.bitwise_count(words).sum(axis=1, dtype=dtype) / -2)
        return Embedding(points, np.ones(len(rows)), np.ones(len(rows)))

    def _embed_numbers(self, X: Any, rows: HostArray, dtype: DType) -> Embedding:
        points, norms = self.centring.embed(X, rows, self.centring.scale, Offset(-0.5, 0.0), dtype)
        is_lost = ((norms > 0) & (norms < LEAST_NORM) | (norms > GREATEST_NORM)) & (dtype != self.backend.real)
        return Embedding(points, np.ones(len(rows)), np.where(is_lost, HOPELESS_NOISE, NOISE * summing_noise(points)))

    def formula(self, left: Points, right: Points) -> Formula:
        return Formula("tanimoto")

    def fill(self, left: Points, right: Points, out: Array) -> None:
        if type(left) is not type(right):
            left, right = self._as_numbers(left), self._as_numbers(right)
        super().fill(left, right, out)

    def _as_numbers(self, points: Points) -> Points:
        if not isinstance(points, BitPoints):
            return points
        return self._embed_numbers(points.unpacked(self.n_features), np.arange(len(points)), points.dtype).points
