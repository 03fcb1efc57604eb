"""What can be proved of the GPU kernel without a GPU."""

import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import svm_xp
from svm_xp.backends import array_steps
from svm_xp.backends.cpu import CompiledCpuBackend
from tests import oracle
from tests.data import blobs, random_blocks

pytest.importorskip("cupy", reason="needs CuPy's compiler: run `nox -s gpu_emulation`")
toolchain = pytest.importorskip("tests.gpu_emulation.toolchain")
needs_gcc = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
DTYPES = ["float32", "float64"]


def sum_as_warps_do(values, axis, keepdims):
    sums = np.pad(values, [(0, 0), (0, 1024 - values.shape[axis])]).reshape(len(values), 32, 32)
    for _ in "lanes", "warps":
        while sums.shape[-1] > 1:
            sums = np.add(*np.split(sums, 2, axis=-1))
        sums = sums[..., 0]
    return sums[:, None] if keepdims else sums


def multiply_row_by_row(weights, matrix):
    return np.cumsum(weights.mT * matrix, axis=1)[:, -1:]


NUMPY_IN_THE_KERNELS_ORDER = SimpleNamespace(**vars(np) | {"sum": sum_as_warps_do, "matmul": multiply_row_by_row})


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    folder, samples = (
        tmp_path_factory.mktemp("kernels"),
        {dtype: random_blocks(1, 8, dtype) for dtype in DTYPES},
    )
    return {
        dtype: toolchain.HostKernel(toolchain.transpile(blocks).code, blocks, folder / f"{dtype}.so")
        for dtype, blocks in samples.items()
    }


@pytest.mark.parametrize("index_32_bits", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
def test_it_compiles_within_the_registers_of_1024_threads(dtype, index_32_bits):
    report = toolchain.compile_for_sm_90(toolchain.transpile(random_blocks(1, 8, dtype), index_32_bits=index_32_bits))
    assert int(re.search(r"Used (\d+) registers", report)[1]) <= 64
    assert "0 bytes spill stores" in report


@needs_gcc
@pytest.mark.parametrize("n_groups", [1, 2])
@pytest.mark.parametrize(
    "count, size, max_steps, C",
    [(3, 2, 9, 1), (3, 33, 5000, 1), (2, 100, 200, 1), (2, 100, 900, 300), (1, 1024, 10, 1)],
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_it_takes_the_portable_steps_to_the_bit(kernels, dtype, count, size, max_steps, C, n_groups):
    blocks = random_blocks(count, size, dtype, n_groups, max_steps, C=C)
    with np.errstate(all="ignore"):
        expected_beta, expected_steps = array_steps.pair_steps(blocks, NUMPY_IN_THE_KERNELS_ORDER)
    beta, steps = kernels[dtype](blocks)
    assert_array_equal(steps, expected_steps)
    assert_array_equal(beta, expected_beta)


@needs_gcc
def test_the_emulation_notices_a_missing_barrier(kernels, tmp_path):
    blocks = random_blocks(1, 100, "float32", max_steps=50)
    code = toolchain.transpile(blocks).code
    broken = toolchain.HostKernel(code.replace("__syncthreads();", ";"), blocks, tmp_path / "broken.so")
    with pytest.raises((RuntimeError, AssertionError)):
        assert_array_equal(broken(blocks)[0], kernels["float32"](blocks)[0])


@needs_gcc
@pytest.mark.parametrize("name", ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"])
def test_whole_fits_are_optimal(kernels, monkeypatch, name):
    monkeypatch.setattr(CompiledCpuBackend, "pair_steps", lambda _, blocks: kernels[blocks.gram.dtype.name](blocks))
    X, y = blobs(60, 3)
    oracle.assert_optimal(getattr(svm_xp, name)(gamma=0.3, n_threads=1).fit(X, y), X, y)
