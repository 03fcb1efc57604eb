"""Elementwise functions that run several times as fast as NumPy's."""

import math
from typing import Any

import numpy as np
import scipy.special
from llvmlite import ir
from numba.extending import intrinsic

from svm_xp.backends.numba.compiler import helper, like, loop
from svm_xp.backends.numba.vectors import NARROW_VECTOR_BYTES, load_narrow, scaled, store

LOG_2 = math.log(2)
# `(2**r - 1) / r` for `|r| <= 1/2`. In float32, interpolating at Chebyshev's points saves a term of the Taylor series.
_FITTED = np.polynomial.Chebyshev.interpolate(lambda r: LOG_2 * scipy.special.exprel(LOG_2 * r), 4, [-0.5, 0.5])
SERIES = {
    32: _FITTED.convert(kind=np.polynomial.Polynomial).coef.tolist(),
    64: [LOG_2**order / math.factorial(order) for order in range(1, 13)],
}
LOWEST = {32: -50 / LOG_2, 64: -600 / LOG_2}  # Results are cut off far below rounding, since subnormals are slow.


@intrinsic(prefer_literal=True)
def exp2(_: Any, vector: Any, to_zero: Any) -> Any:
    """`2**k * 2**r`, with `k` whole and `r` small enough for a short series. For arguments up to about 120.

    Without the constant `to_zero`, float32 results stop at about 1e-22, which is a tenth quicker than wiping them.
    """
    bits = vector.dtype.bitwidth
    wipes = to_zero.literal_value or bits == 64
    mantissa_bits = np.finfo(vector.dtype.name).nmant

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        x, whole_numbers = arguments[0], ir.VectorType(ir.IntType(bits), vector.lanes)

        def constant(value: float, kind: Any = x.type) -> Any:
            return kind([kind.element(value)] * vector.lanes)

        lowest = constant(LOWEST[bits])
        vanishes = builder.fcmp_ordered("<", x, lowest)
        if not wipes:
            x = builder.select(vanishes, lowest, x)
        # A float this large has no fraction, so adding it rounds and leaves k in the low bits.
        rounder = constant(1.5 * 2**mantissa_bits)
        rounded = builder.fadd(x, rounder)
        r, series = builder.fsub(x, builder.fsub(rounded, rounder)), constant(SERIES[bits][-1])
        for coefficient in [*SERIES[bits][-2::-1], 1.0]:
            series = builder.fadd(
                builder.fmul(series, r, flags=["contract"]), constant(coefficient), flags=["contract"]
            )
        exponent = builder.shl(builder.bitcast(rounded, whole_numbers), constant(mantissa_bits, whole_numbers))
        result = builder.bitcast(builder.add(builder.bitcast(series, whole_numbers), exponent), x.type)
        return builder.select(vanishes, constant(0.0), result) if wipes else result

    return vector(vector, to_zero), build


@helper
def unit_for(degree: int) -> float:
    """The factor for products that a negative `degree` sends to `exp2`, since powers of 2 are quicker than of e."""
    return 1 / LOG_2 if degree < 0 else 1.0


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
    width = NARROW_VECTOR_BYTES // values.itemsize
    whole = values.size // width * width
    rest = np.zeros(width, values.dtype)
    rest[: values.size - whole] = values[whole:]
    for run in values[:whole], rest:
        for start in range(0, run.size, width):
            store(run, start, exp2(scaled(1 / LOG_2, load_narrow(run, start)), True))
    values[whole:] = rest[: values.size - whole]


@loop
def power_in_place(values: Any, degree: int) -> None:
    squares = np.empty(1024, values.dtype)  # Runs this short stay in the fastest cache.
    for start in range(0, values.size, squares.size):
        raise_to(values[start : start + squares.size], degree, squares)


@loop
def tanimoto_in_place(tile: Any, left_offsets: Any, right_offsets: Any) -> None:
    tiny = np.finfo(tile.dtype).tiny
    for i in range(len(tile)):
        own_half, row = tiny - left_offsets[i], tile[i]
        for j in range(row.size):
            halves = own_half - right_offsets[j]
            row[j] = (halves + row[j]) / (halves - row[j])
