"""The number that `gamma="scale"` or `"auto"` stands for."""

import math
from typing import Any

import numpy as np
import scipy.sparse as sp

from svm_xp.backends import Array, Backend, HostArray, to_host
from svm_xp.runtime.spans import spans

KERNELS_WITH_GAMMA = ("rbf", "poly", "sigmoid", "laplacian")


def resolve_gamma(gamma: float | str, kernel: Any, X: Any, weights: HostArray, backend: Backend) -> float:
    if kernel not in KERNELS_WITH_GAMMA:
        return 0.0
    if not isinstance(gamma, str):
        return float(gamma)
    if gamma == "auto":
        return 1 / X.shape[1]
    # The kernel's exponent must not depend on the units of X. The Laplacian's grows with X, the others' with X**2.
    power = 1 if kernel == "laplacian" else 2
    spread = _central_moment(X, weights / weights.sum(), power, backend)
    if spread == 0:
        return 1.0
    if not 1e-300 < spread * X.shape[1] < math.inf:
        raise ValueError(
            f"gamma='scale' overflows: the spread of X is {spread:.3g}. Scale X, for example with StandardScaler."
        )
    return 1 / (X.shape[1] * spread)


def _central_moment(X: Any, shares: HostArray, power: int, backend: Backend) -> float:
    """The mean of `|x - mean| ** power` over all entries of X together, each row counting by its share."""
    rows, width, xp = np.flatnonzero(shares), X.shape[1], backend.xp
    if sp.issparse(X):
        counts = np.diff(X.indptr)
        entry_shares = (shares / width).repeat(counts)
        values = np.where(entry_shares > 0, X.data, 0)
        anchor = values[entry_shares.argmax()] if counts[rows].min() == width else 0.0
        mean = anchor + entry_shares @ (values - anchor)
        return float(entry_shares @ np.abs(values - mean) ** power + shares @ (1 - counts / width) * abs(mean) ** power)

    # Measuring from one of the entries keeps the digits of data far from zero.
    anchor = float(to_host(X[int(shares.argmax()), 0]))
    parts = spans(len(rows), backend.tile_entries // 8 // width)

    def shifted(part: slice) -> Array:
        tile = backend.array(backend.take(X, rows[part]), backend.real)
        tile -= anchor
        return tile

    def moments(part: slice) -> tuple[float, float, float]:
        tile, own_shares = shifted(part), shares[rows[part]]
        mean = own_shares @ to_host(tile @ backend.array(np.full(width, 1 / width))) / own_shares.sum()
        tile -= float(mean)
        return own_shares.sum(), mean, own_shares @ to_host(xp.vecdot(tile, tile)) / width

    totals, means, squares = np.array(backend.map(moments, parts)).T
    mean = float(totals @ means)
    if power == 2:
        return float(squares.sum() + totals @ (means - mean) ** 2)

    def deviation(part: slice) -> float:
        return float(shares[rows[part]] @ to_host(xp.mean(xp.abs(shifted(part) - mean), axis=1)))

    return float(sum(backend.map(deviation, parts)))
