"""The threads of one fit or prediction, with BLAS held to one thread while they run."""

import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar, copy_context
from functools import cache, cached_property
from typing import Any

import joblib

from svm_xp.runtime import blas

n_cores = cache(joblib.cpu_count)  # It respects affinity and a container's CPU quota.
WAKE_SECONDS = 0.05  # On Windows, Ctrl-C does not end a wait that has no timeout.


class Team:
    """At most `size` threads at work: the caller, and helpers that start only when they are needed."""

    def __init__(self, size: int) -> None:
        self.size, self.name = size, f"svm_xp-{id(self)}-"
        self.job_threads: list[None] = []  # An entry for each thread that is taking jobs.
        self.jobs_at_once = 1

    @cached_property
    def helpers(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self.size, self.name, blas.limit_this_thread)

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        if min(self.size, len(items)) <= 1:
            return [stop_if_abandoned() or function(item) for item in items]
        # A map inside it runs in its own thread, helped or not: how work is cut must not depend on timing.
        work = SharedWork(function, items, ALONE)
        n_helpers = min(self.size - max(1, len(self.job_threads)), len(items) - 1)
        with work.ending_together():
            helping = [self.helpers.submit(copy_context().run, work.take_items) for _ in range(n_helpers)]
            copy_context().run(work.take_items)
            _wait_for([helper for helper in helping if not helper.cancel()])
        return work.results

    def map_jobs(self, function: Callable[[Any], Any], items: Sequence[Any], at_once: int) -> list[Any]:
        """The caller only waits, so that every thread that runs out of jobs can help with the others' maps."""
        if at_once == 1:
            return [function(item) for item in items]
        work = SharedWork(function, items, self)

        def take_jobs() -> None:
            work.take_items()
            self.job_threads.pop()

        self.job_threads += [None] * at_once
        self.jobs_at_once = at_once
        with work.ending_together():
            _wait_for([self.helpers.submit(copy_context().run, take_jobs) for _ in range(at_once)])
        self.jobs_at_once = 1
        return work.results

    def close(self) -> None:
        if "helpers" in vars(self):
            self.helpers.shutdown(cancel_futures=True)
            # The pool loses track of a thread that Ctrl-C caught starting. It ends as soon as it runs.
            for _ in range(500):
                if not any(thread.name.startswith(self.name) for thread in threading.enumerate()):
                    break
                time.sleep(0.001)


class SharedWork:
    """The items of one map, which any number of threads take in turn. The first failure ends it, and the maps in it."""

    def __init__(self, function: Callable[[Any], Any], items: Sequence[Any], inner_team: Team) -> None:
        self.function, self.items, self.inner_team = function, items, inner_team
        self.results: list[Any] = [None] * len(items)
        self.failures: list[BaseException] = []
        self._tickets = itertools.count()

    def take_items(self) -> None:
        current_team.set(self.inner_team)
        _enclosing_failures.set((*_enclosing_failures.get(), self.failures))
        try:
            while (index := next(self._tickets)) < len(self.items):
                stop_if_abandoned()
                self.results[index] = self.function(self.items[index])
        except BaseException as error:
            self.failures.append(error)

    @contextmanager
    def ending_together(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # Ctrl-C, while starting the helpers or waiting for them.
            self.failures.append(error)
            raise
        if self.failures:
            raise self.failures[0]


ALONE = Team(1)
current_team: ContextVar[Team] = ContextVar("team", default=ALONE)
_enclosing_failures: ContextVar[tuple[list[BaseException], ...]] = ContextVar("failures", default=())


def stop_if_abandoned() -> Any:
    """Raise if another thread has met an error or Ctrl-C in a map that this one works for."""
    if any(_enclosing_failures.get()):
        raise CancelledError


def _wait_for(futures: list[Future[None]]) -> None:
    while futures and wait(futures, WAKE_SECONDS).not_done:
        pass


@contextmanager
def team_of(n_threads: int | None) -> Iterator[None]:
    """Make a team current. `None` takes the size of the team around it, or the default."""
    outer = current_team.get()
    with blas.single_threaded() as blas_threads:
        if n_threads is None:
            n_threads = _default_size(blas_threads) if outer is ALONE else outer.size
        team = Team(n_cores() if n_threads == -1 else n_threads)
        try:
            current_team.set(team)
            yield
        finally:
            current_team.set(outer)
            team.close()


def lent_to_blas() -> AbstractContextManager[None]:
    """For the caller's own code. Inside a `map`, the other threads are at work, so nothing is lent."""
    return blas.PROCESS_LIMIT.raised_to(current_team.get().size)


def _default_size(blas_threads: int | None) -> int:
    """BLAS's thread count, which joblib lowers in its workers, within the cores that we may use.

    Where BLAS does not tell its count, as on macOS, joblib's limit is still in OMP_NUM_THREADS.
    """
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(blas_threads or (int(limit) if limit.isdigit() else 0) or n_cores(), n_cores())
