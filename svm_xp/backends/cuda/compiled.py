"""CuPy with the compiled primitives. Their modules import CuPy, so each is imported at its first use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

import numpy as np

from svm_xp.backends import costs
from svm_xp.backends.cuda.backend import CudaBackend
from svm_xp.backends.formula import Chosen, Gatherer
from svm_xp.backends.portable.backend import Array, HostArray, fusable
from svm_xp.backends.portable.smo import Blocks
from svm_xp.backends.sparse_rows import SparseRows

# Each round passes the same few indices and limits, and an upload costs as much as a launch.
KEPT_UPLOADS, MAX_KEPT_BYTES = 32, 2**19
TENSOR_CORES_FROM = 256  # In each dimension of a product. Splitting smaller ones costs more than it saves.
TENSOR_CORE_ERROR_WIDTH = 64  # Each so many features are taken to add one float32 eps to a product's error.

_kept_upload: ContextVar[Callable[..., Array] | None] = ContextVar("kept_upload", default=None)


@cache
def _module(name: str) -> Any:
    return import_module(f"svm_xp.backends.cuda.{name}")


class CompiledCudaBackend(CudaBackend):
    costs = costs.CUDA
    gatherer: Gatherer
    tiles_of_blocks = 8  # Hundreds of blocks run at once, and they have no temporaries.

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.gatherer = _module("entries").CudaGatherer(self._constant)
        # Only on data-centre cards (A100, H100, B200) is TF32 several times as quick as float32.
        capability = int(self.device.compute_capability)
        self.has_quick_tensor_cores = capability == 80 or 90 <= capability < 110

    @contextmanager
    def running(self, n_threads: int | None) -> Iterator[None]:
        outer = _kept_upload.set(lru_cache(KEPT_UPLOADS)(self._upload_bytes))  # For this call, which has one stream.
        try:
            with super().running(n_threads):
                yield
        finally:
            _kept_upload.reset(outer)

    def read(self, *arrays: Array) -> list[HostArray]:
        """Copies into pinned memory do not wait, so one wait serves them all."""
        cupy, pinned = self.cupy, import_module("cupyx").empty_pinned
        copies = [
            cupy.ascontiguousarray(a).get(out=pinned(a.shape, a.dtype), blocking=False)
            if isinstance(a, cupy.ndarray)
            else a
            for a in arrays
        ]
        cupy.cuda.get_current_stream().synchronize()
        return [np.array(copy) for copy in copies]

    def run_fusable(self, function: Callable[..., Any], arguments: Any, options: dict[str, Any]) -> Any:
        return _module("fusion").run(function, arguments, options, self._constant)

    def finite_flags(self, array: Array) -> Array:
        """CuPy takes seconds to compile `all`."""
        return _finite_rows(self, array)

    def top_k(self, scores: Array, k: int) -> Array:
        return _top_k(self, scores, k)

    def halve_by_place(self, coordinates: Array, parts: Array, stride: int, start: Array) -> Array:
        return _module("halving").halve_by_place(coordinates, parts, stride, start)

    def sparse_rows(self, matrix: Any, offsets: HostArray) -> SparseRows:
        matrix.sort_indices()
        on_device = tuple(map(self.array, (matrix.data, matrix.indices, matrix.indptr, offsets)))
        return super().sparse_rows(matrix, offsets)._replace(on_device=on_device)

    def product_into(self, left: Array, right: Array, out: Array) -> None:
        is_large = out.ndim == 2 and min(*out.shape, left.shape[1]) >= TENSOR_CORES_FROM
        if self.has_quick_tensor_cores and is_large and out.dtype == np.float32:
            operands = map(self.cupy.ascontiguousarray, (left, right))
            _module("tensor_cores").product_into(*operands, out, self.tile_entries)
        else:
            super().product_into(left, right, out)

    def product_error(self, width: float) -> float:
        """Tensor cores round each partial sum towards zero, so their errors add up."""
        return width / TENSOR_CORE_ERROR_WIDTH if self.has_quick_tensor_cores and width >= TENSOR_CORES_FROM else 1

    def add_weighted_rows(self, weights: Array, table: Array, rows: Array, out: Array) -> None:
        if not table.flags.c_contiguous:
            return super().add_weighted_rows(weights, table, rows, out)
        out += self.gatherer.sums(None, Chosen(table, None if rows is None else rows[None]), Chosen(table), weights)

    def smo(self, blocks: Blocks) -> tuple[Array, Array]:
        return _module("smo").smo(blocks)

    def _constant(self, array: HostArray) -> Array:
        """A host array on the device, where nothing may write to it."""
        upload = _kept_upload.get()
        if upload is None or array.nbytes > MAX_KEPT_BYTES:
            return self.array(array)
        return upload(array.tobytes(), array.dtype, array.shape)

    def _upload_bytes(self, content: bytes, dtype: Any, shape: tuple[int, ...]) -> Array:
        return self.array(np.frombuffer(content, dtype).reshape(shape))


@fusable
def _finite_rows(backend: Any, array: Array) -> Array:
    return backend.xp.all(backend.xp.isfinite(array), axis=1)


@fusable
def _top_k(backend: Any, scores: Array, k: int) -> Array:
    return backend.top_k(scores, k)
