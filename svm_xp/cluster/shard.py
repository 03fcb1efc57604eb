"""What a worker holds of one Gram operator, and the tasks that it runs on that."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from svm_xp.backends import Array, Backend, DType, HostArray, backend_of, select_backend, to_host
from svm_xp.cluster.rows import stacked
from svm_xp.cluster.workers import this_worker
from svm_xp.gram import IndexMap, Plan, Source
from svm_xp.gram.factory import OPERATORS, embedded
from svm_xp.gram.operator import Terms
from svm_xp.gram.plan import cached_if_useful, gains_from_float32
from svm_xp.kernels import KernelSpec
from svm_xp.kernels.formulas import FeatureKernel
from svm_xp.kernels.points import Points
from svm_xp.runtime.budget import Budget

OWN_MEMORY_SHARE = 1 / 3  # Of what a worker's own limit leaves. Dask starts to spill before the limit.


class Resources(NamedTuple):
    """Of each worker. None stands for what it has."""

    device: str
    n_threads: int | None
    cache_bytes: float | None

    @property
    def is_cpu(self) -> bool:
        return self.device == "cpu"


class Setup(NamedTuple):
    """All that each process needs to set up one and the same kernel."""

    spec: KernelSpec
    zero_sum: bool
    sample: Any  # Of the rows. It fixes the origin, which all must share.
    n_rows: int
    columns: HostArray | None  # Those in use, if sparse rows have more columns than entries.
    resources: Resources

    @property
    def sample_rows(self) -> HostArray:
        """The sample's rows, repeated so that they stand for data of the whole size."""
        count = min(self.n_rows, 2**13)
        return np.arange(count) * self.sample.shape[0] // count

    def kernel(self, backend: Backend) -> Any:
        kernel = self.spec.bind(
            backend, on_device(self.sample, backend), self.sample_rows, training=True, zero_sum=self.zero_sum
        )
        assert isinstance(kernel, FeatureKernel)
        kernel.centring.columns = self.columns
        return kernel


class Parcel(NamedTuple):
    """`Terms` for the workers. Beside it go *pieces*, which one below the other are the data of the rows `carried`."""

    rows: HostArray
    weights: HostArray
    carried: HostArray


class Summary(NamedTuple):
    """What the client must know of a shard's points."""

    size: HostArray
    noise: HostArray
    eps: float | None  # None in full precision.
    held_bytes: int
    cache_rows: int
    budget_bytes: int


@dataclass
class Shard:
    """Its operator and cache are made on first use, so Dask can move or spill it without them."""

    X: Any
    rows: HostArray  # Of X.
    index: IndexMap
    setup: Setup
    plan: Plan
    is_quick: bool
    skippable_share: float
    outer_bytes: int | None  # What outer operators hold, if this one is shrunken.

    def __reduce__(self) -> Any:
        return Shard, tuple(getattr(self, field.name) for field in fields(self))

    def __sizeof__(self) -> int:
        """About that of its points, so that Dask does not take it for cheap to move."""
        stored = self.X.nnz if sp.issparse(self.X) else self.X.size
        return 4 * stored * len(self.rows) // self.X.shape[0]

    def __post_init__(self) -> None:
        self._lock = threading.Lock()

    @cached_property
    def backend(self) -> Backend:
        return select_backend(backend_of(None), self.setup.resources.device)

    @contextmanager
    def running(self) -> Iterator[Any]:
        """Hold the worker's device and threads, and yield the operator."""
        with self._lock, self.backend.running(self.setup.resources.n_threads or this_worker().state.nthreads):
            yield self._gram_and_dtype[0]

    @cached_property
    def _gram_and_dtype(self) -> tuple[Any, DType]:
        backend, kernel, limit = self.backend, self.setup.kernel(self.backend), self.setup.resources.cache_bytes
        if limit is None and this_worker().memory_manager.memory_limit and not backend.has_own_memory:
            limit = OWN_MEMORY_SHARE * backend.free_bytes()
        budget = Budget.of(backend, limit).less(self.outer_bytes or 0)
        X, rows = self.X, self.rows
        if backend.has_own_memory and not sp.issparse(X):
            X, rows = backend.array(X[rows]), np.arange(len(rows))
        source = Source(kernel, X, rows, self.skippable_share)
        embedding, dtype = embedded(source, quick=self.is_quick and gains_from_float32(kernel, np.inf), may_round=True)
        plan = cached_if_useful(self.plan, kernel, embedding.points, budget, is_shrunken=self.outer_bytes is not None)
        gram = OPERATORS[plan.operator](source, embedding, self.index, budget, plan)
        gram.is_whole = False  # A working set may be larger than one shard, but never takes all of it.
        return gram, dtype

    def embed(self, X: Any, *, exact: bool = False) -> Points:
        """Any rows as points that can meet the shard's own."""
        gram, dtype = self._gram_and_dtype
        data, dtype = on_device(X, self.backend), self.backend.real if exact else dtype
        return gram.kernel.embed(data, np.arange(X.shape[0]), dtype).points

    def terms(self, parcel: Parcel, pieces: Sequence[Any], *, exact: bool = False) -> Terms:
        return Terms(parcel.rows, parcel.weights, finder(parcel.carried, self.embed(stacked(pieces), exact=exact).take))


def finder(rows: HostArray, take: Callable[[HostArray], Any]) -> Callable[[HostArray], Any]:
    """`take` by row number, where it takes by place among `rows`."""
    order = np.argsort(rows)
    in_order = rows[order]
    return lambda wanted: take(order[np.searchsorted(in_order, wanted)])


def on_device(X: Any, backend: Backend) -> Any:
    return X if sp.issparse(X) else backend.array(X)


def summary(shard: Shard) -> Summary:
    with shard.running() as gram:
        (points, size, noise), budget_bytes = gram.embedding, gram.budget.allow(2**60)
        eps = None if gram.is_precise else points.eps
        return Summary(size, noise, eps, gram.held_bytes, gram.plan.cache_rows, budget_bytes)


def plus_product(
    shard: Shard,
    total: Array,
    chosen: HostArray | None,
    negligible: float,
    views: HostArray,
    parcel: Parcel,
    pieces: Sequence[Any],
) -> HostArray:
    """`total` plus the parcel's sums at the shard's variables, or exactly at the `chosen` ones."""
    with shard.running() as gram:
        if chosen is None:
            return total + to_host(gram.sums(views, shard.terms(parcel, pieces)))
        total = total + np.zeros(chosen.shape)
        if chosen.any():
            problems, positions, sums = gram.exact_sums(
                views, shard.terms(parcel, pieces, exact=True), chosen, negligible
            )
            total[problems, positions] += to_host(sums)
        return total
