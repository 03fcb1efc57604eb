"""What ends a fit from outside, and who watches it."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from svm_xp.runtime.budget import Budget

NO_LIMIT = 2**62  # On steps or effort.


@dataclass(frozen=True)
class Limits:
    budget: Budget
    max_steps: int  # For each problem.
    shrinking: bool = True
    deadline: float | None = None  # On the clock of `time.monotonic`, for the whole fit.
    # Told the largest gap, the problems done and the support vectors of the current batch.
    report: Callable[[float, int, int], None] | None = None

    def expired(self) -> bool:
        return self.deadline is not None and time.monotonic() >= self.deadline
