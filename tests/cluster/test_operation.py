"""What a fit does to a cluster, and what happens when something goes wrong."""

import os
import pickle
import time
from unittest import mock

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal
from sklearn.exceptions import ConvergenceWarning

import svm_xp
from svm_xp.cluster import gram, rounds
from svm_xp.cluster.workers import Workers
from svm_xp.estimators import fitting
from tests import oracle
from tests.cluster.conftest import ON_LOOPBACK
from tests.data import blobs

distributed = pytest.importorskip("distributed", reason="needs Dask: run `nox -s cluster`")
dask, da = pytest.importorskip("dask"), pytest.importorskip("dask.array")
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")

X, y = blobs(4000)


def in_round(monkeypatch, number, action):
    choose, count = rounds.ClusterSelector.choose, iter(range(1, 10**6))

    def choose_and_act(*arguments):
        sets = choose(*arguments)
        if next(count) == number:
            action()
        return sets

    monkeypatch.setattr(rounds.ClusterSelector, "choose", choose_and_act)


def assert_nothing_is_left(client):
    def count():
        held = client.run(lambda dask_worker: len(dask_worker.data)).values()
        return sum(held) + client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))

    deadline = time.monotonic() + 30
    while count() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert count() == 0


@pytest.mark.parametrize("history", [0.1, 1e9], ids=["from a copy of the gradient", "from the start"])
def test_a_killed_worker_costs_only_time(monkeypatch, history):
    monkeypatch.setattr(rounds, "HISTORY_PER_GRADIENT", history)
    with distributed.Client(n_workers=2, **ON_LOOPBACK) as client:
        victim = psutil.Process(min(client.run(os.getpid).values()))
        in_round(monkeypatch, 4, victim.kill)
        model = svm_xp.SVC(C=10, shrinking=False).fit(da.from_array(X, (1000, -1)), y)
        assert victim.pid not in client.run(os.getpid).values()
    oracle.assert_optimal(model, X, y)


def test_rows_that_cannot_be_computed_again_are_not_taken_for_the_old_ones(monkeypatch):
    shuffled = da.from_array(X).map_blocks(lambda chunk: np.random.default_rng().permutation(chunk))
    with distributed.Client(n_workers=2, **ON_LOOPBACK) as client:
        victims = [psutil.Process(pid) for pid in client.run(os.getpid).values()]
        in_round(monkeypatch, 3, lambda: [victim.kill() for victim in victims])
        with pytest.raises(RuntimeError, match="came out differently"):
            svm_xp.SVC().fit(shuffled, y)


def test_a_worker_keeps_to_its_memory_limit():
    """Its share of the whole Gram matrix would take 800 MB."""
    wide, labels = blobs(20_000, n_features=80, spread=0.5)
    with distributed.Client(n_workers=2, memory_limit="700MB", **ON_LOOPBACK) as client:
        before = client.run(os.getpid)
        lazy = da.concatenate([da.from_array(part) for part in np.array_split(wide, 4)])
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1GB"}):
            assert svm_xp.SVC(C=10).fit(lazy, labels).fit_status_ == 0
        assert client.run(os.getpid) == before
        events = client.get_events()
        assert not [event for log in events.values() for _, event in log if "paused" in str(event)]


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_interrupt_leaves_nothing_behind(client, monkeypatch, error):
    def interrupt():
        raise error

    model = svm_xp.SVC().fit(X[:100, :2], y[:100])
    before = pickle.dumps(model)
    in_round(monkeypatch, 3, interrupt)
    with pytest.raises(error) as caught:
        model.fit(da.from_array(X, (1000, -1)), da.from_array(y))
    assert_nothing_is_left(client)
    assert caught.traceback and pickle.dumps(model) == before


def test_a_fit_leaves_the_callers_data_and_nothing_else(client):
    held = da.from_array(X, (1000, -1)).persist()
    model = svm_xp.SVC().fit(held, y)
    assert {future.status for future in distributed.futures_of(held)} == {"finished"}
    assert_array_equal(model.predict(held).compute(), model.predict(X))
    del held
    assert_nothing_is_left(client)


def test_each_worker_holds_one_shard(client, monkeypatch):
    holders, sums = [], gram.ClusterGram.exact_products

    def noting_holders(self, *arguments):
        result = sums(self, *arguments)
        holders[:] = [sorted(map(list, client.who_has(own).values())) for own in (self.source.X.shards, self.shards)]
        return result

    monkeypatch.setattr(gram, "PARCEL_ROWS", 50)  # Many small tasks, which Dask might spread around.
    monkeypatch.setattr(gram.ClusterGram, "exact_products", noting_holders)
    svm_xp.SVC().fit(da.from_array(X, (1000, -1)), y)
    assert holders == [[[address] for address in sorted(client.nthreads())]] * 2


