"""Kernel rows against one class range, kept for reuse. The directory is on the host."""

from typing import NamedTuple

import numpy as np

from svm_xp.backends import Array, Backend, DType, HostArray
from svm_xp.gram.plan import Plan


class Lookup(NamedTuple):
    """Where some rows are to be found. Each `HostArray` but `slots` holds positions among them."""

    hits: HostArray
    slots: HostArray
    misses: list[tuple[HostArray, int | None]]  # Runs to compute, each with its first slot, if any.


class RowCache:
    """A ring of slots: the oldest rows make way. A run of new rows is computed straight into it.

    Each column tile of the range has its own contiguous table, which one thread uses at a time.
    """

    def __init__(self, backend: Backend, n_rows: int, plan: Plan, columns: list[slice], dtype: DType) -> None:
        self.columns, self._at_first_request, capacity = columns, plan.cache_at_first_request, plan.cache_rows
        self.tables: list[Array] = [backend.empty((capacity, s.stop - s.start), dtype) for s in columns]
        self._slot_of = np.full(n_rows + 1, -1, np.int32)  # The last place stands for no row.
        self._row_in = np.full(capacity, n_rows)
        self._next_slot = 0
        self.seen = np.zeros(n_rows, bool)

    def look_up(self, rows: HostArray) -> Lookup:
        """Find distinct `rows`, and give slots to missing ones.

        Most rows change once, to a bound, so a cheap row gets a slot only at its second request.
        """
        slots = self._slot_of[rows]
        hits = np.flatnonzero(slots >= 0)
        missing = slots < 0
        kept = np.flatnonzero(missing & (self._at_first_request | self.seen[rows]))[: len(self._row_in)]
        self.seen[rows] = True
        missing[kept] = False
        misses: list[tuple[HostArray, int | None]] = [(np.flatnonzero(missing), None)]
        while kept.size:
            first = self._next_slot
            run, kept = kept[: len(self._row_in) - first], kept[len(self._row_in) - first :]
            taken = np.arange(first, first + run.size)
            self._slot_of[self._row_in[taken]] = -1
            self._slot_of[rows[run]], self._row_in[taken] = taken, rows[run]
            self._next_slot = (first + run.size) % len(self._row_in)
            misses.append((run, first))
        return Lookup(hits, slots[hits].astype(np.int64), misses)
