"""Dot products of rows of 16-bit integers. A processor does twice as many of those as of float32 in one instruction.

Both sides are read along their rows, so neither is rearranged. LLVM finds that instruction only in vector code of one
form, so a small tile of products is written out in its own terms.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from svm_xp.backends.numba.compiler import loop

# The 32-bit sums in a vector. Each takes two neighbouring features at a time. With 0, integers are not quicker.
_FEATURES = binding.get_host_cpu_features()
LANES = 16 if _FEATURES.get("avx512bw") else 8 if _FEATURES.get("avx2") else 0
COLUMNS = 4
ROWS = LANES // COLUMNS  # So the tile's products fill one vector.
# So much of the left side stays in the second-level cache, and so much of the right side in the first.
LEFT_BYTES, RIGHT_BYTES = 2**18, 2**14


@intrinsic
def _store_tile(_: Any, left: Any, right: Any, out: Any, row: Any, column: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        left, right, out = (context.make_array(signature.args[i])(context, builder, arguments[i]) for i in range(3))
        row, column = arguments[3:]
        pairs, products = (ir.VectorType(ir.IntType(bits), 2 * LANES) for bits in (16, 32))
        sums = ir.VectorType(ir.IntType(32), LANES)

        def address(array: Any, row: Any, offset: int, column: Any, kind: Any) -> Any:
            start = builder.mul(builder.add(row, row.type(offset)), builder.extract_value(array.shape, 1))
            return builder.bitcast(builder.gep(array.data, [builder.add(start, column)]), kind.as_pointer())

        def lanes_of(first: Any, second: Any, lanes: range) -> Any:
            return builder.shuffle_vector(
                first, second, ir.Constant(ir.VectorType(sums.element, len(lanes)), list(lanes))
            )

        def evens_and_odds(first: Any, second: Any) -> list[Any]:
            return [lanes_of(first, second, range(start, 2 * LANES, 2)) for start in (0, 1)]

        totals = [cgutils.alloca_once_value(builder, sums(None)) for _ in range(LANES)]
        width = builder.extract_value(left.shape, 1)
        with cgutils.for_range_slice(builder, width.type(0), width, width.type(2 * LANES)) as (feature, _):
            rows, columns = (
                [
                    builder.sext(builder.load(address(array, first, i, feature, pairs), align=2), products)
                    for i in range(n)
                ]
                for array, first, n in ((left, row, ROWS), (right, column, COLUMNS))
            )
            for total, product in zip(totals, (builder.mul(a, b) for a in rows for b in columns), strict=True):
                builder.store(builder.add(builder.load(total), builder.add(*evens_and_odds(product, product))), total)

        # As floats, whose sums cannot overflow, neighbouring lanes are added until each vector has become one lane.
        vectors = [builder.sitofp(builder.load(total), ir.VectorType(ir.FloatType(), LANES)) for total in totals]
        while len(vectors) > 1:
            vectors = [builder.fadd(*evens_and_odds(a, b)) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
        for i in range(ROWS):
            own = lanes_of(vectors[0], vectors[0], range(i * COLUMNS, (i + 1) * COLUMNS))
            builder.store(own, address(out, row, i, column, own.type), align=4)

    return types.void(left, right, out, types.intp, types.intp), build


@loop
def integer_products_into(left: Any, left_terms: Any, right: Any, right_terms: Any, out: Any) -> None:
    """Each side has at least `COLUMNS` rows. Tiles at the edges overlap their neighbours."""
    height, width = out.shape
    strip_bytes = COLUMNS * left.shape[1] * left.itemsize
    n_rows, n_columns = COLUMNS * max(1, LEFT_BYTES // strip_bytes), COLUMNS * max(1, RIGHT_BYTES // strip_bytes)
    for top in range(0, height, n_rows):
        for first in range(0, width, n_columns):
            for row in range(top, min(top + n_rows, height), ROWS):
                for column in range(first, min(first + n_columns, width), COLUMNS):
                    _store_tile(left, right, out, min(row, height - ROWS), min(column, width - COLUMNS))
    steps, offsets = right_terms[:, 0].copy(), right_terms[:, 1].copy()
    for i in range(height):
        step, offset, products = left_terms[i, 0], left_terms[i, 1], out[i]
        for j in range(width):
            products[j] = products[j] * (step * steps[j]) + (offset + offsets[j])
