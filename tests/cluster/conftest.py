import pytest

ON_LOOPBACK = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


@pytest.fixture(scope="module")
def client():
    """Two worker processes."""
    distributed = pytest.importorskip("distributed", reason="needs Dask: run `nox -s cluster`")
    with distributed.Client(n_workers=2, **ON_LOOPBACK) as client:
        yield client
