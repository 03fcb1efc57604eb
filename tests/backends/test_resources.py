"""Threads, BLAS's thread count and the memory limit."""

import threading

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from svm_xp.backends import backend_of, memory
from svm_xp.backends.threads import n_cores
from svm_xp.kernels import Budget

CPU = backend_of(None)


def blas_threads():
    return min(library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas")


@pytest.mark.parametrize("limit", [1, 2])
def test_the_team_follows_blas_and_gives_it_back(limit):
    with threadpool_limits(limit):
        with CPU.running(None), CPU.running(None):
            assert (CPU.n_threads, blas_threads()) == (limit, 1)
        assert blas_threads() == limit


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


@pytest.mark.parametrize(
    "membership, file",
    [("0::/job/step", "job/memory.max"), ("4:memory:/outside\n3:cpu:/", "memory/memory.limit_in_bytes")],
)
def test_a_container_limit_bounds_the_budget(tmp_path, monkeypatch, membership, file):
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_text(f"{memory.psutil.Process().memory_info().rss + 2**28}\n")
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
