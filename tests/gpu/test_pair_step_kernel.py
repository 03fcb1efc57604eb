"""The compiled pair-step kernel against its portable definition."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.metrics.pairwise import rbf_kernel

import svm_xp
from svm_xp.backends.portable import smo
from tests import oracle
from tests.data import blobs, random_blocks


def sum_as_warps_do(values, axis, keepdims):
    """Each thread adds its four variables, then the lanes of a warp add up in pairs, and then the warps do."""
    sums = np.pad(values, [(0, 0), (0, 4096 - values.shape[axis])]).reshape(len(values), 32, 4, 32)
    sums = np.cumsum(sums, axis=2)[:, :, -1]
    for _ in "lanes", "warps":
        while sums.shape[-1] > 1:
            sums = np.add(*np.split(sums, 2, axis=-1))
        sums = sums[..., 0]
    return sums[:, None] if keepdims else sums


def multiply_row_by_row(weights, matrix):
    return np.cumsum(weights.mT * matrix, axis=1)[:, -1:]


NUMPY_IN_THE_KERNELS_ORDER = SimpleNamespace(**vars(np) | {"sum": sum_as_warps_do, "matmul": multiply_row_by_row})


@pytest.fixture(params=[90, 75], ids=["with a warp's maximum in one instruction", "without"])
def assert_portable_steps(request, cupy, monkeypatch):
    """It compiles the kernel afresh, with exact division and no fused multiply-adds so that it rounds as NumPy does."""
    from svm_xp.backends.cuda import compiler
    from svm_xp.backends.cuda import smo as cuda_smo

    capability, kernel_for = min(request.param, compiler.compute_capability()), cuda_smo.kernel_for

    def check(blocks, edit=lambda source: source):
        def exact_kernel_for(*arguments):
            kernel = compiler.Kernel(kernel_for(*arguments).function, 256, ("--fmad=false",))
            kernel.source = lambda arguments, source=kernel.source: edit(source(arguments))
            return kernel

        with np.errstate(all="ignore"):
            expected_beta, expected_steps = smo.smo(blocks, NUMPY_IN_THE_KERNELS_ORDER)
        monkeypatch.setattr(cuda_smo, "kernel_for", exact_kernel_for)
        monkeypatch.setattr(cuda_smo, "compute_capability", lambda: capability)
        beta, steps = cuda_smo.smo(smo.Blocks(*map(cupy.asarray, blocks[:-1]), blocks.n_groups))
        assert_array_equal(steps.get(), expected_steps)
        assert_array_equal(beta.get(), expected_beta)

    return check


@pytest.mark.parametrize("n_groups", [1, 2])
@pytest.mark.parametrize(
    "count, size, max_steps, C",
    [(3, 2, 9, 1), (3, 33, 5000, 1), (2, 100, 200, 1), (2, 100, 900, 300), (1, 1024, 300, 300)],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_it_takes_the_portable_steps_to_the_bit(assert_portable_steps, dtype, count, size, max_steps, C, n_groups):
    assert_portable_steps(random_blocks(count, size, dtype, n_groups, max_steps, C=C))


@pytest.mark.parametrize("barrier", [0, 1, -2, -1], ids=["argmax", "sum", "momentum", "step"])
def test_that_comparison_notices_a_missing_barrier(cupy, simulator, assert_portable_steps, barrier):
    def without_the_barrier(source):
        parts = source.split("__syncthreads();")
        place = barrier % (len(parts) - 1) + 1
        return "__syncthreads();".join(parts[:place]) + ";" + "__syncthreads();".join(parts[place:])

    with pytest.raises((AssertionError, cupy.cuda.driver.CUDADriverError), match=r"not equal|ILLEGAL_ADDRESS"):
        for seed in range(8):  # Whether a race shows depends on the order in which the warps happen to run.
            assert_portable_steps(
                random_blocks(2, 400, "float32", max_steps=900, seed=seed, C=300), without_the_barrier
            )


def test_a_float64_block_of_a_thousand_variables_launches(cupy):
    X, y = blobs(1000)
    model = svm_xp.SVC(kernel="precomputed", gamma=0.3).fit(cupy.asarray(rbf_kernel(X, gamma=0.3)), y)
    oracle.assert_optimal(model.set_params(kernel="rbf"), X, y)
