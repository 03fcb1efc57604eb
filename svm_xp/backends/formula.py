"""Kernel entries as a backend sees them: a formula, and the rows on each side."""

from typing import Any, NamedTuple, Protocol


class Formula(NamedTuple):
    """A comparison of two points, then a function of that."""

    function: str | None = None  # "pow", to the `degree`, or an elementwise function of the Array API.
    degree: int = 0
    # With 0 the comparison is `z_i @ z_j + u_i + u_j`, and otherwise `-sum(|z_i - z_j| ** power) / power`.
    power: int = 0


class Chosen(NamedTuple):
    """Rows of packed points or of a matrix: `rows[p]` for problem `p`, or `rows[0]` for all, or else every row."""

    data: Any
    rows: Any = None


class Gatherer(Protocol):
    """It gives what `Kernel.fill` and `Kernel.sums` define for a whole batch of problems at once, and copies no rows.

    Sources are the left side. With no formula, they are rows of a stored matrix, and targets are its columns.
    """

    def entries_into(self, formula: Formula | None, sources: Chosen, targets: Chosen, out: Any) -> None:
        """`out` is `(problems, sources, targets)`."""

    def sums(self, formula: Formula | None, sources: Chosen, targets: Chosen, weights: Any) -> Any:
        """`(problems, targets)` in full precision, for `(problems, sources)` weights."""
