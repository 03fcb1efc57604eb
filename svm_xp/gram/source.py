"""The data behind a Gram operator."""

from typing import Any, NamedTuple

from svm_xp.backends import DType, HostArray
from svm_xp.kernels.formulas import Embedding, Kernel


class Source(NamedTuple):
    """The rows `X[rows]` under a kernel."""

    kernel: Kernel
    X: Any
    rows: HostArray
    skippable_share: float = 0.0  # Of the entries, if the rows are ordered by place.

    def embed(self, dtype: DType) -> Embedding:
        return self.kernel.embed(self.X, self.rows, dtype)

    def take(self, rows: HostArray) -> "Source":
        return self._replace(rows=self.rows[rows])
