"""How the kernels are compiled and launched. This is the one module that reaches into `cupyx.jit`'s internals.

`cupyx.jit` translates each kernel. Its own launcher adds headers that take longer to compile than the kernels do, and
spends more time on a launch than the device does. So arrays pass as bare pointers here, and must be contiguous,
and there are no tuples.

In `cupyx.jit` a variable keeps the type of its first value, a float literal is float32, and `~` is not a logical not.
Integers are compared as int64, and a loop is unrolled only if its step is constant or unsigned.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cupy
import numpy as np
from cupyx import jit
from cupyx.jit import _compile, _cuda_types
from cupyx.jit._internal_types import BuiltinFunc, Data

WARP, MAX_THREADS = 32, 1024
ALL_LANES = 0xFFFFFFFF


def rawkernel_helper(function: Callable[..., Any]) -> Any:
    """A function that kernels call."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # CuPy calls the interface experimental.
        return jit.rawkernel(device=True)(function)


class Kernel:
    """Called as `kernel(n_blocks, n_threads, *arguments)`. A Python int arrives as int64, and a float as float64."""

    def __init__(self, function: Callable[..., None], max_threads: int, options: tuple[str, ...] = ()) -> None:
        self.function, self.max_threads, self.options = function, max_threads, ("--std=c++17", *options)
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, n_blocks: int, n_threads: int, *arguments: Any) -> None:
        key = tuple([getattr(argument, "dtype", type(argument)) for argument in arguments])
        if key not in self._compiled:
            self._compiled[key] = cupy.RawKernel(self.source(arguments), self.function.__name__, self.options)
        if n_blocks:
            self._compiled[key]((n_blocks,), (n_threads,), arguments)

    def source(self, arguments: Sequence[Any]) -> str:
        scalars = [_cuda_types.Scalar(getattr(argument, "dtype", type(argument))) for argument in arguments]
        types = [_cuda_types.Ptr(t) if getattr(a, "ndim", 0) else t for t, a in zip(scalars, arguments, strict=True)]
        # A block has 65,536 registers. Without a bound, some compilers take more on some cards, and the launch fails.
        attributes = ['extern "C"', "__global__", f"__launch_bounds__({self.max_threads})"]
        code = _compile.transpile(self.function, attributes, "cuda", types, _cuda_types.void).code
        return code.replace("cupy/float16.cuh", "cupy/math_constants.h")


def rawkernel(max_threads: int = MAX_THREADS, options: tuple[str, ...] = ()) -> Callable[..., Kernel]:
    return partial(Kernel, max_threads=max_threads, options=options)


def compute_capability() -> int:
    return int(cupy.cuda.Device().compute_capability)


class _Intrinsic(BuiltinFunc):
    """One of CUDA's built-in functions that `cupyx.jit` does not offer."""

    def __init__(self, template: str, result: Any) -> None:
        self.template, self.result = template, _cuda_types.Scalar(result)

    def call(self, env: Any, *arguments: Any) -> Any:
        return Data(self.template.format(*(Data.init(argument, env).code for argument in arguments)), self.result)


class _Registers(BuiltinFunc):
    """`registers(dtype, size)` is a thread's own array. It stays in registers if the loops over it are unrolled."""

    class Array(_cuda_types.ArrayBase):
        size: int

        def declvar(self, name: str, _: Any) -> str:
            return f"{self.child_type} {name}[{self.size}]"

    def call_const(self, env: Any, dtype: Any, size: int) -> Any:
        name, array = env.get_fresh_variable_name(prefix="_own"), self.Array(_cuda_types.Scalar(dtype), 1)
        array.size = size
        env.decls[name] = env.locals[name] = Data(name, array)
        return Data(name, _cuda_types.Ptr(array.child_type))


registers: Any = _Registers()
thread_index: Any = _Intrinsic("int(threadIdx.x)", np.int32)
thread_count: Any = _Intrinsic("int(blockDim.x)", np.int32)
quotient: Any = _Intrinsic("({} / {})", np.int64)  # `//` needs the slow headers.
ballot: Any = _Intrinsic(f"__ballot_sync({ALL_LANES}, {{}})", np.uint32)
reduce_max: Any = _Intrinsic(f"__reduce_max_sync({ALL_LANES}u, int({{}}))", np.int32)
count_ones: Any = _Intrinsic("__popc({})", np.int32)
lowest_one: Any = _Intrinsic("(__ffs({}) - 1)", np.int32)
bits_of_float32: Any = _Intrinsic("__float_as_int({})", np.int32)
bits_of_float64: Any = _Intrinsic("__double_as_longlong({})", np.int64)
float32_of_bits: Any = _Intrinsic("__int_as_float({})", np.float32)
