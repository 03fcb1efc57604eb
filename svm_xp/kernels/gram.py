"""The Gram matrix as the solver sees it: an operator for a batch of problems on shared rows."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np

from svm_xp.backends import Array, HostArray, to_host
from svm_xp.kernels.formulas import Embedding, Kernel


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


class Gram(ABC):
    """Calls name a problem by its layout, and a variable by its position in that."""

    working_set_size: int

    def __init__(self, kernel: Kernel, X: Any, rows: HostArray, layouts: Layouts, *, fast: bool) -> None:
        """Serve `X[rows]`: in float32 if `fast` allows it and the kernel's values do."""
        self.kernel, self.backend, self.X, self.data_rows = kernel, kernel.backend, X, rows
        self.layouts = layouts
        self.n_variables = layouts.rows.shape[1]
        fast = fast and kernel.may_use_float32
        embedding = kernel.embed(X, rows, self.backend.xp.float32 if fast else self.backend.real)
        if not embedding.size.max() < np.finfo(self.backend.host_real).max ** 0.48:
            raise overflow_error()
        self.points, self.noise = embedding.points, embedding.noise
        self.typical_noise = float(np.sort(self.noise[:: 1 + len(rows) // 64])[min(len(rows), 64) // 4])
        if not embedding.suits_float32():
            self.promote()

    @property
    def is_precise(self) -> bool:
        """Whether entries have the full precision of the device."""
        return bool(self.points.dtype == self.backend.real)

    @property
    def eps(self) -> float:
        return self.backend.eps if self.is_precise else float(np.finfo(np.float32).eps)

    def promote(self) -> None:
        """Serve entries in full precision from now on."""
        if not self.is_precise:
            self.points = self.precise(np.arange(len(self.data_rows))).points
            self._forget_entries()

    def precise(self, rows: HostArray) -> Embedding:
        return self.kernel.embed(self.X, self.data_rows[rows], self.backend.real)

    def precise_points(self, rows: HostArray) -> Any:
        return self.points.take(rows) if self.is_precise else self.precise(rows).points

    def block(self, layouts: HostArray, positions: Array) -> Array:
        """The square matrix of each problem's working set: `(problems, size, size)`."""
        rows = self._device_rows[self.backend.array(layouts[:, None]), positions]
        return self.kernel.blocks(self.points, rows, rows)

    @abstractmethod
    def product(self, layouts: HostArray, positions: HostArray, changes: HostArray) -> Array:
        """`K[:, positions[p]] @ changes[p]` for each problem: `(problems, n_variables)`."""

    def exact_product(self, layout: int, beta: HostArray, positions: HostArray) -> HostArray:
        """`K[positions] @ beta[p]` in full precision, for problems of one layout."""
        rows = self.layouts.rows[layout]
        targets, target_of = np.unique(rows[positions], return_inverse=True)
        sources, weights = sum_by_row(np.broadcast_to(rows, beta.shape), beta)
        if not sources.size:
            return np.zeros((len(beta), len(positions)))
        points = self.precise_points(targets), self.precise_points(sources)
        return to_host(self.kernel.product(*points, self.backend.array(weights.T))).T[:, target_of]

    def _forget_entries(self) -> None:  # noqa: B027
        """Drop whatever was computed from the points."""

    @cached_property
    def _device_rows(self) -> Array:
        return self.backend.array(self.layouts.rows)


def sum_by_row(rows: HostArray, values: HostArray) -> tuple[HostArray, HostArray]:
    """The distinct rows that have a value, and a dense `(problems, distinct)` table of the values."""
    problem, place = np.nonzero(values)
    distinct, column = np.unique(rows[problem, place], return_inverse=True)
    shape = len(values), len(distinct)
    table = np.bincount(problem * shape[1] + column, values[problem, place], shape[0] * shape[1])
    table = table.reshape(shape)
    used = table.any(axis=0)  # A row's two variables can cancel.
    return (distinct, table) if used.all() else (distinct[used], table[:, used])
