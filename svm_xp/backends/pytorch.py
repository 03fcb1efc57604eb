"""PyTorch tensors: in portable code on any device, and on a GPU as CuPy's views of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import array_api_compat as compat

from svm_xp.backends.cuda.compiled import CompiledCudaBackend
from svm_xp.backends.portable.backend import Array, Backend, DType, plain_tensor


class TorchBackend(Backend):
    def __init__(self, xp: Any, device: Any) -> None:
        super().__init__(xp, device)
        self.torch = import_module("torch")
        self.has_own_memory = device.type in ("cuda", "xpu")

    @contextmanager
    def running(self, n_threads: int | None) -> Iterator[None]:
        # A caller's autocast would round float32 products to 16 bits.
        with super().running(n_threads), self.torch.autocast(self.device.type, enabled=False):
            yield

    def free_bytes(self) -> int:
        if not self.has_own_memory:
            return super().free_bytes()
        module, device = getattr(self.torch, self.device.type), self.device
        unused = module.memory_reserved(device) - module.memory_allocated(device)  # In PyTorch's own pool.
        return int(module.mem_get_info(device)[0] + unused)

    def array(self, values: Array, dtype: DType = None) -> Array:
        return super().array(plain_tensor(values) if compat.is_torch_array(values) else values, dtype)


class CupyOnTensorsBackend(CompiledCudaBackend):
    """It works on PyTorch's current stream, so neither library can overtake the other."""

    @contextmanager
    def running(self, n_threads: int | None) -> Iterator[None]:
        cuda, index = import_module("torch").cuda, self.device.id
        with (
            cuda.device(index),
            self.cupy.cuda.Device(index),
            self.cupy.cuda.Stream.from_external(cuda.current_stream(index)) as stream,
        ):
            try:
                with super().running(n_threads):
                    yield
            finally:  # PyTorch cannot use what stays in CuPy's pool. By now no kept upload pins a block of it.
                self.cupy.get_default_memory_pool().free_all_blocks(stream)

    def array(self, values: Array, dtype: DType = None) -> Array:
        if compat.is_torch_array(values) and str(values.device) == f"cuda:{self.device.id}":
            values = self.cupy.from_dlpack(plain_tensor(values))
        return super().array(values, dtype)
