"""Kernel entries as a backend sees them: a formula, and the rows on each side."""

from enum import Enum
from typing import Any, NamedTuple, Protocol


class Distance(Enum):
    """A sum of one term for each feature."""

    SQUARED = "sqeuclidean"
    CITYBLOCK = "cityblock"
    CHI2 = "chi2"  # Between values of at least zero.

    @property
    def power(self) -> int:
        """The term of `x` and zero is `|x| ** power`."""
        return 2 if self is Distance.SQUARED else 1

    def terms(self, left: Any, right: Any, xp: Any) -> Any:
        differences = left - right
        if self is Distance.CHI2:  # Dividing first, nothing overflows. Two zeros give zero.
            return differences / (left + right + float(xp.finfo(left.dtype).smallest_normal)) * differences
        return differences * differences if self is Distance.SQUARED else xp.abs(differences)


class Formula(NamedTuple):
    """A comparison of two points, then a function of that."""

    # "pow" (to the `degree`), "tanimoto" (see `Backend.tanimoto`), or an elementwise function of the Array API.
    function: str | None = None
    degree: int = 0
    # With none the comparison is `z_i @ z_j + u_i + u_j`, and otherwise minus the distance, over its power.
    distance: Distance | None = None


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
