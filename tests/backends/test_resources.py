"""Threads, BLAS's thread count and the memory limit."""

import os
import sys
import threading
from contextlib import nullcontext

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import svm_xp
from svm_xp.backends import backend_of
from svm_xp.runtime import blas, memory, threads
from svm_xp.runtime.budget import Budget
from svm_xp.runtime.threads import n_cores

CPU = backend_of(None)


def blas_threads():
    return min(library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas")


@pytest.mark.parametrize("limit", [1, 2])
def test_the_team_follows_blas_and_gives_it_back(limit):
    with threadpool_limits(limit):
        with CPU.running(None), CPU.running(None):
            assert (CPU.n_threads, blas_threads()) == (min(limit, n_cores()), 1)
        assert blas_threads() == limit


def test_a_callable_kernel_has_the_blas_threads_in_a_long_prediction():
    def kernel(A, B):
        seen.append(blas_threads())
        return A @ B.T

    seen, X = [], np.random.default_rng(0).normal(size=(3000, 1000))
    with threadpool_limits(2):
        model = svm_xp.SVC(kernel=kernel).fit(X[:200], X[:200, 0] > 0)
        seen.clear()
        model.predict(X)
    assert len(seen) > 1 and set(seen) == {min(2, n_cores())}


def test_an_error_in_one_item_stops_the_rest_and_the_threads():
    before, seen = threading.active_count(), []

    def work(item):
        seen.append(item)
        return 1 / (item - 5)

    with pytest.raises(ZeroDivisionError), CPU.running(3):
        CPU.map(work, range(10**6))
    assert len(seen) < 10**6 and threading.active_count() == before


def test_nested_maps_keep_their_order():
    with CPU.running(4):
        table = CPU.map(lambda i: CPU.map(lambda j: (i, j), range(5)), range(7))
    assert table == [[(i, j) for j in range(5)] for i in range(7)]


def test_a_job_can_recover_from_an_error_in_its_own_map():
    def job(number):
        try:
            return sum(CPU.map(lambda item: item // number, range(1000)))
        except ZeroDivisionError:
            return None

    with CPU.running(3):
        assert CPU.map_jobs(job, [0, 1, 0, 1], 2) == [None, 499_500] * 2


def test_every_wait_for_a_thread_has_a_timeout(monkeypatch):
    """Without one, Ctrl-C goes unseen on Windows."""
    wait, timeouts = threads.wait, []
    monkeypatch.setattr(threads, "wait", lambda futures, timeout: timeouts.append(timeout) or wait(futures, timeout))
    with CPU.running(2):
        assert CPU.map_jobs(lambda _: threading.Event().wait(0.2), range(2), 2) == [False] * 2
    assert len(timeouts) > 1 and max(timeouts) < 1


@pytest.mark.parametrize(
    "blas_count, environment, expected", [(64, "", 4), (3, "", 3), (None, "", 4), (None, "2", 2), (None, "8,2", 4)]
)
def test_default_threads_respect_a_quota_and_joblib(monkeypatch, blas_count, environment, expected):
    monkeypatch.setattr(threads, "n_cores", lambda: 4)
    monkeypatch.setattr(blas, "single_threaded", lambda: nullcontext(blas_count))
    monkeypatch.setenv("OMP_NUM_THREADS", environment)
    with CPU.running(None):
        assert CPU.n_threads == expected


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux limits")
@pytest.mark.parametrize("kind, used", [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_a_ulimit_bounds_the_budget(kind, used):
    process, kind = memory.psutil.Process(os.getpid()), getattr(memory.psutil, kind)
    before = process.rlimit(kind)
    process.rlimit(kind, (getattr(process.memory_info(), used) + 2**29, before[1]))
    try:
        assert memory.available_bytes() == pytest.approx(2**29, rel=0.1)
    finally:
        process.rlimit(kind, before)


@pytest.mark.parametrize(
    "membership, folder, limit, usage, prefix",
    [
        ("0::/job/step", "job", "memory.max", "memory.current", ""),
        ("0::/job", "job", "memory.high", "memory.current", ""),
        ("4:memory:/outside\n3:cpu:/", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
)
def test_a_container_limit_bounds_the_budget(tmp_path, monkeypatch, membership, folder, limit, usage, prefix):
    """Others have filled it, but a part of that is cached files."""
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / folder).mkdir()
    for name in limit, usage:
        (tmp_path / folder / name).write_text(f"{2**34}\n")
    stat = f"anon {2**33}\n{prefix}active_file {2**27}\n{prefix}inactive_file {2**27}\n"
    (tmp_path / folder / "memory.stat").write_text(stat)
    (tmp_path / "memory.max").write_text("max\n")
    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    assert memory.available_bytes() == pytest.approx(2**28, rel=0.1)
    assert Budget.of(CPU, None).allow(2**40) <= 1.1 * 2**26
    assert Budget.of(CPU, 2**40).allow(2**40) <= 2**28


def test_one_fit_on_each_core_takes_no_more_than_one_on_all():
    with CPU.running(1):
        assert CPU.fair_share() * n_cores() == pytest.approx(1 / 4)


def test_blas_is_held_and_restored_whichever_thread_leaves_last():
    entered, may_leave, before = threading.Event(), threading.Event(), blas_threads()

    def outstay():
        with CPU.running(1):
            entered.set()
            may_leave.wait()

    thread = threading.Thread(target=outstay)
    with CPU.running(1):
        thread.start()
        entered.wait()
    held = blas_threads()
    may_leave.set()
    thread.join()
    assert (held, blas_threads()) == (1, before)
