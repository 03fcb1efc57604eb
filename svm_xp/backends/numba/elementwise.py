"""Elementwise functions that run several times as fast as NumPy's."""

import math
from typing import Any

import numpy as np

from svm_xp.backends.numba.compiler import bits_of, float_of, helper, like, loop

TAYLOR = tuple(1 / math.factorial(order) for order in range(13))
LOG_2 = math.log(2)


@helper
def _exp(x: Any, order: int, mantissa_bits: int, lowest: float) -> Any:
    """`2**k * exp(r)`, with `k` whole and `r` small enough for a short Taylor series."""
    # A float this large has no fraction, so adding it rounds and leaves k in the low bits.
    rounder = like(1.5 * (1 << mantissa_bits), x)
    rounded = x * like(1 / LOG_2, x) + rounder
    r = x - (rounded - rounder) * like(LOG_2, x)
    series = like(TAYLOR[order], x)
    for term in range(order - 1, -1, -1):
        series = series * r + like(TAYLOR[term], x)
    k = bits_of(rounded)
    result = series * float_of(like((k << mantissa_bits) + bits_of(like(1, x)), k))
    return like(0, x) if x < like(lowest, x) else result


@helper
def exp_of(values: Any) -> None:
    """For arguments up to about 80. Results far below rounding become 0: subnormals are slow."""
    if values.itemsize == 4:
        for index in range(values.size):
            values[index] = _exp(np.float32(values[index]), 6, 23, -50.0)
    else:
        for index in range(values.size):
            values[index] = _exp(np.float64(values[index]), 12, 52, -600.0)


@helper
def raise_to(values: Any, degree: int, squares: Any) -> None:
    """By repeated squaring. `squares` is room for as many values."""
    for index in range(values.size):
        squares[index] = values[index]
        values[index] = values[index] if degree & 1 else like(1, values[index])
    rest = degree >> 1
    while rest:
        for index in range(values.size):
            squares[index] *= squares[index]
            if rest & 1:
                values[index] *= squares[index]
        rest >>= 1


@loop
def exp_in_place(values: Any) -> None:
    exp_of(values)


@loop
def power_in_place(values: Any, degree: int) -> None:
    squares = np.empty(1024, values.dtype)  # Runs this short stay in the fastest cache.
    for start in range(0, values.size, squares.size):
        raise_to(values[start : start + squares.size], degree, squares)
