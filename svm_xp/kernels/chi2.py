"""The exponential chi-squared kernel, for histograms.

A term `(x - y)^2 / (x + y)` is also `x + y - 4 x y / (x + y)`. In that form sparse rows meet only in the columns that
both use, as in a product. Its error grows with the rows' sums, so where those are huge, differences are taken.
"""

from typing import Any

import numpy as np

from svm_xp.backends import Array, Backend, DType, HostArray, fusable, to_host
from svm_xp.backends.formula import Distance, Formula
from svm_xp.kernels.centring import Centring, Offset
from svm_xp.kernels.formulas import Embedding, FeatureKernel
from svm_xp.kernels.gaussian import FAR_IN_FULL_PRECISION, OVERFLOWING
from svm_xp.kernels.points import Points, summing_noise
from svm_xp.kernels.samples import check_finite

DIVISION_COST = 5  # Of a feature's term, as a multiple of what it costs in a product.


class Histograms(Centring):
    """It refuses negative values, and a point's norm is its sum."""

    power = 1

    @property
    def entry_nanoseconds(self) -> float:
        return self.backend.costs.of_entry(DIVISION_COST * self.width, sparse=self.sparse)

    def _dense_rows(self, X: Any, rows: HostArray) -> Array:
        own_rows = super()._dense_rows(X, rows)
        _refuse_negative(X, to_host(_least_values(self.backend, own_rows)))
        return own_rows

    def _sparse_rows(self, X: Any, rows: HostArray) -> Any:
        matrix = super()._sparse_rows(X, rows)
        _refuse_negative(X, matrix.data)
        return matrix


class Chi2Kernel(FeatureKernel):
    """`exp(-gamma * sum((x - y)^2 / (x + y)))`, where two zeros add nothing."""

    centring_type = Histograms
    is_local = True
    gains_from_integers = False  # It takes no products.

    def embed(self, X: Any, rows: HostArray, dtype: DType) -> Embedding:
        points, sums = self.centring.embed(X, rows, self.gamma, Offset(-1.0, 0.0), dtype)
        of_sums = summing_noise(points) ** 2
        # Overlaps cancel against the rows' sums. Differences lose only what rounding the rows has lost.
        errors = of_sums * sums if self.centring.sparse else np.sqrt(sums)
        return Embedding(points, np.ones(len(rows)), np.sqrt(of_sums + np.minimum(errors, FAR_IN_FULL_PRECISION)))

    def formula(self, left: Points, right: Points) -> Formula:
        return Formula("exp", distance=Distance.CHI2)

    def fill(self, left: Points, right: Points, out: Array) -> None:
        backend, (nearer, farther) = self.backend, sorted((left.reach, right.reach))
        if backend.gatherer or not (self.centring.sparse and nearer <= FAR_IN_FULL_PRECISION and farther < OVERFLOWING):
            return super().fill(left, right, out)
        backend.sparse_overlap_into(left.packed, right.packed, out)
        backend.apply("exp", out)


@fusable
def _least_values(backend: Backend, own_rows: Array) -> Array:
    return backend.xp.min(backend.array(own_rows, backend.real), axis=1)


def _refuse_negative(X: Any, values: HostArray) -> None:
    if (least := values.min(initial=0)) < 0:
        check_finite(X)
        raise ValueError(
            f"Negative values in data passed to kernel='chi2': X holds {least:.6g}. This kernel compares counts or "
            "histograms. Scale X with MinMaxScaler(clip=True), or use kernel='laplacian'."
        )
