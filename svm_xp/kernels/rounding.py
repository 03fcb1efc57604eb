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

    def error(self, noise: Array, size: Array, walk: Array, pile: Array, net: Array) -> Array:
        """The modelled error of the sum at targets of this `noise` and `size`.

        Over the sources, `walk` is the Euclidean norm of `weights * noise`, `pile` the sum of `|weights| * size`,
        and `net` the absolute value of the sum of the weights.
        """
        return noise * (self.entry_eps * walk) + size * (self.sum_eps * pile + self.negligible * net)


def overflow_error() -> ValueError:
    return ValueError(
        "The kernel's values overflow: they, or their sums, are too large or not finite. Scale X (for "
        "example with StandardScaler), or lower gamma, degree or C."
    )
