"""Wide dense points rounded to 16-bit integers, whose products are two to four times as quick as float32's.

They err some forty times as much. That is stated in their `eps`, so the usual check in float64 covers it.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from svm_xp.backends import Backend, HostArray
from svm_xp.backends.formula import Distance

LARGEST_INTEGER = 2**15 - 2
LARGEST_NORM = 46_000  # Of the features that one 32-bit sum takes, so that it cannot overflow.
ROUNDING_ERROR = (2 / 6) ** 0.5  # The typical error of a product, in steps of each side and norms of the other.
PADDED_TO = 32  # Features.


@dataclass(frozen=True, slots=True)
class RoundedPoints:
    """A row's coordinates are its integers times its own step."""

    backend: Backend
    integers: HostArray  # (rows, padded features), or a stack of such
    terms: HostArray  # (rows, 2): the step and the offset.
    reach: float
    eps: float

    dtype = np.dtype(np.float32)

    def __len__(self) -> int:
        return self.integers.shape[-2]

    def take(self, rows: HostArray) -> "RoundedPoints":
        return replace(self, integers=self.integers.take(rows, axis=0), terms=self.terms.take(rows, axis=0))

    def span(self, part: slice) -> "RoundedPoints":
        return replace(self, integers=self.integers[part], terms=self.terms[part])

    def products_into(self, other: "RoundedPoints", out: HostArray) -> None:
        for block in np.ndindex(out.shape[:-2]):
            sides = self.integers[block], self.terms[block], other.integers[block], other.terms[block]
            self.backend.integer_products_into(*sides, out[block])

    def distances_into(self, other: "RoundedPoints", distance: Distance, out: HostArray) -> None:
        self.backend.distances_into(self.dense_coordinates(), other.dense_coordinates(), distance, out)

    def dense_coordinates(self) -> HostArray:
        return self.integers * self.terms[:, :1]


def empty_rounded(n_rows: int, n_features: int) -> tuple[HostArray, HostArray]:
    """Room for `integers` and `terms`. Rows start on a cache line, or each load would straddle two."""
    width = -(-n_features // PADDED_TO) * PADDED_TO
    spare = np.empty(n_rows * width + PADDED_TO, np.int16)
    start = -spare.ctypes.data % 64 // 2
    return spare[start : start + n_rows * width].reshape(n_rows, width), np.empty((n_rows, 2), np.float32)


def round_into(shifted: HostArray, scale: float, n_lanes: int, integers: HostArray) -> tuple[Any, Any]:
    """Return each row's step, and its squared norm once rounded. Pairs of features go to the lanes in turn."""
    padded = np.zeros(integers.shape, np.float32)
    np.multiply(shifted, scale, out=padded[:, : shifted.shape[1]], casting="same_kind")
    by_lane = padded.reshape(len(padded), -1, 2 * n_lanes)
    squares = np.einsum("rsl,rsl->rl", by_lane, by_lane)
    largest_norm = np.sqrt((squares[:, ::2] + squares[:, 1::2]).max(axis=1))
    largest = np.maximum(padded.max(axis=1), -padded.min(axis=1))
    steps = np.maximum(np.maximum(largest_norm / LARGEST_NORM, largest / LARGEST_INTEGER), 1e-18)
    padded *= 1 / steps[:, None]
    # Each feature rounds up from its own threshold. Otherwise equal values would err alike, and their errors add up.
    padded += _dither(integers.shape[1])
    integers[...] = np.floor(padded, out=padded)
    return steps, np.vecdot(padded, padded) * steps.astype(np.float64) ** 2


@lru_cache(8)
def _dither(width: int) -> HostArray:
    return np.random.default_rng(0).random(width, np.float32)