@pytest.mark.parametrize("scheduler", ["cluster", "local"])
@pytest.mark.parametrize("kind", ["array", "frame"])
def test_x_and_y_from_one_unseeded_shuffle_stay_matched(client, monkeypatch, scheduler, kind):
    table = np.c_[X, X[:, 0] > 0]
    if kind == "array":
        lazy = da.from_array(table, (1000, -1)).map_blocks(lambda chunk: np.random.default_rng().permutation(chunk))
        rows, labels = lazy[:, :-1], lazy[:, -1]
    else:
        lazy = pytest.importorskip("dask.dataframe").from_array(table, 1000, columns=list("abcdy"))
        lazy = lazy.map_partitions(lambda part: part.sample(frac=1))
        rows, labels = lazy[list("abcd")], lazy["y"]
    if scheduler == "local":
        monkeypatch.setattr(fitting, "client_for", lambda _: None)
    assert svm_xp.SVC().fit(rows, labels).score(rows, labels) > 0.95


@pytest.mark.parametrize("scheduler", ["cluster", "local"])
@pytest.mark.parametrize("converted", ["X", "y", "Xy"])
def test_a_converted_shuffle_is_matched_or_refused_until_persisted(client, monkeypatch, scheduler, converted):
    def columns(frame):
        rows, labels = frame[list("abcd")], frame["y"]
        return rows.values if "X" in converted else rows, labels.values if "y" in converted else labels

    lazy = pytest.importorskip("dask.dataframe").from_array(np.c_[X, X[:, 0] > 0], 1000, columns=list("abcdy"))
    lazy = lazy.map_partitions(lambda part: part.sample(frac=1))
    if scheduler == "local":
        monkeypatch.setattr(fitting, "client_for", lambda _: None)
    try:  # Dask 2024 shares the shuffle between two conversions, so there is nothing to refuse.
        assert svm_xp.SVC().fit(*columns(lazy)).score(X, X[:, 0] > 0) > 0.95
    except ValueError as error:
        assert "persist" in str(error)
    rows, labels = columns(lazy.persist())
    assert svm_xp.SVC().fit(rows, labels).score(rows, labels) > 0.95


def test_workers_without_the_gpu_refuse_before_any_work(client):
    with pytest.raises(RuntimeError, match="device='cuda:99'"):
        svm_xp.SVC(device="cuda:99").fit(da.from_array(X).map_blocks(lambda _: 1 / 0, meta=X[:0, :0]), y)


def with_nan():
    spoilt = X.copy()
    spoilt[3500, 1] = np.nan
    return da.from_array(spoilt, (1000, -1))


@pytest.mark.parametrize(
    ("params", "data", "labels", "words"),
    [
        ({}, with_nan, y, "X contains NaN"),
        ({}, lambda: da.from_array(X), y[1:], "X has 4000, and y has 3999"),
        ({}, lambda: da.from_array(X[:0]), y[:0], "X is empty"),
        ({}, lambda: da.from_array(X[:, 0]), y, "must have 2"),
        ({"kernel": "precomputed"}, lambda: da.ones((4000, 4000)), y, "'precomputed' cannot be fitted on a Dask"),
        ({"kernel": np.inner}, lambda: da.from_array(X), y, "inner.* cannot be fitted on a Dask"),
    ],
)
def test_bad_input_is_refused(client, params, data, labels, words):
    with pytest.raises(ValueError, match=words):
        svm_xp.SVC(**params).fit(data(), labels)
    assert_nothing_is_left(client)


def test_max_time_and_the_progress_bar(client, monkeypatch, capsys):
    in_round(monkeypatch, 2, lambda: monkeypatch.setattr(svm_xp.solver.Limits, "expired", lambda _: True))
    with pytest.warns(ConvergenceWarning, match="max_time"):
        model = svm_xp.SVC(C=10, max_time=1000, verbose=True).fit(da.from_array(X), y)
    assert model.support_.size and "support vectors" in capsys.readouterr().err


def test_a_rounds_traffic_does_not_grow_with_the_rows(client, monkeypatch):
    """Both sizes are large enough for the largest pool."""

    def bytes_in_two_rounds(n_rows):
        sizes, submit, gather = [], Workers.submit, distributed.Client.gather

        def noting_submit(self, address, function, *arguments):
            sizes.append(len(pickle.dumps(arguments)))
            return submit(self, address, function, *arguments)

        def noting_gather(self, futures):
            sizes.append(len(pickle.dumps(results := gather(self, futures))))
            return results

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(gram.ClusterGram, "trip_nanoseconds", 8e6)
            patch.setattr(Workers, "submit", noting_submit)
            patch.setattr(distributed.Client, "gather", noting_gather)
            in_round(patch, 2, sizes.clear)
            in_round(patch, 4, mock.Mock(side_effect=KeyboardInterrupt))
            rows, labels = blobs(n_rows)
            svm_xp.SVC(shrinking=False).fit(da.from_array(rows, (50_000, -1)), labels)
        return sum(sizes)

    assert 0 < bytes_in_two_rounds(240_000) < 1.2 * bytes_in_two_rounds(60_000)
