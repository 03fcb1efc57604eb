"""PyTorch tensors on a GPU. On the simulated device they are those of `cuda_tensors`."""

import gc
import sys
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

import svm_xp
from svm_xp.backends import backend_of, select_backend
from svm_xp.runtime.budget import Budget
from tests.data import ESTIMATORS, blobs, outputs

X, y = blobs(90, 3)


@pytest.fixture
def torch(cupy):
    torch = pytest.importorskip("torch")
    if "cupy_sim" in sys.modules:
        with pytest.importorskip("tests.gpu.cuda_tensors").stand_in():
            yield torch
    elif torch.cuda.is_available():
        yield torch
    else:
        pytest.skip("needs PyTorch's CUDA build")


def hide_cupy(monkeypatch):
    """Not by None in `sys.modules`, which array-api-compat would look into."""
    monkeypatch.setattr("svm_xp.backends.cuda.backend.import_module", mock.Mock(side_effect=ImportError))


@pytest.mark.parametrize("with_cupy", [True, False])
@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_tensors_give_the_same_model_and_come_back(torch, monkeypatch, name, dtype, with_cupy):
    data = torch.asarray(X, dtype=getattr(torch, dtype), device="cuda").requires_grad_()
    same = data.double().numpy(force=True)
    expected = getattr(svm_xp, name)(tol=1e-6).fit(same, y)
    if not with_cupy:
        hide_cupy(monkeypatch)
    model = getattr(svm_xp, name)(tol=1e-6).fit(data, torch.asarray(y, device="cuda"))
    for result in outputs(model, data), model.predict(data), model.support_vectors_, model.dual_coef_:
        assert isinstance(result, torch.Tensor) and result.device == data.device and not result.requires_grad
    assert_allclose(outputs(model, data).numpy(force=True), outputs(expected, same), atol=1e-4)


@pytest.mark.parametrize("asked", [None, "cuda"], ids=str)
def test_the_compiled_kernel_runs_on_pytorchs_stream(torch, cupy, simulator, monkeypatch, asked):
    data, exported = torch.asarray(X, device="cuda"), []
    from_dlpack = cupy.from_dlpack
    monkeypatch.setattr(cupy, "from_dlpack", lambda tensor: exported.append(tensor.shape) or from_dlpack(tensor))
    with torch.cuda.stream(stream := torch.cuda.Stream()), simulator.trace() as events:
        svm_xp.SVC(device=asked).fit(data, y).predict(data)
    assert exported[0] == X.shape and "pair_steps" in {event.name for event in events}
    assert {event.stream for event in events if event.kind in ("kernel", "gemm")} == {stream.cuda_stream}
    assert cupy.cuda.get_current_stream().ptr == 0


def test_the_cache_goes_back_to_the_device(torch, cupy):
    data, labels = blobs(3000)
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    before = pool.total_bytes()
    gc.disable()  # The memory must not wait for the collector of cycles.
    try:
        svm_xp.SVC(C=0.01).fit(torch.asarray(data, device="cuda"), labels)
    finally:
        gc.enable()
    assert pool.total_bytes() - before < 20 * data.nbytes


def test_without_cupy_the_budget_is_from_the_devices_memory(torch, leave_free, monkeypatch):
    home = backend_of(torch.asarray(np.ones(1), device="cuda"))
    leave_free(400)
    hide_cupy(monkeypatch)
    assert select_backend(home, None) is home
    assert Budget.of(home, None).allow(2**40) == pytest.approx(100 * 2**20, rel=0.3)
