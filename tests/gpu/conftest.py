"""Fixtures for tests of CuPy itself, on a GPU or on the simulated device."""

import gc
import sys

import pytest

from tests.conftest import require_gpu


@pytest.fixture
def cupy():
    return require_gpu()


@pytest.fixture
def simulator(cupy):
    return sys.modules.get("cupy_sim") or pytest.skip("needs the simulated device")


@pytest.fixture
def leave_free(cupy):
    """A function that takes all but some megabytes of the device's memory, as another program would."""
    taken, pooled, pool = [], [], cupy.get_default_memory_pool()

    def take_the_rest(megabytes):
        gc.collect()
        pool.free_all_blocks()
        # The pool cannot give back the rest of a block of which a live array has a part.
        pooled.extend(pool.malloc(2**20) for _ in range(pool.free_bytes() // 2**20))
        taken.append(cupy.cuda.runtime.malloc(cupy.cuda.Device().mem_info[0] - megabytes * 2**20))

    yield take_the_rest
    pooled.clear()
    for pointer in taken:
        cupy.cuda.runtime.free(pointer)
