"""Hold BLAS to one thread while ours run, and give its threads back afterwards."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController


@cache
def _libraries(*, per_thread: bool) -> list[Any]:
    """MKL, and a BLAS on OpenMP, have a limit for each thread. The others have one for the process."""
    found = ThreadpoolController().select(user_api="blas").lib_controllers
    return [
        lib
        for lib in found
        if per_thread == (lib.internal_api == "mkl" or getattr(lib, "threading_layer", "") == "openmp")
    ]


def _counts(*, per_thread: bool) -> list[int]:
    return [library.get_num_threads() or 1 for library in _libraries(per_thread=per_thread)]


def _set(counts: list[int] | None, *, per_thread: bool) -> None:
    """Set each library's count, or with None all to 1."""
    for number, library in enumerate(_libraries(per_thread=per_thread)):
        # From version 3.8, threadpoolctl lets only one thread at a time set OpenBLAS's count, and ignores the rest.
        owned = hasattr(library, "clear_controlling_thread")
        if owned:
            library.clear_controlling_thread(force=True)
        library.set_num_threads(counts[number] if counts else 1)
        if owned:
            library.clear_controlling_thread()


def limit_this_thread() -> None:
    _set(None, per_thread=True)


class ProcessLimit:
    """The first call in lowers the process-wide counts, and the last one out restores them."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.holders: set[object] = set()
        self.original: list[int] = []

    def acquire(self, holder: object) -> list[int]:
        with self.lock:
            self.holders.add(holder)
            if not self.original:
                self.original = _counts(per_thread=False)
                _set(None, per_thread=False)
            return self.original

    def release(self, holder: object) -> None:
        with self.lock:
            self.holders.discard(holder)
            if self.original and not self.holders:
                _set(self.original, per_thread=False)
                self.original = []

    @contextmanager
    def raised_to(self, n_threads: int) -> Iterator[None]:
        """Lend BLAS some of its threads again, unless another call counts on the limit."""
        with self.lock:
            if is_lent := len(self.holders) == 1 and n_threads > 1:
                _set([min(count, n_threads) for count in self.original], per_thread=False)
        try:
            yield
        finally:
            with self.lock:
                if is_lent and self.original:
                    _set(None, per_thread=False)

    def forget_holders(self) -> None:
        """A forked child inherits the parent's calls but not the threads that would end them."""
        self.lock, self.holders = threading.Lock(), set()
        self.release(None)


PROCESS_LIMIT = ProcessLimit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=PROCESS_LIMIT.forget_holders)


@contextmanager
def single_threaded() -> Iterator[int | None]:
    """Yield the number of threads that BLAS had before anyone held it, if it says."""
    holder, own = object(), _counts(per_thread=True)
    try:
        shared = PROCESS_LIMIT.acquire(holder)
        limit_this_thread()
        yield min(own + shared, default=None)
    finally:
        _set(own, per_thread=True)
        PROCESS_LIMIT.release(holder)
