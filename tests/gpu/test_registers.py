"""A whole block of the pair-step kernel fits in each card's registers. This needs CuPy's compiler, and no device."""

import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from svm_xp.backends.cuda.backend import MAX_BLOCK, launch_arguments
from tests.data import random_blocks

cupy = pytest.importorskip("cupy", reason="needs CuPy's compiler: run `nox -s registers`")

from cuda.pathfinder import find_nvidia_header_directory  # noqa: E402
from cupy_backends.cuda.libs import nvrtc  # noqa: E402
from cupyx.jit import _compile, _cuda_types  # noqa: E402

from svm_xp.backends.cuda import smo  # noqa: E402

ARCHITECTURES = 75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121


def compiled(dtype, target):
    """NVRTC's program, from the C++ and the options that a launch would give it."""
    types = [
        _cuda_types.CArray(value.dtype, 1, True, True) if value.ndim else _cuda_types.Scalar(value.dtype)
        for value in launch_arguments(random_blocks(1, 8, dtype), np)[2]
    ]
    # These two would ask the driver.
    with mock.patch.multiple(cupy._core, _get_warpsize=lambda: 32, _full_mask=lambda: 2**32 - 1, create=True):
        function = smo.kernel_for(np.dtype(dtype).type)._func
        kernel = _compile.transpile(function, ['extern "C"', "__global__"], "cuda", types, _cuda_types.void)
    include = Path(cupy.__file__).parent / "_core" / "include"
    folders = [*(include / "cupy" / "_cccl").iterdir(), include, find_nvidia_header_directory("cudart")]
    headers = "complex.cuh", "carray.cuh", "atomics.cuh", "math_constants.h"
    source = "".join(f"#include <cupy/{header}>\n" for header in headers) + kernel.code
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    options = [f"-arch={target}", "-ftz=true", "--ptxas-options=-v", "--device-as-default-execution-space"]
    nvrtc.compileProgram(program, [*options, *kernel.options, *(f"-I{folder}" for folder in folders)])
    return program


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_whole_block_fits(architecture, dtype):
    if architecture not in nvrtc.getSupportedArchs():
        pytest.skip(f"NVRTC {nvrtc.getVersion()} does not know this architecture")
    report = nvrtc.getProgramLog(compiled(dtype, f"sm_{architecture}"))
    assert int(re.search(r"Used (\d+) registers", report)[1]) * MAX_BLOCK <= 65_536
    assert int(re.search(r"(\d+) bytes smem", report)[1]) <= 48 * 1024
    assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= 32  # A few values, not the loop's state.


def test_the_cap_reaches_a_card_that_is_newer_than_the_compiler():
    """Its driver compiles the PTX."""
    assert b".maxntid 1024" in nvrtc.getPTX(compiled("float64", "compute_90"))
