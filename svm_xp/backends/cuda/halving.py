"""`Backend.halve_by_place` as one kernel, with a block for each part."""

from typing import Any

import cupy
import numpy as np
from cupyx import jit

from svm_xp.backends.cuda.collectives import add, largest_first, over_lanes
from svm_xp.backends.cuda.compiler import MAX_THREADS, quotient, rawkernel, thread_count, thread_index

LANES = 8  # So many threads share a row.
lane_sum, partition = over_lanes(add, LANES), largest_first(np.float32)


def halve_by_place(coordinates: Any, parts: Any, stride: int, start: Any) -> Any:
    (n_parts, length), width = parts.shape, coordinates.shape[1]
    along, order, out = cupy.empty(parts.shape, np.float32), cupy.empty_like(parts), cupy.empty_like(parts)
    scratch = cupy.empty((n_parts, 2 * width + len(start)), np.float32)
    rows = coordinates, coordinates.strides[0] // coordinates.itemsize, width
    sample = stride, len(start), cupy.ascontiguousarray(start)
    halve(n_parts, min(MAX_THREADS, -(-length // 32) * 32), *rows, parts, length, *sample, scratch, along, order, out)
    return out.reshape(-1, length // 2)


@rawkernel()
def halve(
    coordinates: Any,
    row_stride: Any,
    width: Any,
    parts: Any,
    length: Any,
    stride: Any,
    n_sampled: Any,
    start: Any,
    scratch: Any,
    alongs: Any,
    orders: Any,
    out: Any,
) -> None:
    first = np.int64(jit.blockIdx.x) * length
    part = parts + first
    along = alongs + first
    order = orders + first
    mean = scratch + jit.blockIdx.x * (2 * width + n_sampled)
    direction = mean + width
    weights = direction + width
    lane = thread_index() & (LANES - 1)
    n_groups = quotient(thread_count(), LANES)
    group = quotient(thread_index(), LANES)

    for s in range(thread_index(), n_sampled, jit.blockDim.x):
        weights[s] = start[s]
    jit.syncthreads()
    for is_last in range(2):  # A direction from the weights, then the places along it: of the sample, then of all.
        for base in range(0, width, n_groups):
            feature = min(base + group, width - 1)
            total = np.float32(0)
            weighted = np.float32(0)
            total_weight = np.float32(0)
            for s in range(lane, n_sampled, LANES):
                value = np.float32(coordinates[part[s * stride] * row_stride + feature])
                total += value
                weighted += weights[s] * value
                total_weight += weights[s]
            total = lane_sum(total) / np.float32(n_sampled)
            weighted = lane_sum(weighted - total * total_weight)
            if (lane == 0) & (base + group < width):
                mean[feature] = total
                direction[feature] = weighted
        jit.syncthreads()
        count = length if is_last else n_sampled
        for base in range(0, count, n_groups):
            t = min(base + group, count - 1)
            row = coordinates + part[t if is_last else t * stride] * row_stride
            total = np.float32(0)
            for feature in range(lane, width, LANES):
                total += (np.float32(row[feature]) - mean[feature]) * direction[feature]
            total = lane_sum(total)
            if (lane == 0) & (base + group < count):
                if is_last:
                    along[t] = -total
                else:
                    weights[t] = total
        jit.syncthreads()

    partition(along, length, length >> 1, order, length)
    for t in range(thread_index(), length, jit.blockDim.x):
        out[first + t] = part[order[t]]
