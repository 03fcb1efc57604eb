"""The Gram matrix as the solver sees it: an operator for a batch of problems on shared rows."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from svm_xp.backends import Array, DType, HostArray, to_host
from svm_xp.kernels.blocks import build_blocks
from svm_xp.kernels.budget import Budget
from svm_xp.kernels.formulas import Embedding, Kernel
from svm_xp.kernels.points import Points, spans

GOLDEN_RATIO = (1 + 5**0.5) / 2


def overflow_error() -> ValueError:
    return ValueError(
        "The kernel's values overflow: they, or their sums, are too large or not finite. Scale X (for "
        "example with StandardScaler), or lower gamma, degree or C."
    )


class Layouts:
    """Which row each variable of a problem stands for.

    The rows are cut into segments, such as classes. A layout lists one or two segments, each
    padded to a common width. Problems with the same layout, such as folds, share every entry.
    """

    def __init__(self, starts: HostArray, segments: HostArray) -> None:
        self.starts, self.segments = starts, segments  # (n_segments + 1,) and (n_layouts, parts)
        lengths = starts[1:] - starts[:-1]
        self.width = int(lengths.max())
        within = np.arange(self.width)
        real = within < lengths[:, None]
        self.segment_rows = starts[:-1, None] + within * real  # Padding repeats the first row.
        self.rows = self.segment_rows[segments].reshape(len(segments), -1)
        self.real = real[segments].reshape(self.rows.shape)
        # Regression has two variables for each row, so it lists one segment twice.
        self.copies = segments.shape[1] if segments[0, 0] == segments[0, -1] else 1

    def rows_at(self, layouts: HostArray, positions: HostArray) -> HostArray:
        """The rows that each problem's `positions` stand for."""
        return self.rows.take(layouts[:, None] * self.rows.shape[1] + positions)


class Source(NamedTuple):
    """The rows `X[rows]` under a kernel."""

    kernel: Kernel
    X: Any
    rows: HostArray

    def embed(self, dtype: DType) -> Embedding:
        return self.kernel.embed(self.X, self.rows, dtype)

    def take(self, rows: HostArray) -> "Source":
        return self._replace(rows=self.rows[rows])


class Gram(ABC):
    """Calls name a problem by its layout, and a variable by its position in that."""

    working_set_size: int

    def __init__(
        self, source: Source, embedding: Embedding, layouts: Layouts, budget: Budget, *, is_restricted: bool = False
    ) -> None:
        self.source, self.embedding, self.layouts, self.budget = source, embedding, layouts, budget
        self.kernel, self.backend = source.kernel, source.kernel.backend
        self.n_variables = layouts.rows.shape[1]
        self.noise = embedding.noise
        sample = np.sort(self.noise[:: 1 + len(self.noise) // 64])
        self.typical_noise = float(sample[len(sample) // 2])
        self.is_restricted = is_restricted
        self.has_neighbourhoods = self.kernel.is_local and len(layouts.rows) == 1
        self._set_up()

    @abstractmethod
    def _set_up(self) -> None:
        """Choose `working_set_size`, and start afresh whatever is computed from the points."""

    @property
    def points(self) -> Points:
        return self.embedding.points

    @property
    def is_precise(self) -> bool:
        """Whether entries have the full precision of the device."""
        return bool(self.points.dtype == self.backend.real)

    @property
    def eps(self) -> float:
        rounding = self.backend.eps if self.is_precise else float(np.finfo(np.float32).eps)
        return max(rounding, self.kernel.entry_error)

    def promote(self) -> None:
        """Serve entries in full precision from now on."""
        if not self.is_precise:
            self.embedding = self.source.embed(self.backend.real)
            self._set_up()

    def precise_points(self, rows: HostArray) -> Points:
        if self.is_precise:
            return self.points.take(rows)
        return self.source.take(rows).embed(self.backend.real).points

    def block(self, layouts: HostArray, positions: Array) -> Array:
        """The square matrix of each problem's working set: `(problems, size, size)`."""
        rows = self.backend.pick(self._device_rows, self.backend.array(layouts[:, None]), positions)
        return build_blocks(*self._served(), rows, rows)

    @abstractmethod
    def product(self, layouts: HostArray, positions: HostArray, changes: HostArray) -> Array:
        """`K[:, positions[p]] @ changes[p]` for each problem: `(problems, n_variables)`."""

    def whole_rows(self, positions: Array) -> Array:
        """`K[positions]` in the only layout."""
        rows, (kernel, points) = self._device_rows[0, :], self._served()
        return self.backend.xp.take(kernel.entries(points.take(rows[positions]), points), rows, axis=1)

    def _served(self) -> tuple[Kernel, Points]:
        """The quickest way to entries."""
        return self.kernel, self.points

    def restricted(self, positions: HostArray) -> "Gram":
        """The operator for some variables of the only layout. One that holds everything is never asked."""
        raise NotImplementedError

    def expect(self, layouts: HostArray, positions: HostArray, likely: HostArray) -> None:  # noqa: B027
        """A hint that the variables marked `likely` will change again after their next product."""

    def expect_all(self) -> None:  # noqa: B027
        """A hint that every variable that changes will change again."""

    def expect_violators(self, count: int) -> None:  # noqa: B027
        """A hint that this many variables violate, and so may yet change."""

    def exact_product(self, layout: int, beta: HostArray, positions: HostArray) -> HostArray:
        """`K[positions] @ beta[p]` in full precision, for problems of one layout."""
        rows = self.layouts.rows[layout]
        targets, target_of = np.unique(rows[positions], return_inverse=True)
        sources, weights = sum_by_row(np.broadcast_to(rows, beta.shape), beta)
        if not sources.size:
            return np.zeros((len(beta), len(positions)))
        # Summed class by class, weights of one sign would pile up and round away digits. This order mixes evenly.
        mixed = np.argsort(np.arange(len(sources)) * GOLDEN_RATIO % 1)
        vectors, weights = self.precise_points(sources[mixed]), self.backend.array(weights.T[mixed])
        # Precise points are copies, so only a few tiles' worth is made at a time.
        bands = spans(len(targets), 4 * self.backend.tile_entries // max(1, self.kernel.stacked_width))
        sums = [to_host(self.kernel.product(self.precise_points(targets[band]), vectors, weights)) for band in bands]
        return np.concatenate(sums).T[:, target_of]

    @cached_property
    def _device_rows(self) -> Array:
        return self.backend.array(self.layouts.rows)


def sum_by_row(rows: HostArray, values: HostArray) -> tuple[HostArray, HostArray]:
    """The distinct rows that have a value, and a dense `(problems, distinct)` table of the values."""
    places = np.flatnonzero(values != 0)
    problem, own_rows = places // values.shape[1], rows.take(places)
    present = np.bincount(own_rows) > 0
    distinct, column = np.flatnonzero(present), np.cumsum(present)[own_rows] - 1
    shape = len(values), len(distinct)
    table = np.bincount(problem * shape[1] + column, values.take(places), shape[0] * shape[1])
    table = table.reshape(shape)
    used = table.any(axis=0)  # A row's two variables can cancel.
    return (distinct, table) if used.all() else (distinct[used], table[:, used])
