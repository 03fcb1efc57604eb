"""The threads of one fit or prediction, with BLAS held to one thread while they run."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache, cached_property
from typing import Any

import joblib

from svm_xp.backends import blas


n_cores = cache(joblib.cpu_count)


class Team:
    """The calling thread and `size - 1` helpers, which start only when there is work for them."""

    def __init__(self, size: int) -> None:
        self.size, self.name = size, f"svm_xp-{id(self)}-"

    @cached_property
    def helpers(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self.size - 1, self.name, blas.limit_this_thread)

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
            for thread in threading.enumerate():  # The pool misses one that Ctrl-C caught starting.
                if thread.name.startswith(self.name) and thread.is_alive():
                    thread.join()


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
    outer = current_team.get()
    with blas.single_threaded() as blas_threads:
        team = Team(
            n_cores()
            if n_threads == -1
            else n_threads or (outer.size if outer is not ALONE else blas_threads) or n_cores()
        )
        try:
            current_team.set(team)
            yield
        finally:
            current_team.set(outer)
            team.close()
