"""Order rows by place, so that rows close in the order are close in space, and far tiles can be skipped."""

from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.spatial import KDTree

from svm_xp.backends import HostArray
from svm_xp.kernels.formulas import Kernel
from svm_xp.kernels.rounding import NEGLIGIBLE_ENTRY

SAMPLE_ROWS = 64
MIN_NEGLIGIBLE_SHARE = 0.3  # Of the entries. Boxes find only a part of them.
MAX_ZEROS_PER_ENTRY = 5  # The tree needs the rows dense, which must not take far more memory than X.
LEAF_ROWS = 128


def skippable_share(kernel: Kernel, X: Any, rows: HostArray) -> float:
    """The share of a sample's entries that are negligible, or 0 if they are few or no loop could skip them."""
    if not (kernel.is_local and kernel.backend.fused_shape[0]) or len(rows) <= kernel.backend.costs.max_whole:
        return 0.0
    if sp.issparse(X) and X.shape[0] * X.shape[1] > MAX_ZEROS_PER_ENTRY * X.nnz:
        return 0.0
    sample = kernel.embed(X, rows[:: max(1, len(rows) // SAMPLE_ROWS)], kernel.backend.xp.float32).points
    share = float(np.mean(kernel.entries(sample, sample) < NEGLIGIBLE_ENTRY)) if kernel.streams_quickly(sample) else 0.0
    return share if share >= MIN_NEGLIGIBLE_SHARE else 0.0


def order_by_place(X: Any, rows: HostArray) -> HostArray:
    """The order of `rows` along a k-d tree's leaves."""
    coordinates = X[rows].toarray() if sp.issparse(X) else X[rows]
    return KDTree(coordinates, LEAF_ROWS, balanced_tree=False).indices
