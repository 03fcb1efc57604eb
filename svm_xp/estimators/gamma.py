"""The number that `gamma="scale"` or `"auto"` stands for."""

import math
from typing import Any

import numpy as np
import scipy.sparse as sp

from svm_xp.backends import Backend, HostArray, to_host
from svm_xp.kernels.points import spans

KERNELS_WITH_GAMMA = ("rbf", "poly", "sigmoid", "laplacian")


def resolve_gamma(gamma: float | str, kernel: Any, X: Any, weights: HostArray, backend: Backend) -> float:
    if kernel not in KERNELS_WITH_GAMMA:
        return 0.0
    if not isinstance(gamma, str):
        return float(gamma)
    if gamma == "auto":
        return 1 / X.shape[1]
    variance = _variance(X, weights / weights.sum(), backend)
    if variance == 0:
        return 1.0
    if not 1e-300 < variance * X.shape[1] < math.inf:
        raise ValueError(
            f"gamma='scale' overflows: the variance of X is {variance:.3g}. Scale X, for example with StandardScaler."
        )
    return 1 / (X.shape[1] * variance)


def _variance(X: Any, shares: HostArray, backend: Backend) -> float:
    """Of all entries of X together, each row counting by its share."""
    rows, width = np.flatnonzero(shares), X.shape[1]
    if sp.issparse(X):
        counts = np.diff(X.indptr)
        entry_shares = (shares / width).repeat(counts)
        values = np.where(entry_shares > 0, X.data, 0)
        anchor = values[entry_shares.argmax()] if counts[rows].min() == width else 0.0
        mean = anchor + entry_shares @ (values - anchor)
        return float(entry_shares @ (values - mean) ** 2 + shares @ (1 - counts / width) * mean**2)

    # Measuring from one of the entries keeps the digits of data far from zero.
    anchor = float(to_host(X[int(shares.argmax()), 0]))

    def moments(part: slice) -> tuple[float, float, float]:
        band = backend.array(backend.take(X, rows[part]), backend.real)
        band -= anchor
        own_shares = shares[rows[part]]
        mean = own_shares @ to_host(band @ backend.array(np.full(width, 1 / width))) / own_shares.sum()
        band -= float(mean)
        return own_shares.sum(), mean, own_shares @ to_host(backend.xp.vecdot(band, band)) / width

    totals, means, squares = np.array(backend.map(moments, spans(len(rows), backend.tile_entries // 8 // width))).T
    return float(squares.sum() + totals @ (means - totals @ means) ** 2)
