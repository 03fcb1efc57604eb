"""The simulated device computes as NumPy does, and notices faults."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

pytestmark = pytest.mark.usefixtures("simulator")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "compute",
    [
        lambda xp, a: xp.exp(a) + xp.tanh(a) * xp.log(abs(a)) - abs(a) ** 2.5,
        lambda xp, a: xp.where(a > 0, a, -a / 3).T[::2].astype(xp.int64),
        lambda xp, a: xp.stack([a.sum(), a.max(), a.argmax(), xp.count_nonzero(a > 0)]),
        lambda xp, a: xp.concatenate([a.sum(axis=0), a.argmax(axis=1), a.min(axis=1), (a > 0).sum(axis=1)]),
        lambda xp, a: xp.argsort(a, axis=1, kind="stable") + xp.cumsum(a > 0, axis=1),
        lambda xp, a: a[xp.nonzero(a[:, 0] > 0)[0]] @ a.T,
        lambda xp, a: xp.linalg.solve(a[None, :9, :9] + 9 * xp.eye(9), a[None, :9, :1]),
    ],
    ids=["functions", "casts", "reductions", "reductions by axis", "sorts and scans", "products", "solves"],
)
def test_it_agrees_with_numpy(cupy, compute, dtype):
    data, margin = np.random.default_rng(0).normal(size=(37, 700)).astype(dtype), 2000 * np.finfo(dtype).eps
    assert_allclose(compute(cupy, cupy.asarray(data)).get(), compute(np, data), margin, margin)


def test_new_memory_is_nan(cupy):
    assert np.isnan(cupy.empty(3).get()).all()


def test_it_lists_each_call(cupy, simulator):
    (cupy.asarray(np.ones(9)) + 1).get()  # CuPy's first call also asks about the device.
    with simulator.trace() as events:
        (cupy.asarray(np.ones(9)) + 1).get()
    assert [event.kind for event in events] == ["h2d", "kernel", "d2h", "sync"]


def test_a_write_out_of_bounds_is_an_error(cupy):
    kernel = cupy.RawKernel('extern "C" __global__ void meant_to_fail(int* a) { a[3] = 0; }', "meant_to_fail")
    with pytest.raises(cupy.cuda.driver.CUDADriverError, match="ILLEGAL_ADDRESS"):
        kernel((1,), (1,), (cupy.zeros(3, "int32"),))
