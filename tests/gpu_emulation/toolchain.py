"""Take the GPU kernel through CuPy's compiler without a GPU. This needs CuPy's private modules."""

import ctypes
import re
import subprocess
from pathlib import Path
from unittest import mock

import cupy
import numpy as np
from cuda.pathfinder import find_nvidia_header_directory
from cupy_backends.cuda.libs import nvrtc
from cupyx.jit import _compile, _cuda_types

from svm_xp.backends import cuda_steps
from svm_xp.backends.cuda import launch_arguments

C_TYPES = {"float32": "float", "float64": "double", "int32": "int", "int64": "long long"}


def transpile(blocks, *, index_32_bits=True):
    """The C++ for the arguments that the backend would launch `blocks` with."""
    types = [
        _cuda_types.CArray(value.dtype, 1, True, index_32_bits) if value.ndim else _cuda_types.Scalar(value.dtype)
        for value in launch_arguments(blocks, np)[2]
    ]
    # These two would ask the driver.
    with mock.patch.multiple(cupy._core, _get_warpsize=lambda: 32, _full_mask=lambda: 2**32 - 1, create=True):
        attributes = ['extern "C"', "__global__"]
        return _compile.transpile(
            cuda_steps.kernel_for(blocks.gram.dtype.type)._func, attributes, "cuda", types, _cuda_types.void
        )


def compile_for_sm_90(transpiled):
    """Return the assembler's report."""
    include = Path(cupy.__file__).parent / "_core" / "include"
    folders = [*(include / "cupy" / "_cccl").iterdir(), include, find_nvidia_header_directory("cudart")]
    headers = "complex.cuh", "carray.cuh", "atomics.cuh", "math_constants.h"
    source = "".join(f"#include <cupy/{header}>\n" for header in headers) + transpiled.code
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    options = [
        "-arch=sm_90",
        "--ptxas-options=-v",
        "--device-as-default-execution-space",
        *transpiled.options,
    ]
    try:
        nvrtc.compileProgram(program, options + [f"-I{folder}" for folder in folders])
    except nvrtc.NVRTCError as error:
        raise AssertionError(nvrtc.getProgramLog(program)) from error
    assert nvrtc.getCUBIN(program)
    return nvrtc.getProgramLog(program)


class HostKernel:
    """Generated code, built by g++ against `host_gpu.hpp`, with the signature of `pair_steps`."""

    def __init__(self, code, blocks, library):
        arguments = [
            f"{{({C_TYPES[value.dtype.name]}*) data[{index}], sizes[{index}]}}"
            if value.ndim
            else f"*({C_TYPES[value.dtype.name]}*) data[{index}]"
            for index, value in enumerate(launch_arguments(blocks, np)[2])
        ]
        source = f"""
            #include "{Path(__file__).with_name("host_gpu.hpp")}"
            {re.sub("#include.*", "", code)}
            extern "C" int run(int blocks, int threads, void** data, long long* sizes) {{
                return launch(blocks, threads, [=] {{ pair_steps({", ".join(arguments)}); }});
            }}"""
        command = [
            "g++",
            "-std=c++17",
            "-O1",
            "-ffp-contract=off",
            "-shared",
            "-fPIC",
            "-xc++",
            "-",
            "-o",
            library,
        ]
        subprocess.run(command, input=source, text=True, check=True)
        self.run = ctypes.CDLL(str(library)).run

    def __call__(self, blocks):
        (n_blocks,), (n_threads,), arguments = launch_arguments(blocks, np)
        arrays = [np.asarray(value) for value in arguments]
        addresses, sizes = np.array([[a.ctypes.data, a.size] for a in arrays], np.int64).T.copy()
        fault = self.run(n_blocks, n_threads, addresses.ctypes, sizes.ctypes)
        if fault:
            raise RuntimeError(["deadlock", "index out of bounds"][fault - 1])
        return arrays[2].reshape(blocks.beta.shape), arrays[-1]
