"""A run of numbers that stays in registers across a loop, which LLVM does not arrange by itself.

LLVM splits it over whichever vector registers the processor has.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

VECTOR_BYTES = 256  # Eight AVX2 registers: enough independent sums to keep the processor busy.
# For a loop that has two vectors in flight: four registers each.
NARROW_VECTOR_BYTES = 256 if binding.get_host_cpu_features().get("avx512f") else 128
# The modelled cost of a bit in `add_shared_bits`. Only some processors count the bits of a whole vector at once.
BIT_NANOSECONDS = 0.001 if binding.get_host_cpu_features().get("avx512vpopcntdq") else 0.003


class Vector(types.Type):
    def __init__(self, dtype: Any, n_bytes: int) -> None:
        self.dtype, self.lanes = dtype, n_bytes * 8 // dtype.bitwidth
        super().__init__(f"Vector({dtype}, {self.lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager[vector.dtype].get_value_type(), vector.lanes))


@numba.njit
def aligned_zeros(size: int, like: Any) -> Any:
    """A vector that straddles two cache lines takes twice as long to load."""
    spare = np.zeros(size + 64, like.dtype)
    skipped = (64 - np.int64(spare.ctypes.data) % 64) // like.itemsize
    return spare[skipped : skipped + size]


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


def _loader(n_bytes: int) -> Any:
    @intrinsic
    def load(_: Any, array: Any, index: Any) -> Any:
        """The vector that starts at the flat `index` of a contiguous array."""

        def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointer = context.get_value_type(signature.return_type).as_pointer()
            return builder.load(builder.bitcast(_address(context, builder, array, *arguments), pointer), align=4)

        return Vector(array.dtype, n_bytes)(array, types.intp), build

    return load


load, load_narrow = _loader(VECTOR_BYTES), _loader(NARROW_VECTOR_BYTES)


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, array, *arguments[:2])
        builder.store(arguments[2], builder.bitcast(address, arguments[2].type.as_pointer()), align=4)

    return types.void(array, types.intp, vector), build


def _in_each_lane(builder: Any, value: Any, vector: Any) -> Any:
    blank, index = ir.Constant(vector.type, ir.Undefined), ir.IntType(32)
    first = builder.insert_element(blank, value, index(0))
    return builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(index, vector.type.count), None))


def _times(builder: Any, weight: Any, vector: Any) -> Any:
    return builder.fmul(_in_each_lane(builder, weight, vector), vector, flags=["contract"])


@intrinsic
def scaled(_: Any, weight: Any, vector: Any) -> Any:
    return vector(vector.dtype, vector), lambda context, builder, signature, arguments: _times(builder, *arguments)


@intrinsic
def add_scaled(_: Any, total: Any, weight: Any, vector: Any) -> Any:
    """`total + weight * vector`."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fadd(arguments[0], _times(builder, *arguments[1:]), flags=["contract"])

    return total(total, total.dtype, vector), build


@intrinsic
def add_shares(_: Any, total: Any, weight: Any, rest: Any, vector: Any) -> Any:
    """`total + weight * vector / (vector + rest)`."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total, weight, rest, vector = arguments
        shares = builder.fdiv(vector, builder.fadd(vector, _in_each_lane(builder, rest, vector)))
        return builder.fadd(total, _times(builder, weight, shares), flags=["contract"])

    return total(total, total.dtype, total.dtype, vector), build


@intrinsic
def add_shared_bits(_: Any, total: Any, word: Any, vector: Any) -> Any:
    """`total` plus the number of bits in `word & vector`."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        totals, words = arguments[0], _in_each_lane(builder, *arguments[1:])
        name = f"llvm.ctpop.v{total.lanes}i{total.dtype.bitwidth}"
        count = cgutils.get_or_insert_function(builder.module, ir.FunctionType(totals.type, [totals.type]), name)
        return builder.add(totals, builder.call(count, [builder.and_(words, arguments[2])]))

    return total(total, total.dtype, vector), build
