"""The memory that a fit may spend on kernel values."""

from collections.abc import Callable
from functools import cached_property
from typing import Protocol

MIN_BUDGET_BYTES = 32 * 2**20  # One block of 1,024 variables in float64, and room to work on it.


class Machine(Protocol):
    def free_bytes(self) -> int: ...

    def fair_share(self) -> float: ...

    def largest_share(self) -> float: ...


class Budget:
    """The machine is asked what it can spare only once a fit wants more than the minimum."""

    def __init__(self, find_total_bytes: Callable[[], float]) -> None:
        self._find_total_bytes = find_total_bytes

    @classmethod
    def of(cls, backend: Machine, limit_bytes: float | None) -> "Budget":
        """A user's limit, as far as the machine has the memory, or else what it can spare."""

        def find_total_bytes() -> float:
            if limit_bytes is not None:
                return min(limit_bytes, backend.largest_share() * backend.free_bytes())
            spare = max(1, int(backend.free_bytes() * backend.fair_share()))
            # Three leading bits, so that small changes in free memory leave a fit the same to the bit.
            dropped = max(0, spare.bit_length() - 3)
            return spare >> dropped << dropped

        return cls(find_total_bytes)

    def allow(self, wanted_bytes: float, share: float = 1.0) -> int:
        """As much of `wanted_bytes` as fits in a `share` of the budget."""
        if wanted_bytes <= share * MIN_BUDGET_BYTES:
            return int(wanted_bytes)
        return int(min(wanted_bytes, share * self._total_bytes))

    def less(self, held_bytes: int) -> "Budget":
        return Budget(lambda: self._total_bytes - held_bytes)

    def split(self, n_shares: int) -> "Budget":
        return Budget(lambda: self._total_bytes / n_shares)

    @cached_property
    def _total_bytes(self) -> float:
        return max(self._find_total_bytes(), MIN_BUDGET_BYTES)
