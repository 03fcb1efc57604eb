"""The threads of one fit or prediction, with BLAS held to one thread while they run."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache, cached_property
from typing import Any

import joblib
from threadpoolctl import ThreadpoolController


@cache
def _blas_libraries() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


n_cores = cache(joblib.cpu_count)


class BlasGuard:
    """BLAS's thread count is process-wide: the first call in lowers it, the last out restores it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.holders: set[object] = set()
        self.original: list[int] = []

    def acquire(self, holder: object) -> int:
        """Return the number of threads that BLAS had before anyone held it."""
        with self.lock:
            if not self.original:
                self.original = [library.get_num_threads() or 1 for library in _blas_libraries()]
            self.holders.add(holder)
            for library in _blas_libraries():
                library.set_num_threads(1)
            return min(self.original, default=n_cores())

    def release(self, holder: object) -> None:
        with self.lock:
            self.holders.discard(holder)
            if not self.holders:
                for library, count in zip(_blas_libraries(), self.original, strict=False):
                    library.set_num_threads(count)
                self.original = []

    def forget_holders(self) -> None:
        """A forked child inherits the parent's calls but not the threads that would end them."""
        self.lock, self.holders = threading.Lock(), set()
        if self.original:
            self.release(None)


BLAS_GUARD = BlasGuard()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=BLAS_GUARD.forget_holders)


class Team:
    """The calling thread and `size - 1` helpers, which start only when there is work for them."""

    def __init__(self, size: int) -> None:
        self.size = size

    @cached_property
    def helpers(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self.size - 1, thread_name_prefix="svm_xp")

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        if min(self.size, len(items)) <= 1:
            return [function(item) for item in items]
        results: list[Any] = [None] * len(items)
        waiting = list(reversed(range(len(items))))

        def work() -> None:
            current_team.set(ALONE)  # A map inside a map runs in its own thread.
            try:
                while (index := _pop(waiting)) is not None:
                    results[index] = function(items[index])
            finally:
                waiting.clear()  # After an error or Ctrl-C, the others stop at their next item.

        try:
            n_helpers = min(self.size, len(items)) - 1
            helping = [self.helpers.submit(copy_context().run, work) for _ in range(n_helpers)]
            copy_context().run(work)
        finally:
            waiting.clear()
        for helper in helping:
            if not helper.cancel():
                helper.result()
        return results

    def close(self) -> None:
        if "helpers" in vars(self):
            self.helpers.shutdown(cancel_futures=True)


def _pop(waiting: list[int]) -> int | None:
    try:
        return waiting.pop()
    except IndexError:
        return None


ALONE = Team(1)
current_team: ContextVar[Team] = ContextVar("team", default=ALONE)


@contextmanager
def team_of(n_threads: int | None) -> Iterator[None]:
    """Make a team current. `None` takes BLAS's thread count, which joblib lowers in its workers."""
    team, outer = Team(1), current_team.get()
    try:
        blas_threads = BLAS_GUARD.acquire(team)
        team.size = n_cores() if n_threads == -1 else n_threads or blas_threads
        current_team.set(team)
        yield
    finally:
        current_team.set(outer)
        try:
            team.close()
        finally:
            BLAS_GUARD.release(team)
