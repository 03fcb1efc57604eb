"""The workers of one fit, and the results that they hold for it."""

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, TypeAlias

import joblib

Future: TypeAlias = Any  # Dask's handle to a task's result.


def is_dask_collection(data: Any) -> bool:
    """A Dask array, frame or series."""
    return "dask" in sys.modules and hasattr(type(data), "to_delayed") and hasattr(data, "ndim")


def together(function: Callable[[list[Any]], Sequence[Any]], values: Sequence[Any]) -> list[Any]:
    """`values`, with one call of `function` applied to the Dask collections among them.

    Apart, each would repeat the steps that they share. If one is a shuffle, X and y would no longer match.
    """
    lazy = [value for value in values if is_dask_collection(value)]
    if not lazy:
        return list(values)
    values = [_repeatable(v) if is_dask_collection(v) and not _share_their_steps(lazy[0], v) else v for v in values]
    results = iter(function([value for value in values if is_dask_collection(value)]))
    return [next(results) if is_dask_collection(value) else value for value in values]


def _share_their_steps(first: Any, second: Any) -> bool:
    """Dask gives a conversion between frames and arrays, such as `.values`, its own copy of all earlier steps."""
    are_arrays = [hasattr(type(own), "chunks") for own in (first, second)]
    return bool(first.dask.layers.keys() & second.dask.layers.keys()) if all(are_arrays) else not any(are_arrays)


def _repeatable(collection: Any) -> Any:
    """Its value, which must be the same each time."""
    value = _computed_afresh(collection)
    if joblib.hash(value) != joblib.hash(_computed_afresh(collection)):
        raise ValueError(
            "y, sample_weight or groups comes out differently each time Dask computes it, as after an unseeded "
            "shuffle, and does not share that step with X. Their rows would not match. Call persist() on their common "
            "source before taking them from it, or seed the shuffle."
        )
    return value


def _computed_afresh(collection: Any) -> Any:
    """A cluster must forget the result at once, or it would answer the next request from its memory."""
    if (client := client_for(collection)) is None:
        return collection.compute()
    future = client.compute(collection, optimize_graph=False)  # Fused twice, its tasks' names would clash.
    try:
        value = future.result()
    finally:
        future.release()
    client.nthreads()  # Any request returns only once the release is on its way.
    return value


def computed(*values: Any) -> list[Any]:
    return together(lambda lazy: sys.modules["dask"].compute(*lazy), values)


def persisted(*values: Any) -> list[Any]:
    return together(lambda lazy: sys.modules["dask"].persist(*lazy), values)


def client_for(X: Any) -> Any:
    """The active client, if `X` is a Dask array or frame. A task gets none: waiting for other tasks could deadlock."""
    if "distributed" in sys.modules and is_dask_collection(X) and this_worker() is None:
        with suppress(ValueError):
            return sys.modules["distributed"].get_client()
    return None


def this_worker() -> Any:
    """The worker that runs this task, if it is one."""
    with suppress(ValueError):
        return import_module("distributed").get_worker()


class Workers:
    def __init__(self, client: Any) -> None:
        self.client, self.gather = client, client.gather
        self.futures: weakref.WeakSet[Future] = weakref.WeakSet()

    def addresses(self) -> list[str]:
        return sorted(self.client.nthreads())

    def compute(self, *collections: Any) -> list[Future]:
        futures = self.client.compute(list(collections))
        self.futures.update(futures)
        return futures

    def submit(self, address: str | None, function: Callable[..., Any], *arguments: Any) -> Future:
        """On that worker, or on any if it is gone."""
        # Dask would have large arguments scattered instead, but it cannot recover those.
        with import_module("dask").config.set({"distributed.admin.large-graph-warning-threshold": 2**62}):
            place = {"workers": [address], "allow_other_workers": True} if address else {}
            future = self.client.submit(function, *arguments, pure=False, **place)
        self.futures.add(future)
        return future


@contextmanager
def workers_of(client: Any) -> Iterator[Workers]:
    workers = Workers(client)
    try:
        yield workers
    finally:  # An error's traceback would keep the futures, and so their results, alive.
        for future in list(workers.futures):
            future.release()
