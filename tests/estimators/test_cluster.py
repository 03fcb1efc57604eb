"""A search on a real Dask cluster of worker processes on loopback."""

import os
import subprocess
import sys
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.preprocessing import StandardScaler

import svm_xp
from tests.data import blobs

distributed = pytest.importorskip("distributed", reason="needs Dask: run `nox -s cluster`")
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.cpu_only]
LOOPBACK = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}


def count_copies():
    return max(map(len, distributed.get_client().who_has().values()))


@dataclass
class Scorer:
    """It notes each process that receives it, with the data, and can end one of them midway."""

    folder: Path
    dies: str | None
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
                while self.dies == "with the last copy" and count_copies() > 1:
                    time.sleep(0.1)
                os._exit(1)
        return model.score(X, y)


@pytest.mark.parametrize("dies", [None, "midway", "with the last copy"])
def test_a_cluster_gives_the_serial_result(tmp_path, dies):
    X, y = blobs(400, n_features=4000, spread=0.05)
    assert X.nbytes > 10e6  # Dask warns of a graph so large.
    grid = {"Cs": [0.5, 2], "gammas": [1e-4, 2e-4, 4e-4, 8e-4], "tol": 1e-5}
    with (
        distributed.LocalCluster(n_workers=2, **LOOPBACK) as cluster,
        distributed.Client(cluster),
        joblib.parallel_config("dask"),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        spread = svm_xp.SVRCV(**grid, n_jobs=-1, scoring=Scorer(tmp_path, dies)).fit(X, y)
        assert not [warning for warning in caught if "large graph" in str(warning.message)]
        while cluster.scheduler.tasks:  # Nothing stays on the workers.
            time.sleep(0.05)
    serial = svm_xp.SVRCV(**grid).fit(X, y)
    assert_allclose(spread.cv_results_["mean_test_score"], serial.cv_results_["mean_test_score"], atol=1e-5)
    assert (tmp_path / "died").exists() == bool(dies)
    receipts = {file.name: file.read_text() for file in tmp_path.glob("received-*")}
    assert dies == "with the last copy" or f"received-{os.getpid()}" not in receipts
    assert dies or list(receipts.values()) == ["x", "x"]


def test_the_options_of_a_search_reach_the_workers():
    X, y = blobs(200)
    options = {"scoring": ["r2", "explained_variance"], "refit": "r2", "return_train_score": True}
    search = svm_xp.SVRCV(Cs=[0.5, 2], gammas=[0.1, 0.4], preprocessor=StandardScaler(), tol=1e-7, **options)
    serial = search.fit(X, y).cv_results_
    with (
        distributed.LocalCluster(n_workers=2, **LOOPBACK) as cluster,
        distributed.Client(cluster),
        joblib.parallel_config("dask"),
    ):
        spread = search.set_params(n_jobs=-1).fit(X, y).cv_results_
        with pytest.raises(ZeroDivisionError):
            search.set_params(scoring=lambda model, X, y: 1 / 0, error_score="raise").fit(X, y)
    for key in "split0_test_r2", "split4_train_explained_variance":
        assert_allclose(spread[key], serial[key], atol=1e-5)


@pytest.mark.parametrize("form", ["array", "frame"])
def test_a_search_computes_dask_data_once(form):
    (X, y), made = blobs(120), []
    search = svm_xp.SVCCV(Cs=[0.5, 2], gammas=[0.1, 0.4], scoring="roc_auc")
    expected = search.fit(X, y).cv_results_["mean_test_score"]

    def note(chunk):
        made.append(len(chunk))
        return chunk

    if form == "array":
        table = pytest.importorskip("dask.array").from_array(np.c_[X, y], chunks=(40, -1))
        table = table.map_blocks(note, meta=np.empty((0, 0)))
        search.fit(table[:, :-1], table[:, -1])
    else:
        pytest.importorskip("pyarrow")
        frame = pd.DataFrame(X, columns=list("abcd")).assign(y=y)
        table = pytest.importorskip("dask.dataframe").from_pandas(frame, 3).map_partitions(note, meta=frame[:0])
        assert search.fit(table[list("abcd")], table["y"]).feature_names_in_.tolist() == list("abcd")
    assert made == [40] * 3
    assert_allclose(search.cv_results_["mean_test_score"], expected)


def test_a_search_imports_no_dask_of_itself():
    code = """import sys, svm_xp, tests.data
svm_xp.SVCCV(Cs=1, gammas=2, n_jobs=2).fit(*tests.data.blobs(40))
assert not {"dask", "distributed"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


def fit_with_many_support_vectors():
    X, y = blobs(30_000, n_features=8, spread=0.5)
    return svm_xp.SVC(C=10, gamma=0.2).fit(X, y).fit_status_, os.getpid()


def test_a_fit_keeps_to_its_workers_memory_limit():
    options = {"n_workers": 1, **LOOPBACK}
    with distributed.LocalCluster(memory_limit="700MB", **options) as cluster, distributed.Client(cluster) as client:
        [worker] = client.run(os.getpid).values()
        assert client.submit(fit_with_many_support_vectors).result(timeout=200) == (0, worker)
