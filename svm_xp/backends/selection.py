"""Choose the backend for an array and a `device` parameter."""

import os
import sys
from contextlib import suppress
from functools import cache
from typing import Any

import array_api_compat as compat
import numpy as np

from svm_xp.backends.cpu import CpuBackend
from svm_xp.backends.cuda.backend import CudaBackend, NoGpuError, cuda_device
from svm_xp.backends.cuda.compiled import CompiledCudaBackend
from svm_xp.backends.numba.backend import CompiledCpuBackend
from svm_xp.backends.portable.backend import Backend
from svm_xp.backends.pytorch import CupyOnTensorsBackend, TorchBackend


def is_device_array(data: Any) -> bool:
    """Whether `data` is an array of a library other than NumPy that we can compute in.

    JAX and Dask arrays cannot be written to, so they count as host data, like lists.
    """
    return (
        not isinstance(data, (np.ndarray, np.generic))
        and compat.is_array_api_obj(data)
        and not compat.is_lazy_array(data)
    )


def backend_of(data: Any) -> Backend:
    """The backend of the library and device that hold `data`. Results go back there."""
    if type(data).__module__.startswith("cupyx.scipy.sparse"):
        data = data.data
    if not is_device_array(data):
        return _cpu(_compiled())
    if compat.is_cupy_array(data):
        return _cuda(data.device.id, _compiled())
    return _portable(compat.array_namespace(data), compat.device(data))


def select_backend(home: Backend, device: str | None) -> Backend:
    """The backend that computes on data from `home`: its own, unless `device` names another."""
    # NumPy or CuPy can view a tensor's memory, and then the compiled primitives apply.
    tensors_on = str(home.device) if isinstance(home, TorchBackend) and _compiled() else ""
    if (device or tensors_on) == "cpu":
        return _cpu(_compiled())
    if device is not None:
        index = cuda_device(device)
        return _cupy_on_tensors(index) if tensors_on == f"cuda:{index}" else _cuda(index, _compiled())
    if tensors_on.startswith("cuda"):
        with suppress(NoGpuError):
            return _cupy_on_tensors(cuda_device(tensors_on))
    return home


def holder_of_queries(home: Backend, backend: Backend) -> Backend:
    """Where the rows to predict are kept. A GPU fetches other libraries' a tile at a time, since all may not fit."""
    return home if isinstance(backend, CudaBackend) and not isinstance(home, CudaBackend) else backend


def without_compiler(backend: Backend) -> Backend:
    """NumPy alone in place of Numba, which takes half a second and 100 MB to load."""
    return _cpu(False) if isinstance(backend, CompiledCpuBackend) else backend


def _compiled() -> bool:
    return os.environ.get("SVM_XP_COMPILED") != "0"


@cache
def _cpu(compiled: bool) -> Backend:
    return CompiledCpuBackend() if compiled and not _numba_is_disabled() else CpuBackend()


def _numba_is_disabled() -> bool:
    """As for coverage or debugging. The loops use Numba's intrinsics, so they cannot run as plain Python."""
    if "numba" in sys.modules:
        return bool(sys.modules["numba"].config.DISABLE_JIT)
    return os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0")


@cache
def _cuda(index: int, compiled: bool) -> Backend:
    return CompiledCudaBackend(index) if compiled else CudaBackend(index)


@cache
def _portable(xp: Any, device: Any) -> Backend:
    return TorchBackend(xp, device) if compat.is_torch_namespace(xp) else Backend(xp, device)


_cupy_on_tensors = cache(CupyOnTensorsBackend)
