"""Decide once, from the sizes and the backend's costs, how a group of problems is to be solved."""

from dataclasses import dataclass, replace
from typing import Literal

from svm_xp.gram.index_map import IndexMap
from svm_xp.gram.source import Source
from svm_xp.kernels.formulas import MAX_GATHERED_WIDTH, FeatureKernel, Kernel
from svm_xp.kernels.points import Points
from svm_xp.kernels.supplied import PrecomputedKernel
from svm_xp.runtime.budget import Budget

# Shares of the budget. The rest of it is for blocks, and for a shrunken problem.
WHOLE_SHARE, CACHE_SHARE, BLOCK_SHARE = 1 / 2, 3 / 4, 1 / 4
MIN_ROWS_PER_SET = 16  # In set sizes. With fewer rows, most variables would lie near another set.


@dataclass(frozen=True)
class Plan:
    # Where products come from: stored blocks, the kernel itself, a cache of rows, a whole matrix, or a `Gatherer`.
    operator: Literal["whole", "streamed", "cached", "matrix", "gathered"]
    set_size: int  # The variables in a working set, unless few violate.
    max_sets: int = 1  # The most working sets of one problem in a round: a power of two.
    cache_rows: int = 0
    cache_at_first_request: bool = False
    max_size: int = 0  # A set may grow to this size, to hold all the free variables.
    size_step: int = 8  # A working set's size is a multiple of this.
    n_sources: int | None = None  # The rows that products take their terms from, if not the operator's own.

    def rounded(self, size: int) -> int:
        return max(1, size // self.size_step) * self.size_step


def make_plan(
    source: Source, points: Points, index: IndexMap, budget: Budget, *, whole: bool, outer_rows: int = 0
) -> Plan:
    """A shrunken problem is a part of one with `outer_rows`."""
    kernel, backend = source.kernel, source.kernel.backend
    row_bytes = bytes_of_row(kernel, points)
    if whole:
        gathered = _gathered_plan(kernel, points, row_bytes, budget, index.n_variables, 1)
        return gathered or Plan("whole", index.n_variables)
    n_rows, is_shrunken = outer_rows or index.n_variables // index.copies, bool(outer_rows)
    # Blocks are built anew in each round, so a set is a sixth of the variables, and less if entries are costly.
    # The variables of a shrunken problem are nearly all in play.
    share = 1 if is_shrunken else 1 / (5.3 * kernel.relative_cost**0.25)
    least, most = backend.costs.set_sizes
    largest = min(most, index.n_variables - 1)
    size = affordable_size(min(max(int(share * index.n_variables), least), largest), budget)
    can_split = has_neighbourhoods(kernel) and source.skippable_share >= backend.costs.skippable_for_sets
    max_sets = backend.costs.max_sets if can_split and n_rows >= MIN_ROWS_PER_SET * most else 1

    if plan := _gathered_plan(kernel, points, row_bytes, budget, size, max_sets):
        return plan
    plan = Plan("streamed", size, max_sets, max_size=largest)
    if isinstance(kernel, PrecomputedKernel) and len(index.starts) == 2 and points.source.dtype == backend.real:
        return replace(plan, operator="matrix")
    return cached_if_useful(plan, kernel, points, budget, is_shrunken=is_shrunken)


def affordable_size(size: int, budget: Budget) -> int:
    """The largest working set, up to `size`, whose block fits in the budget."""
    return int((budget.allow(8 * size**2, BLOCK_SHARE) / 8) ** 0.5 + 1e-9) // 8 * 8


def has_neighbourhoods(kernel: Kernel) -> bool:
    """Whether near rows affect each other much more than others do. With many features, all are about as far apart."""
    return kernel.is_local and kernel.n_features <= 128


def cached_if_useful(streamed: Plan, kernel: Kernel, points: Points, budget: Budget, *, is_shrunken: bool) -> Plan:
    if kernel.streams_quickly(points):
        return streamed
    row_bytes = bytes_of_row(kernel, points)
    cache_rows = budget.allow((streamed.n_sources or len(points)) * row_bytes, CACHE_SHARE) // row_bytes
    if 2 * cache_rows < streamed.set_size:  # So few would never be hit.
        return streamed
    at_first_request = is_shrunken or kernel.is_expensive
    return replace(streamed, operator="cached", cache_rows=cache_rows, cache_at_first_request=at_first_request)


def bytes_of_row(kernel: Kernel, points: Points) -> int:
    """Of the kernel's entries between one row and all these points."""
    return len(points) * (kernel.backend.host_real.itemsize if points.dtype == kernel.backend.real else 4)


def _gathered_plan(
    kernel: Kernel, points: Points, row_bytes: int, budget: Budget, size: int, max_sets: int
) -> Plan | None:
    """With a gatherer, narrow rows need no stored entries, and others need them all."""
    if not kernel.backend.gatherer:
        return None
    is_large = len(points) * size * kernel.entry_nanoseconds > 10 * kernel.backend.costs.call
    if is_large and kernel.stacked_width and kernel.streams_quickly(points):  # Two passes repay their extra calls.
        return None
    if is_stored_already(kernel, points) or 0 < kernel.stacked_width - 2 <= MAX_GATHERED_WIDTH:
        return Plan("gathered", size, max_sets)
    wanted = len(points) * row_bytes
    if isinstance(kernel, FeatureKernel) and budget.allow(wanted, CACHE_SHARE) == wanted:
        return Plan("gathered", size, cache_rows=len(points))
    return None


def is_stored_already(kernel: Kernel, points: Points) -> bool:
    """Whether a gatherer can read the entries where the caller has them."""
    if not isinstance(kernel, PrecomputedKernel):
        return False
    return bool(points.source.dtype == kernel.backend.real and points.source.flags.c_contiguous)


def gains_from_float32(kernel: Kernel, n_entries: float) -> bool:
    """Whether it saves more than its check costs, and keeps its digits on this device."""
    worthwhile = n_entries * kernel.entry_nanoseconds > kernel.backend.costs.least_work
    return kernel.may_use_float32 and worthwhile and kernel.backend.has_true_float32()


def holds_whole(kernel: Kernel, n_variables: int, views_per_fit: float, budget: Budget) -> bool:
    """Whether rounds would cost more than all the entries do. Fits on the same views, such as folds, share those."""
    limit = kernel.backend.costs.max_whole
    if views_per_fit > 6 and kernel.stacked_width and kernel.backend.costs.side_by_side == 1:
        limit //= 4  # Many pairs share the overhead of a round.
    # On wide data about as many rows as there are features become support vectors, and symmetry halves the whole.
    return n_variables <= max(limit, 2 * kernel.stacked_width) and fits_whole(kernel, n_variables, budget)


def fits_whole(kernel: Kernel, n_variables: int, budget: Budget) -> bool:
    wanted = 8 * n_variables**2
    return n_variables <= kernel.backend.costs.max_block and budget.allow(wanted, WHOLE_SHARE) == wanted
