"""A stand-in for PyTorch's CUDA build, for the simulated device, on which that cannot run.

Its tensors compute on the CPU, but name a GPU as their device, and export device memory through DLPack.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import cupy
import torch
from torch.overrides import TorchFunctionMode

DEVICE = torch.device("cuda", 0)


class CudaTensor(torch.Tensor):
    @property
    def device(self):
        return DEVICE

    def cpu(self):
        return self.as_subclass(torch.Tensor)

    def numpy(self, *, force=False):
        assert force, "PyTorch does not view a GPU's memory as NumPy"
        return self.cpu().numpy(force=True)

    def __array__(self, *_, **__):
        return self.numpy()

    def __dlpack_device__(self):
        return 2, DEVICE.index

    def __dlpack__(self, **options):
        return cupy.asarray(self.cpu().numpy()).__dlpack__(**options)


class PlaceOnCuda(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not str(kwargs.get("device")).startswith("cuda"):
            return function(*args, **kwargs)
        return function(*args, **kwargs | {"device": "cpu"}).as_subclass(CudaTensor)


class Stream:
    def __init__(self):
        self.own = cupy.cuda.Stream(non_blocking=True)
        self.cuda_stream = self.own.ptr

    def __cuda_stream__(self):
        return 0, self.cuda_stream


@contextmanager
def stand_in():
    streams = [SimpleNamespace(cuda_stream=0, __cuda_stream__=lambda: (0, 0))]

    @contextmanager
    def use_stream(stream):
        streams.append(stream)
        yield
        streams.pop()

    functions = {
        "Stream": Stream,
        "stream": use_stream,
        "current_stream": lambda _: streams[-1],
        "device": nullcontext,
        "mem_get_info": lambda _: cupy.cuda.runtime.memGetInfo(),
        "memory_reserved": lambda _: 0,
        "memory_allocated": lambda _: 0,
    }
    with mock.patch.multiple(torch.cuda, **functions), PlaceOnCuda():
        yield
