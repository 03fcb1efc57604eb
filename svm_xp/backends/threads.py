"""The threads of one fit or prediction, with BLAS held to one thread while they run."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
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
            return [stop_if_abandoned() or function(item) for item in items]
        results: list[Any] = [None] * len(items)
        tickets, failures = itertools.count(), list[BaseException]()

        def work() -> None:
            current_team.set(ALONE)  # A map inside a map runs in its own thread.
            _failures.set(failures)
            try:
                while not failures and (index := next(tickets)) < len(items):
                    results[index] = function(items[index])
            except BaseException as error:
                failures.append(error)

        try:
            n_helpers = min(self.size, len(items)) - 1
            helping = [self.helpers.submit(copy_context().run, work) for _ in range(n_helpers)]
            copy_context().run(work)
            for helper in helping:
                if not helper.cancel():
                    helper.result()
        except BaseException as error:  # Ctrl-C, while starting the helpers or waiting for them.
            failures.append(error)
            raise
        if failures:
            raise failures[0]
        return results

    def close(self) -> None:
        if "helpers" in vars(self):
            self.helpers.shutdown(cancel_futures=True)
            # The pool loses track of a thread that Ctrl-C caught starting. It ends as soon as it runs.
            for _ in range(500):
                if not any(thread.name.startswith(self.name) for thread in threading.enumerate()):
                    break
                time.sleep(0.001)


ALONE = Team(1)
current_team: ContextVar[Team] = ContextVar("team", default=ALONE)
_failures: ContextVar[Sequence[BaseException]] = ContextVar("failures", default=())


def stop_if_abandoned() -> Any:
    """Raise if another thread of the enclosing map has met an error or Ctrl-C."""
    if _failures.get():
        raise CancelledError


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
