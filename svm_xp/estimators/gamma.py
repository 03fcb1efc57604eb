"""The number that `gamma="scale"` or `"auto"` stands for."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp

from svm_xp.backends import Array, Backend, HostArray, backend_of, fusable, to_host
from svm_xp.cluster.rows import ClusterRows
from svm_xp.runtime.spans import spans

KERNELS_WITH_GAMMA = ("rbf", "poly", "sigmoid", "laplacian", "chi2")


def resolve_gamma(gamma: float | str, kernel: Any, X: Any, weights: HostArray, backend: Backend) -> float:
    if kernel not in KERNELS_WITH_GAMMA:
        return 0.0
    if not isinstance(gamma, str):
        return float(gamma)
    if gamma == "auto":
        return 1 / X.shape[1]
    # The kernel's exponent must not depend on the units of X. It grows with X**power.
    power = 1 if kernel in ("laplacian", "chi2") else 2
    moment = _over_shards if isinstance(X, ClusterRows) else _central_moment
    mean, spread = moment(X, weights / weights.sum(), power, backend)
    if spread == 0:
        return 1.0
    if kernel == "chi2":
        # Its terms are squared differences over sums. The mean is the larger here unless X has negative values.
        spread *= spread / max(mean, spread / 2)
    if not 1e-300 < spread * X.shape[1] < math.inf:
        raise ValueError(
            f"gamma='scale' overflows: the spread of X is {spread:.3g}. Scale X, for example with StandardScaler."
        )
    return 1 / (X.shape[1] * spread)


def _over_shards(X: ClusterRows, shares: HostArray, power: int, _: Backend) -> tuple[float, float]:
    """`_central_moment` on a cluster: a pass for the mean, and one for the moment."""
    totals = np.bincount(X.owner, shares)
    used = np.flatnonzero(totals)

    def each_shard(about: float | None) -> HostArray:
        tasks = ((X.addresses[n], _of_shard, X.shards[n], shares[X.owner == n] / totals[n], power, about) for n in used)
        return np.array(X.workers.gather([X.workers.submit(*task) for task in tasks])).T

    means = each_shard(None)[0]
    mean = float(means[0] + totals[used] @ (means - means[0]))
    return mean, float(totals[used] @ each_shard(mean)[1])


def _of_shard(shard: Any, shares: HostArray, power: int, about: float | None) -> tuple[float, float]:
    with backend_of(None).running(1):
        return _central_moment(shard, shares, power, backend_of(None), about)


def _central_moment(
    X: Any, shares: HostArray, power: int, backend: Backend, about: float | None = None
) -> tuple[float, float]:
    """The mean of all entries of X together, and that of `|x - mean| ** power`. Each row counts by its share.

    A part of X is told the mean of the whole, to measure `about`.
    """
    rows, width = shares.nonzero()[0], X.shape[1]
    if sp.issparse(X):
        counts = np.diff(X.indptr)
        entry_shares = (shares / width).repeat(counts)
        values = np.where(entry_shares > 0, X.data, 0)
        anchor = values[entry_shares.argmax()] if counts[rows].min() == width else 0.0
        mean = anchor + entry_shares @ (values - anchor) if about is None else about
        of_zeros = shares @ (1 - counts / width) * abs(mean) ** power
        return float(mean), float(entry_shares @ np.abs(values - mean) ** power + of_zeros)

    # Measuring from one of the entries keeps the digits of data far from zero.
    anchor = float(to_host(X[int(shares.argmax()), 0]))
    parts = spans(len(rows), backend.tile_entries // 8 // width)

    def per_row(function: Callable[..., Any], *numbers: float) -> HostArray:
        def do_part(part: slice) -> list[HostArray]:
            return backend.read(*function(backend, backend.take(X, rows[part]), *numbers))

        return np.concatenate(backend.map(do_part, parts), axis=1)

    sums, squares = per_row(_sums_and_squares, anchor, float(width))
    shares, means = shares[rows], sums / width
    mean = float(shares @ means) if about is None else about - anchor
    if power == 2:
        return anchor + mean, float(shares @ squares) / width + float(shares @ (means - mean) ** 2)
    return anchor + mean, float(shares @ per_row(_deviations, anchor, mean)[0]) / width


@fusable
def _sums_and_squares(backend: Backend, tile: Array, anchor: float, width: float) -> list[Array]:
    """Each row's sum from the anchor, and its squared distance from its own mean."""
    xp, tile = backend.xp, backend.array(tile, backend.real)
    tile -= anchor
    sums = xp.sum(tile, axis=1)
    tile -= sums[:, None] / width
    return [sums, xp.vecdot(tile, tile)]


@fusable
def _deviations(backend: Backend, tile: Array, anchor: float, mean: float) -> list[Array]:
    return [backend.xp.sum(backend.xp.abs(backend.array(tile, backend.real) - anchor - mean), axis=1)]
