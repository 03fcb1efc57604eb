"""A search on a real Dask cluster of worker processes on loopback."""

import os
from dataclasses import dataclass
from pathlib import Path

import joblib
import pytest
from numpy.testing import assert_allclose

import svm_xp
from tests.data import blobs

distributed = pytest.importorskip("distributed", reason="needs Dask: run `nox -s cluster`")
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.cpu_only]


@dataclass
class Scorer:
    """It notes each process that receives it, with the data, and can end one of them midway."""

    folder: Path
    dies: bool
    calls: int = 0

    def __call__(self, model, X, y):
        self.calls += 1
        if self.calls == 1:
            with (self.folder / f"received-{os.getpid()}").open("a") as file:
                file.write("x")
        if self.dies and self.calls == 5:
            try:
                (self.folder / "died").touch(exist_ok=False)
            except FileExistsError:
                pass
            else:
                os._exit(1)
        return model.score(X, y)


@pytest.mark.parametrize("dies", [False, True])
def test_a_cluster_gives_the_serial_result(tmp_path, dies):
    X, y = blobs(2000)
    grid = {"Cs": [0.5, 2], "gammas": [0.1, 0.2, 0.4, 0.8], "tol": 1e-5}
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(**options) as cluster,
        distributed.Client(cluster),
        joblib.parallel_config("dask"),
    ):
        spread = svm_xp.SVRCV(**grid, n_jobs=-1, scoring=Scorer(tmp_path, dies)).fit(X, y)
    serial = svm_xp.SVRCV(**grid).fit(X, y)
    assert_allclose(spread.cv_results_["mean_test_score"], serial.cv_results_["mean_test_score"], atol=1e-5)
    assert (tmp_path / "died").exists() == dies
    receipts = {file.name: file.read_text() for file in tmp_path.glob("received-*")}
    assert f"received-{os.getpid()}" not in receipts
    assert dies or list(receipts.values()) == ["x", "x"]


def fit_with_many_support_vectors():
    X, y = blobs(30_000, n_features=8, spread=0.5)
    return svm_xp.SVC(C=10, gamma=0.2).fit(X, y).fit_status_, os.getpid()


def test_a_fit_keeps_to_its_workers_memory_limit():
    options = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(memory_limit="700MB", **options) as cluster, distributed.Client(cluster) as client:
        [worker] = client.run(os.getpid).values()
        assert client.submit(fit_with_many_support_vectors).result(timeout=200) == (0, worker)
