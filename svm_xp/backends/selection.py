"""Choose the backend for an array and a `device` parameter."""

import os
from functools import cache
from typing import Any

import array_api_compat as compat
import numpy as np

from svm_xp.backends.cpu import CompiledCpuBackend, CpuBackend
from svm_xp.backends.cuda import CompiledCudaBackend, CudaBackend, cuda_device
from svm_xp.backends.portable import Backend


def is_device_array(data: Any) -> bool:
    """Whether `data` is an array of a library other than NumPy that we can compute in."""
    return (
        not isinstance(data, np.ndarray | np.generic)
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
    if device is not None:
        return _cpu(_compiled()) if device == "cpu" else _cuda(cuda_device(device), _compiled())
    if _compiled() and compat.is_torch_namespace(home.xp) and home.device.type == "cpu":
        return _cpu(True)  # NumPy views the tensor's memory, so the compiled primitives apply.
    return home


def _compiled() -> bool:
    return os.environ.get("SVM_XP_COMPILED") != "0"


@cache
def _cpu(compiled: bool) -> Backend:
    return CompiledCpuBackend() if compiled else CpuBackend()


@cache
def _cuda(index: int, compiled: bool) -> Backend:
    return CompiledCudaBackend(index) if compiled else CudaBackend(index)


_portable = cache(Backend)
