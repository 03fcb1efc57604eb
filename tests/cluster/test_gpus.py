"""A worker for each of two GPUs, real or simulated."""

import importlib
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import svm_xp
from svm_xp.cluster import shard
from tests import oracle
from tests.cluster.conftest import ON_LOOPBACK
from tests.conftest import require_gpu
from tests.data import blobs

distributed = pytest.importorskip("distributed", reason="needs Dask: run `nox -s cluster`")
da = pytest.importorskip("dask.array")
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


def receive_arrays_without_numba():
    """Dask uploads what it receives through Numba's CUDA driver, which the simulated device lacks."""
    if "cupy_sim" in sys.modules:
        upload = lambda _, frames: require_gpu().asarray(np.frombuffer(frames[0], np.uint8))  # noqa: E731
        importlib.import_module("distributed.protocol.cupy").dask_deserialize_cuda_buffer = upload


def use_device(index):
    cupy = require_gpu()
    if index < cupy.cuda.runtime.getDeviceCount():
        cupy.cuda.Device(index).use()
        return True
    return False


def note_devices():
    seen, running = [], shard.Shard.running
    shard.Shard.running = lambda self: seen.append(self.backend.device.id) or running(self)
    distributed.get_worker().devices_seen = seen


@pytest.mark.parametrize(("n_features", "on_host"), [(4, False), (140, True)])
def test_each_worker_computes_on_its_own_gpu(monkeypatch, n_features, on_host):
    cupy = require_gpu()
    monkeypatch.setenv("CUPY_SIM_DEVICES", "2")
    X, y = blobs(1600, n_features=n_features, spread=3 / n_features**0.5)
    with distributed.Client(n_workers=2, **ON_LOOPBACK) as client:
        for index, address in enumerate(addresses := sorted(client.nthreads())):
            if not client.submit(use_device, index, workers=[address]).result():
                pytest.skip("needs two GPUs")
            client.submit(note_devices, workers=[address], pure=False).result()
        receive_arrays_without_numba()
        client.run(receive_arrays_without_numba)
        lazy = da.from_array(X, (500, -1))
        lazy = lazy if on_host else lazy.map_blocks(cupy.asarray, meta=cupy.empty((0, 0)))
        model = svm_xp.SVC(device="cuda" if on_host else None).fit(lazy, y)
        seen = client.run(lambda dask_worker: set(dask_worker.devices_seen))
        assert [seen[address] for address in addresses] == [{0}, {1}]
        scores = model.decision_function(lazy[:50]).compute()
    oracle.assert_optimal(model, X, y)
    assert isinstance(scores, cupy.ndarray) != on_host
    assert_allclose(oracle.to_numpy(scores), svm_xp.SVC().fit(X, y).decision_function(X[:50]), atol=1e-2)
