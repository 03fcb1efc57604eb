"""A whole block of each kernel fits in each card's registers. This needs CuPy's compiler, and no device."""

import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from tests.data import random_blocks

cupy = pytest.importorskip("cupy", reason="needs CuPy's compiler: run `nox -s registers`")

from cuda.pathfinder import find_nvidia_header_directory  # noqa: E402
from cupy_backends.cuda.libs import nvrtc  # noqa: E402

from svm_xp.backends.cuda import dense_entries, smo  # noqa: E402

ARCHITECTURES = 75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121


def pair_steps(dtype, architecture):
    return smo.kernel_for(dtype, architecture >= 80), smo.launch_arguments(random_blocks(1, 8, dtype), np)


def dense_sums(dtype, _):
    points, side = np.ones(1, dtype), (np.ones(1, int), 1, 1)
    return dense_entries.kernels_for("exp", None, dtype)[1], (
        points,
        points,
        1,
        1,
        *side,
        *side,
        np.ones(1),
        np.ones(1),
    )


def compiled(kernel, arguments, target):
    """NVRTC's program, from the C++ and the options that a launch would give it."""
    # These two would ask the driver.
    with mock.patch.multiple(cupy._core, _get_warpsize=lambda: 32, _full_mask=lambda: 2**32 - 1, create=True):
        program = nvrtc.createProgram(kernel.source(arguments), "kernel.cu", [], [])
    include = Path(cupy.__file__).parent / "_core" / "include"
    folders = [*(include / "cupy" / "_cccl").iterdir(), include, find_nvidia_header_directory("cudart")]
    options = [f"-arch={target}", "-ftz=true", "--ptxas-options=-v", "--device-as-default-execution-space"]
    nvrtc.compileProgram(program, [*options, *kernel.options, *(f"-I{folder}" for folder in folders)])
    return program


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("example", [pair_steps, dense_sums])
def test_a_whole_block_fits(example, architecture, dtype):
    if architecture not in nvrtc.getSupportedArchs():
        pytest.skip(f"NVRTC {nvrtc.getVersion()} does not know this architecture")
    kernel, arguments = example(dtype, architecture)
    report = nvrtc.getProgramLog(compiled(kernel, arguments, f"sm_{architecture}"))
    assert int(re.search(r"Used (\d+) registers", report)[1]) * kernel.max_threads <= 65_536
    assert int(re.search(r"(\d+) bytes smem", report)[1]) <= 48 * 1024
    assert int(re.search(r"(\d+) bytes stack frame", report)[1]) <= 32  # A few values, not the loop's state.


def test_the_cap_reaches_a_card_that_is_newer_than_the_compiler():
    """Its driver compiles the PTX."""
    assert b".maxntid 256" in nvrtc.getPTX(compiled(*pair_steps(np.float64, 90), "compute_90"))
