"""The Gram operator for a GPU: each call is one kernel for all the problems, and the host never learns the rows."""

import numpy as np

from svm_xp.backends import Array, Backend, HostArray, fusable
from svm_xp.backends.formula import Chosen, Formula
from svm_xp.gram.index_map import IndexMap, listed
from svm_xp.gram.operator import Gram, at_positions, mixed_order, row_dots
from svm_xp.gram.plan import Plan, is_stored_already
from svm_xp.gram.source import Source
from svm_xp.kernels.formulas import MAX_TASK_NANOSECONDS, Embedding, FeatureKernel
from svm_xp.runtime.budget import Budget
from svm_xp.runtime.spans import spans

SLOWEST_FLOAT64 = 200  # How many times longer than modelled an exact entry takes on a small card.
TARGETS_TO_FILL, LEAST_CUT = 2**16, 1024  # So many targets fill a card, and fewer sources are not worth cutting.


class GatheredGram(Gram):
    """Entries come from the points, or from the whole matrix if the caller gave it or the plan has room for it."""

    reads_changes = False

    def __init__(self, source: Source, embedding: Embedding, index: IndexMap, budget: Budget, plan: Plan) -> None:
        super().__init__(source, embedding, index, budget, plan)
        backend, kernel, points = self.backend, self.kernel, self.points
        assert backend.gatherer is not None
        self._gatherer, self._rows = backend.gatherer, self._device_rows
        self._formula: Formula | None = None
        if is_stored_already(kernel, points):
            self._data, self._rows = points.source, backend.array(points.rows[index.rows])
        elif isinstance(kernel, FeatureKernel) and not plan.cache_rows:
            self._data, self._formula = points.packed, kernel.formula(points, points)
        else:
            self._data = backend.empty((len(points), len(points)), points.dtype)
            self.held_bytes = len(points) * self.row_bytes
            for rows in spans(len(points), 4 * backend.tile_entries // len(points)):
                kernel.fill(points.span(rows), points, self._data[rows])

    def free_memory(self) -> None:
        del self._data

    def blocks(self, views: HostArray, positions: Array) -> Array:
        side = self._chosen(views, positions)
        out = self.backend.empty((*positions.shape, positions.shape[1]), self.points.dtype)
        self._gatherer.entries_into(self._formula, side, side, out)
        return out

    def product(self, views: HostArray, positions: Array, changes: Array) -> Array:
        backend, copies = self.backend, self.index.copies
        targets = self._rows[:, : self.n_variables // copies]
        targets = Chosen(self._data, targets if self.index.n_views == 1 else _of_views(backend, views, targets))
        sums = self._gatherer.sums(self._formula, self._chosen(views, positions), targets, backend.array(changes))
        return sums if copies == 1 else _twice(backend, sums)

    def interactions(self, view: int, positions: Array, changes: Array) -> Array:
        n_sets, size = changes.shape
        sources = self._chosen(np.full(n_sets, view), positions)
        sums = self._gatherer.sums(self._formula, sources, sources._replace(rows=sources.rows.reshape(1, -1)), changes)
        others = np.tile(np.arange(n_sets), n_sets)
        return row_dots(self.backend, others, changes, sums.reshape(-1, size)).reshape(n_sets, n_sets)

    def exact_products(
        self, views: HostArray, beta: HostArray, chosen: HostArray, negligible: float = 0.0
    ) -> tuple[HostArray, HostArray, Array]:
        backend, kernel = self.backend, self.kernel
        if not isinstance(kernel, FeatureKernel):  # A supplied matrix may be a little asymmetric, and its rows count.
            return super().exact_products(views, beta, chosen, negligible)
        involved = np.flatnonzero(chosen.any(axis=1))
        rows, beta, chosen = self.index.rows[views[involved]], beta[involved], chosen[involved]
        (positions, is_listed), (support, has_weight) = listed(chosen), listed(beta != 0)
        mixed = mixed_order(support.shape[1])
        weights = (np.take_along_axis(beta, support, axis=1) * has_weight)[:, mixed]
        sources, targets = (np.take_along_axis(rows, places, axis=1) for places in (support[:, mixed], positions))

        is_needed = np.zeros(len(self.points), bool)
        is_needed[sources] = is_needed[targets] = True
        points = self.precise_points(np.flatnonzero(is_needed))
        place = np.cumsum(is_needed) - 1
        sums = self._exact_sums(points.packed, kernel.formula(points, points), place[sources], place[targets], weights)
        sums = sums.reshape(-1)
        problems = np.broadcast_to(involved[:, None], positions.shape)[is_listed]
        return (
            problems,
            positions[is_listed],
            sums if is_listed.all() else backend.take(sums, np.flatnonzero(is_listed)),
        )

    def _exact_sums(
        self, data: Array, formula: Formula, sources: HostArray, targets: HostArray, weights: HostArray
    ) -> Array:
        """In launches that are short enough for Ctrl-C, and whose sources are cut up if their targets are few."""
        backend, (n_problems, n_sources) = self.backend, sources.shape
        longest = int(MAX_TASK_NANOSECONDS / SLOWEST_FLOAT64 / self.kernel.entry_nanoseconds) // max(1, sources.size)
        parts = spans(targets.shape[1], max(longest, 128))
        n_cuts = max(1, min(TARGETS_TO_FILL // (n_problems * max(parts[0].stop, 128)), n_sources // LEAST_CUT))
        padding = (0, 0), (0, -n_sources % n_cuts)
        sources, weights = (
            backend.array(np.pad(a, padding).reshape(n_problems * n_cuts, -1)) for a in (sources, weights)
        )
        ones, sums = backend.array(np.ones((1, n_cuts))), []
        for part in parts:
            own = backend.array(targets[:, part].repeat(n_cuts if n_problems > 1 else 1, axis=0))
            cuts = self._gatherer.sums(formula, Chosen(data, sources), Chosen(data, own), weights)
            sums.append(cuts if n_cuts == 1 else (ones @ cuts.reshape(n_problems, n_cuts, -1))[:, 0, :])
        return sums[0] if len(sums) == 1 else backend.xp.concat(sums, axis=1)

    def _chosen(self, views: HostArray, positions: Array) -> Chosen:
        return Chosen(self._data, at_positions(self.backend, views, self._rows, positions))


@fusable
def _of_views(backend: Backend, views: HostArray, table: Array) -> Array:
    return backend.take(table, views)


@fusable
def _twice(backend: Backend, sums: Array) -> Array:
    return backend.xp.concat([sums, sums], axis=1)
