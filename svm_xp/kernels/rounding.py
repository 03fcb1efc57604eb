"""How far a weighted sum of kernel entries may be from its exact value. Fits and predictions share this model.

Each point has a `size` and a `noise` (see `Embedding`). The entries' own errors are independent, so they add up like
a random walk. The errors of adding them, and of leaving out negligible ones, can all have one sign.
"""

from typing import NamedTuple

import numpy as np

from svm_xp.backends import Array

FLOAT32_EPS = float(np.finfo(np.float32).eps)
# Float32 sums may leave out entries under this, which is about the rounding error of those that they keep.
NEGLIGIBLE_ENTRY = 2 * FLOAT32_EPS
SAFETY = 4.0  # An error bound is this many times the modelled error, or the worst one found.


class Rounding(NamedTuple):
    entry_eps: float
    sum_eps: float
    negligible: float

    def error(self, noise: Array, size: Array, noise_l2: Array, size_l1: Array, l1: Array) -> Array:
        """The modelled error of the sum at targets of this `noise` and `size`.

        Over the sources, `noise_l2` is the Euclidean norm of `weights * noise`, `size_l1` the sum of
        `|weights| * size`, and `l1` the sum of `|weights|`.
        """
        return noise * (self.entry_eps * noise_l2) + size * (self.sum_eps * size_l1) + self.negligible * l1


def overflow_error() -> ValueError:
    return ValueError(
        "The kernel's values overflow: they, or their sums, are too large or not finite. Scale X (for "
        "example with StandardScaler), or lower gamma, degree or C."
    )
