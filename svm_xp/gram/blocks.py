"""Build a batch of small Gram matrices, each on its own rows."""

import math

from svm_xp.backends import Array
from svm_xp.backends.formula import Chosen
from svm_xp.kernels.formulas import FeatureKernel, Kernel
from svm_xp.kernels.points import Points
from svm_xp.kernels.supplied import PrecomputedKernel
from svm_xp.runtime.spans import spans

LEAST_TILE_SIDE = 256  # Each tile copies its points, which a thinner one does not repay.


def build_blocks(kernel: Kernel, points: Points, left: Array, right: Array) -> Array:
    """`K[left[p], right[p]]` for each row `p` of two tables of indices, which may be one object."""
    backend = kernel.backend
    (count, height), width = left.shape, right.shape[1]
    out = backend.empty((count, height, width), points.dtype)
    if backend.gatherer and isinstance(kernel, FeatureKernel):
        sides = Chosen(points.packed, left), Chosen(points.packed, right)
        backend.gatherer.entries_into(kernel.formula(points, points), *sides, out)
        return out
    # Stacked points are copies, and wide ones can outweigh their entries.
    per_block = (height + width) * kernel.stacked_width + height * width

    def fill_stack(part: slice) -> None:
        stack = points.take(left[part, :])
        kernel.fill(stack, stack if right is left else points.take(right[part, :]), out[part, ...])

    def fill_row_tile(task: tuple[int, slice]) -> None:
        block, rows = task
        kernel.fill(points.take(left[block, rows]), points.take(right[block, :]), out[block, rows, :])

    def fill_mirrored(task: tuple[int, slice, slice]) -> None:
        block, rows, columns = task
        own = points.take(left[block, rows])
        tile = kernel.entries(own, own if columns == rows else points.take(left[block, columns]))
        out[block, rows, columns] = tile
        if columns != rows:
            out[block, columns, rows] = tile.T

    worth_sharing = height * width * kernel.entry_nanoseconds > 2 * backend.costs.least_work
    threads_each = -(-backend.n_threads // count) if worth_sharing else 1
    # Of a mirrored tile.
    side = min(max(height // math.isqrt(8 * threads_each) + 1, LEAST_TILE_SIDE), math.isqrt(backend.tile_entries))
    mirrors = kernel.is_expensive and not isinstance(kernel, PrecomputedKernel)  # Its entries are copies anyway.
    # Threads queue for the GIL after every call, so a block of cheap entries is cut only if it is far too large.
    uncut = backend.tile_entries * (1 if mirrors else 2)
    if kernel.stacked_width and per_block <= uncut and threads_each == 1:
        backend.map(fill_stack, spans(count, backend.tile_entries // 2 // per_block))
    elif right is left and mirrors and (kernel.stacked_width or side < height):
        row_tiles = spans(height, side)
        tiles = [(rows, columns) for rows in row_tiles for columns in row_tiles if columns.start <= rows.start]
        tiles.sort(key=lambda tile: tile[0] == tile[1])  # The cheap ones last, to even out the threads.
        backend.map(fill_mirrored, [(block, *tile) for tile in tiles for block in range(count)])
    else:
        row_tiles = spans(height, backend.tile_entries // width, threads_each)
        backend.map(fill_row_tile, [(block, rows) for block in range(count) for rows in row_tiles])
    return out
