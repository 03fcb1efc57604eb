"""Float32 matrix products on tensor cores, which round their inputs to the 11 bits of TF32.

Each number is split into a high part of 11 bits and the rest. One product three times as wide then adds
`low * high + high * low + high * high`, and leaves out only `low * low`, which is under float32's own rounding.
"""

from typing import Any

import cupy
import numpy as np
from cupy.cuda import cublas, runtime
from cupyx import jit

from svm_xp.backends.cuda.compiler import bits_of_float32, float32_of_bits, rawkernel, thread_index
from svm_xp.runtime.spans import spans

DROPPED_BITS = 13
ALIGNMENT = 8  # In columns. cuBLAS has its quickest kernels only for aligned rows.


def product_into(left: Any, right: Any, out: Any, max_entries: int) -> None:
    """`out = left @ right.T`, all contiguous, with at most about `max_entries` numbers of each side split at a time."""
    width = -(-left.shape[1] // ALIGNMENT) * ALIGNMENT
    one, zero, handle = np.ones(1, np.float32), np.zeros(1, np.float32), cupy.cuda.device.get_cublas_handle()
    height = max(ALIGNMENT, max_entries // (3 * width) // ALIGNMENT * ALIGNMENT)
    for rows in spans(len(left), height):
        own = _split(left[rows], width, low_place=0)
        for first in range(0, len(right), height):
            other = _split(right[first : first + height], width, low_place=1)
            # cuBLAS counts by columns, so it is asked for the transpose.
            cublas.gemmEx(
                *(handle, cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N, len(other), len(own), 3 * width, one.ctypes.data),
                *(other.data.ptr, runtime.CUDA_R_32F, 3 * width, own.data.ptr, runtime.CUDA_R_32F, 3 * width),
                *(zero.ctypes.data, out[rows, first:].data.ptr, runtime.CUDA_R_32F, out.shape[1]),
                *(cublas.CUBLAS_COMPUTE_32F_FAST_TF32, cublas.CUBLAS_GEMM_DEFAULT),
            )


def _split(matrix: Any, width: int, low_place: int) -> Any:
    parts = cupy.empty((len(matrix), 3 * width), np.float32)
    split(len(matrix), 128, matrix, matrix.shape[1], width, low_place, parts)
    return parts


@rawkernel()
def split(matrix: Any, n_columns: Any, width: Any, low_place: Any, parts: Any) -> None:
    """The small terms come first, since tensor cores round each partial sum towards zero."""
    row = np.int64(jit.blockIdx.x)
    for column in range(thread_index(), width, jit.blockDim.x):
        value = matrix[row * n_columns + column] if column < n_columns else np.float32(0)
        high = float32_of_bits((bits_of_float32(value) + (1 << (DROPPED_BITS - 1))) & -(1 << DROPPED_BITS))
        for place in jit.range(3, unroll=True):
            parts[(3 * row + place) * width + column] = value - high if place == low_place else high
