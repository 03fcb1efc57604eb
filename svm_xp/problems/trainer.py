"""Solve the machines of one data set and one kernel, under any number of weightings."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import scipy.sparse as sp

from svm_xp.backends import Backend, HostArray
from svm_xp.gram import Gram, IndexMap, Source, holds_whole, make_gram
from svm_xp.kernels import KernelSpec, LinearKernel
from svm_xp.kernels.places import order_by_place, skippable_share
from svm_xp.kernels.samples import take_samples
from svm_xp.kernels.supplied import CallableKernel
from svm_xp.problems.columns import plan_column_groups
from svm_xp.problems.formulations import LARGEST_BOUND, Formulation
from svm_xp.problems.groups import BYTES_PER_VARIABLE, ProblemGroup, max_variables, plan_groups
from svm_xp.problems.linear import with_weight_vectors
from svm_xp.problems.machines import Batch, Machines, Solved
from svm_xp.problems.model import Model
from svm_xp.problems.scheme import ManyColumns, Scheme
from svm_xp.problems.training_set import TrainingSet
from svm_xp.runtime.budget import MIN_BUDGET_BYTES
from svm_xp.runtime.spans import spans
from svm_xp.solver import Duals, Limits, Solution, carry_over, solve


class Watcher(Protocol):
    def start_batch(self, n_problems: int) -> None: ...

    def report(self, gap: float, n_done: int, n_support: int) -> None: ...


@dataclass(frozen=True)
class Data:
    """Checked training data. `X` is on `backend`, or is a SciPy CSR matrix, or is as given for a callable."""

    X: Any
    # These two have the shape of y: `(rows,)` or `(rows, columns)`.
    labels: HostArray  # Class numbers, or zeros.
    targets: HostArray  # For regression, or zeros.
    weights: HostArray  # One for each row, until class weights give them the shape of y.
    scheme: Scheme
    backend: Backend
    home: Backend  # Where the caller's data came from.

    def by_column(self, values: HostArray) -> HostArray:
        """Labels, targets or weights as `(columns, rows)`."""
        return values[None] if self.labels.ndim == 1 else np.broadcast_to(values.T, self.labels.shape[::-1])


class Trainer:
    def __init__(
        self,
        data: Data,
        spec: KernelSpec,
        kind: Formulation,
        limits: Limits,
        weightings: HostArray,
        watcher: Watcher | None = None,
    ) -> None:
        """Each of the `weightings` weighs the caller's rows. Formulations must be of the class of `kind`."""
        self.weightings = weightings = np.array([data.by_column(weights) for weights in weightings])
        self.labels, targets = data.by_column(data.labels), data.by_column(data.targets)
        self.data, self.spec, self.kind, self.watcher = data, spec, kind, watcher
        self.limits = limits if watcher is None else replace(limits, report=watcher.report)
        self.source = self._arrange(targets)
        self.kernel, self.merged_weightings = self.source.kernel, self.set.merge(weightings)
        if isinstance(self.kernel, CallableKernel):
            self._tabulate(self.kernel)

    def _arrange(self, targets: HostArray) -> Source:
        """Choose and order the training `set`, and set the kernel up for it."""
        data, spec = self.data, self.spec
        has_features = isinstance(spec.name, str) and spec.name != "precomputed"
        self.set = TrainingSet(data.backend, data.X, self.labels, targets, self.weightings, has_features=has_features)
        kernel = spec.bind(data.backend, data.X, self.set.rows, training=True, zero_sum=self.kind.zero_sum)
        if share := skippable_share(kernel, data.X, self.set.rows):
            self.set.reorder(self.set.rows[order_by_place(data.X, self.set.rows)])
        return Source(kernel, data.X, self.set.rows, share)

    def _operator(self, source: Source, index: IndexMap, *, whole: bool) -> Gram:
        return make_gram(source, index, self.limits.budget, whole=whole)

    def _at_hand(self, rows: HostArray) -> tuple[Any, HostArray]:
        """A matrix in this process that has these of the caller's rows, and where it has them."""
        return self.data.X, rows

    def _tabulate(self, kernel: CallableKernel) -> None:
        """A callable is asked for no value twice, as long as the machine has the memory for them all."""
        backend, n_bytes = self.data.backend, 8 * len(self.set.rows) ** 2
        fits = n_bytes <= MIN_BUDGET_BYTES or n_bytes <= 2 * backend.fair_share() * backend.free_bytes()
        if fits and (table := kernel.tabulate(self.data.X, self.set.rows, self.limits.expired)):
            self.source = Source(*table)

    def target_units(self, columns: HostArray, tol: float) -> HostArray:
        """What `tol` is multiplied by: less than 1 for regression on targets so small that it would hide them."""
        targets, weightings = self.set.targets, self.merged_weightings
        units = {c: self.kind.unit(targets[c], weightings[:, c].max(axis=0), tol) for c in set(columns.tolist())}
        return np.array([units[column] for column in columns.tolist()])

    def new_machines(self) -> Machines:
        return Machines(self.data.scheme, len(self.set.rows))

    def groups(self, n_fits: int) -> Iterator[ProblemGroup]:
        """Each group in turn, with its operator in `self.gram`. That is to serve `n_fits` fits of each machine."""
        data, budget, kernel = self.data, self.limits.budget, self.source.kernel
        scheme, labels, copies = data.scheme, self.set.labels, self.kind.variables_per_row
        planned: Iterable[ProblemGroup]
        if isinstance(scheme, ManyColumns):
            planned = plan_column_groups(labels, scheme, copies, kernel, budget, n_fits)
        else:
            planned = plan_groups(labels[0], scheme, copies, kernel, budget, n_fits)
        index = None
        for group in planned:
            if group.index_map is not index:
                index = group.index_map
                vars(self).pop("gram", None)  # The next one takes over its budget.
                whole = holds_whole(kernel, index.n_variables, group.n_pairs / n_fits, budget)
                # Once time is up, an operator that computes nothing in advance will do.
                source = self.source.take(group.rows)
                self.gram = self._operator(source, index, whole=whole and not self.limits.expired())
            yield group
        vars(self).pop("gram", None)

    def solve(
        self,
        group: ProblemGroup,
        path: Sequence[Formulation],
        weights: HostArray,
        starts: Sequence[HostArray] | None,
        tol: float,
        spreads: HostArray | None = None,
    ) -> Iterator[Solved]:
        """Solve the group under merged `weights`, `(weightings, columns, rows)`, for each formulation of the `path`.

        The first formulation begins from the weighting's table in `starts`, and each other from the one before.
        With `spreads`, one for each machine, `tol` is a share of those.
        """
        n_problems, size = len(group.machines) * len(weights), group.index_map.n_variables
        most_problems = 2**24 // BYTES_PER_VARIABLE // size  # So few need not ask what memory is free.
        if most_problems < n_problems * min(len(path), self.data.backend.costs.side_by_side):
            most_problems = max_variables(self.kernel, self.limits.budget) // size
        for part in spans(n_problems, most_problems):
            batch, last = self._batch(group, *np.divmod(np.arange(part.start, part.stop), len(weights))), None
            views, columns = group.view_of[batch.members], self.data.scheme.column_of[batch.machines]
            targets, own_weights = self.set.targets.take(batch.places), batch.at_variables(weights) * batch.is_own
            unit = self.target_units(columns, tol) if spreads is None else spreads[batch.machines]
            # A device with room for several steps of the path takes them at once, all from the same start.
            room = min(self.data.backend.costs.side_by_side, most_problems) // len(views)
            for steps in spans(len(path), room):
                own = [formulation.duals(batch.signs, targets, own_weights) for formulation in path[steps]]
                guesses = None
                if last is not None:
                    guesses = [carry_over(last.solution, last.duals, duals) for duals in own]
                elif starts is not None:
                    places = zip(batch.weighting_of, batch.slots, batch.rows, strict=True)
                    earlier = np.array([starts[w][slots, rows] for w, slots, rows in places]) * (own_weights > 0)
                    guesses = [step.start_from(earlier, duals) for step, duals in zip(path[steps], own, strict=True)]
                solutions = self._solve_together(own, views, guesses, tol, unit)
                for step, duals, solution in zip(range(steps.start, steps.stop), own, solutions, strict=True):
                    results = solution, path[step].intercepts(duals, solution), path[step].margins(solution)
                    last = Solved(step, batch, duals, *results)
                    yield last

    def _batch(self, group: ProblemGroup, members: HostArray, weighting_of: HostArray) -> Batch:
        index, machines = group.index_map, group.machines[members]
        rows, slots = group.rows[index.rows[group.view_of[members]]], group.slots[members].repeat(index.width, 1)
        places = self.data.scheme.column_of[machines][:, None] * len(self.set.rows) + rows
        labels = self.set.labels.take(places)
        signs = np.where(labels == group.positive_class[members, None], 1.0, -1.0)
        if self.kind.variables_per_row == 2:
            signs[:, index.width :] = -1
        return Batch(weighting_of, members, machines, places, group.own_rows(members, labels), rows, slots, signs)

    def _solve_together(
        self, batches: list[Duals], views: HostArray, guesses: list[HostArray] | None, tol: float, unit: Any
    ) -> list[Solution]:
        """Batches of duals on the same views, as one."""
        count = len(batches)
        if self.watcher is not None:
            self.watcher.start_batch(count * len(views))
        duals, guess = batches[0], guesses[0] if guesses else None
        if count > 1:
            duals, guess = (
                Duals(*map(np.concatenate, zip(*batches, strict=True))),
                np.concatenate(guesses) if guesses else None,
            )
            views, unit = np.tile(views, count), np.resize(unit, count * len(views))
        solution, self.gram = solve(duals, views, guess, tol, unit, self.gram, self.limits)
        if count == 1:
            return [solution]
        return [Solution(*(array[part] for array in solution)) for part in spans(len(views), len(views) // count)]

    def model(self, machines: Machines, formulation: Formulation, weights: HostArray, *, with_vectors: bool) -> Model:
        """The model in the caller's rows, of which `weights` were those solved for."""
        scheme = self.data.scheme
        for column in (weights.min(axis=1) == 0).nonzero()[0].tolist():
            absent = np.bincount(self.labels[column], weights[column], scheme.columns[column].n_classes) == 0
            if absent.any():
                machines.rule_out(column, absent)
        bounds, class_of = np.minimum(formulation.bound * weights, LARGEST_BOUND), self.set.class_of
        support, dual_coef = self.set.split(
            machines.beta, bounds[scheme.column_of] if 1 < len(bounds) < scheme.n_slots else bounds
        )
        by_class = class_of[support].argsort(kind="stable")
        support, dual_coef = support[by_class], dual_coef.take(by_class, axis=1)
        if (machines.divisor != 1).any():
            dual_coef /= machines.divisor[scheme.machines_by_slot[class_of[support]].T]
        X, rows = self._at_hand(support)
        model = Model(
            kernel=self.spec,
            scheme=scheme,
            support=support,
            support_vectors=self._support_vectors(X, rows) if with_vectors else None,
            n_support=np.bincount(class_of[support], minlength=scheme.n_classes),
            dual_coef=dual_coef,
            intercept=machines.intercept / machines.divisor,
            gap=machines.gap,
            steps=machines.steps,
            status=machines.status,
        )
        return with_weight_vectors(model, self.kernel, X, rows) if isinstance(self.kernel, LinearKernel) else model

    def _support_vectors(self, X: Any, rows: HostArray) -> Any:
        data = self.data
        if self.spec.name == "precomputed":
            return None
        if callable(self.spec.name):
            return take_samples(X, rows)
        if sp.issparse(X):
            return X[rows].astype(np.float64, copy=False)
        return data.home.array(data.backend.take(X, rows), data.home.real)
