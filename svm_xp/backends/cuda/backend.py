"""CuPy on one GPU, in its own array calls. `compiled` adds this package's kernels."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from typing import Any

import array_api_compat as compat
import numpy as np

from svm_xp.backends import costs
from svm_xp.backends.portable.backend import Array, AssigningBackend, DType, to_host

# The largest is so large that launching a kernel costs little beside running it.
MIN_TILE_ENTRIES, MAX_TILE_ENTRIES = 2**17, 2**26
# A float64 tile takes at most this share of the free memory, since several temporaries of its size go with it.
TILE_SHARE = 1 / 32

_tile_entries = ContextVar("tile_entries", default=MAX_TILE_ENTRIES)


class NoGpuError(RuntimeError):
    """A GPU was asked for, and there is none to use."""


def cuda_device(name: str) -> int:
    """The index of the GPU called "cuda" (CuPy's current one) or "cuda:N"."""
    try:
        runtime = import_module("cupy").cuda.runtime
        count = runtime.getDeviceCount()
        index = int(name.partition(":")[2] or runtime.getDevice())
    except (ImportError, RuntimeError) as error:
        raise NoGpuError(
            f"device={name!r} needs CuPy and an NVIDIA GPU ({error}). On a machine with one, run "
            "`pip install 'cupy-cuda13x[ctk]'` (cupy-cuda12x for CUDA 12), or install svm_xp's extra "
            "cuda13 or cuda12. Use device=None to compute on the CPU."
        ) from error
    if index >= count:
        raise NoGpuError(f"device={name!r} does not exist: this machine has {count} GPU(s), from 'cuda:0'.")
    return index


class CudaBackend(AssigningBackend):
    """All work goes to CuPy's current stream."""

    costs = costs.CUPY
    has_own_memory = True

    def __init__(self, index: int) -> None:
        self.cupy = import_module("cupy")
        super().__init__(import_module("array_api_compat.cupy"), self.cupy.cuda.Device(index))

    @contextmanager
    def running(self, n_threads: int | None) -> Iterator[None]:
        # A Device object remembers the device to go back to, so threads must not share one.
        with np.errstate(all="ignore"), self.cupy.cuda.Device(self.device.id):
            tile = 2 ** int(math.log2(max(TILE_SHARE * self.free_bytes() / 8, MIN_TILE_ENTRIES)))
            outer = _tile_entries.set(min(tile, MAX_TILE_ENTRIES))
            try:
                yield
            except self.cupy.cuda.memory.OutOfMemoryError as error:
                error.add_note(
                    f"cuda:{self.device.id} has too little free memory for the data and the model themselves. Free "
                    "some, raise CUPY_GPU_MEMORY_LIMIT if it is set, or use device='cpu'."
                )
                raise
            finally:
                _tile_entries.reset(outer)

    @property
    def tile_entries(self) -> int:
        return _tile_entries.get()

    def free_bytes(self) -> int:
        pool = self.cupy.get_default_memory_pool()
        with self.cupy.cuda.Device(self.device.id) as device:
            free, limit = device.mem_info[0] + pool.free_bytes(), pool.get_limit()
            return int(max(0, min(free, limit - pool.used_bytes())) if limit else free)

    def array(self, values: Array, dtype: DType = None) -> Array:
        with self.cupy.cuda.Device(self.device.id):
            return self.cupy.asarray(values if compat.is_cupy_array(values) else to_host(values), dtype=dtype)

    def take(self, array: Array, rows: Array) -> Array:
        """Of an array that is elsewhere, only these rows come to the device."""
        return array[self.array(rows)] if compat.is_cupy_array(array) else self.array(array[to_host(rows)])

    def pick(self, matrix: Array, rows: Array, columns: Array) -> Array:
        if compat.is_cupy_array(matrix):
            return matrix[rows, columns]
        return self.array(matrix[to_host(rows), to_host(columns)])

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return self.cupy.empty(shape, dtype)

    def zeros(self, shape: tuple[int, ...]) -> Array:
        return self.cupy.zeros(shape)

    def each_row(self, array: Array) -> Array:
        return self.cupy.arange(array.shape[0])[:, None]

    def densify(self, matrix: Any, dtype: DType) -> Array:
        entries = matrix.tocoo()  # Only the non-zeros cross the bus.
        places = self.array(entries.row), self.array(entries.col)
        return self.put(self.cupy.zeros(matrix.shape, dtype), *places, self.array(entries.data, dtype))

    def sparse_matrix(self, matrix: Any) -> Any:
        with self.cupy.cuda.Device(self.device.id):
            return import_module("cupyx.scipy.sparse").csr_matrix(matrix)
