"""What a fit tells its user: a progress bar on request, and a warning if it did not converge."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sklearn.exceptions import ConvergenceWarning

from svm_xp.backends import HostArray
from svm_xp.solver import Status

REASONS = {
    Status.MAX_ITER: "it reached max_iter. Raise max_iter; with warm_start=True, the next fit resumes this one",
    Status.MAX_TIME: "it reached max_time. Raise max_time; with warm_start=True, the next fit resumes this one",
    Status.STALLED: "the gap stopped narrowing. Scale X (for example with StandardScaler), or lower C",
    Status.ROUNDING: (
        "rounding errors are as large as tol. Scale X (for example with StandardScaler), lower C, gamma or "
        "degree, or raise tol"
    ),
    Status.NO_MARGIN: (
        "the classes have no margin at this nu, or one too small to resolve, so the decision function is nearly flat. "
        "Raise nu or gamma, or lower tol by several orders"
    ),
}


def warn_unless_converged(status: HostArray, gap: HostArray, tol: float) -> None:
    failed = status.nonzero()[0]
    if failed.size:
        worst = failed[gap[failed].argmax()]
        warnings.warn(
            f"Solver terminated early in {failed.size} of {status.size} problems, with a KKT gap of "
            f"{gap[worst]:.3g} for tol={tol:g}: {REASONS[status[worst]]}.",
            ConvergenceWarning,
            stacklevel=4,
        )


def open_bar(**options: Any) -> Any:
    from tqdm.auto import tqdm  # Looking for a notebook is slow, and may warn.

    return type("Bar", (tqdm,), {"monitor_interval": 0})(**options)  # No thread outlives the fit.


class ProgressBar:
    """A batch counts as done in step with the logarithm of its gap, on the way to `tol`."""

    def __init__(self, bar: Any, tol: float) -> None:
        self.bar, self.tol = bar, tol
        self.n_before = self.n_current = self.n_support = 0
        self.first_gap = tol

    def start_batch(self, n_problems: int) -> None:
        self.n_before, self.n_current, self.first_gap = self.n_before + self.n_current, n_problems, self.tol

    def report(self, gap: float, n_done: int, n_support: int) -> None:
        self.first_gap = max(self.first_gap, gap)
        share = 1.0 if gap <= self.tol else math.log(self.first_gap / gap) / math.log(self.first_gap / self.tol)
        self._describe(gap, self.n_before + n_done, n_support)
        self.bar.update(max(0.0, self.n_before + max(n_done, share * self.n_current) - self.bar.n))

    def finish(self, gap: float, n_support: int) -> None:
        self.bar.n = self.bar.total
        self._describe(gap, self.bar.total, n_support)

    def _describe(self, gap: float, n_done: int, n_support: int) -> None:
        self.bar.set_postfix_str(
            f"gap {gap:.2g} (tol {self.tol:g}), {n_done}/{self.bar.total} problems, {n_support} support vectors",
            refresh=False,
        )


@contextmanager
def progress_bar(estimator: Any, n_problems: int) -> Iterator[ProgressBar | None]:
    if not estimator.verbose:
        yield None
        return
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
    with open_bar(total=n_problems, desc=type(estimator).__name__, bar_format=layout, miniters=0) as bar:
        yield ProgressBar(bar, estimator.tol)
