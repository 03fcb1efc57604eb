"""The threads of one fit or prediction, with BLAS held to one thread while they run."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache, cached_property
from typing import Any

import joblib

from svm_xp.backends import blas

n_cores = cache(joblib.cpu_count)


class Team:
    """At most `size` threads at work: the caller, and helpers that start only when they are needed."""

    def __init__(self, size: int) -> None:
        self.size, self.name = size, f"svm_xp-{id(self)}-"
        self.failures: list[BaseException] = []  # The first one ends all the team's work.
        self.job_threads: list[None] = []  # An entry for each thread that is taking jobs.
        self.jobs_at_once = 1

    @cached_property
    def helpers(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self.size, self.name, blas.limit_this_thread)

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        if min(self.size, len(items)) <= 1:
            return [stop_if_abandoned() or function(item) for item in items]
        # A map inside it runs in its own thread, helped or not: how work is cut must not depend on timing.
        work, results = self._shared_work(function, items, ALONE)
        n_helpers = min(self.size - max(1, len(self.job_threads)), len(items) - 1)
        with self._ending_together():
            helping = [self.helpers.submit(copy_context().run, work) for _ in range(n_helpers)]
            copy_context().run(work)
            for helper in helping:
                if not helper.cancel():
                    helper.result()
        return results

    def map_jobs(self, function: Callable[[Any], Any], items: Sequence[Any], at_once: int) -> list[Any]:
        """The caller only waits, so that every thread that runs out of jobs can help with the others' maps."""
        if at_once == 1:
            return [function(item) for item in items]
        work, results = self._shared_work(function, items, self)

        def take_jobs() -> None:
            work()
            self.job_threads.pop()

        self.job_threads += [None] * at_once
        self.jobs_at_once = at_once
        with self._ending_together():
            wait([self.helpers.submit(copy_context().run, take_jobs) for _ in range(at_once)])
        self.jobs_at_once = 1
        return results

    def _shared_work(
        self, function: Callable[[Any], Any], items: Sequence[Any], inner: "Team"
    ) -> tuple[Callable[[], None], list[Any]]:
        """A function with which any number of threads take items until none is left, and its results."""
        results: list[Any] = [None] * len(items)
        tickets = itertools.count()

        def work() -> None:
            current_team.set(inner)
            _failures.set(self.failures)
            try:
                while not self.failures and (index := next(tickets)) < len(items):
                    results[index] = function(items[index])
            except BaseException as error:
                self.failures.append(error)

        return work, results

    @contextmanager
    def _ending_together(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # Ctrl-C, while starting the helpers or waiting for them.
            self.failures.append(error)
            raise
        if self.failures:
            raise self.failures[0]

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
    """Raise if another thread of the team has met an error or Ctrl-C."""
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
