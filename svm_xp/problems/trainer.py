"""Solve the machines of one data set and one kernel, under any number of weightings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import scipy.sparse as sp

from svm_xp.backends import Backend, HostArray
from svm_xp.gram import Source, holds_whole, make_gram
from svm_xp.kernels import KernelSpec, LinearKernel
from svm_xp.kernels.places import order_by_place, skippable_share
from svm_xp.kernels.samples import take_samples
from svm_xp.kernels.supplied import CallableKernel, PrecomputedKernel
from svm_xp.problems.formulations import LARGEST_BOUND, Formulation
from svm_xp.problems.groups import BYTES_PER_VARIABLE, ProblemGroup, max_variables, plan_groups
from svm_xp.problems.linear import with_weight_vectors
from svm_xp.problems.machines import Machines, Solved
from svm_xp.problems.model import Model
from svm_xp.problems.scheme import Scheme
from svm_xp.problems.training_set import TrainingSet
from svm_xp.runtime.budget import MIN_BUDGET_BYTES
from svm_xp.runtime.spans import spans
from svm_xp.solver import Limits, carry_over, solve


class Watcher(Protocol):
    def start_batch(self, n_problems: int) -> None: ...

    def report(self, gap: float, n_done: int, n_support: int) -> None: ...


@dataclass(frozen=True)
class Data:
    """Checked training data. `X` is on `backend`, or is a SciPy CSR matrix, or is as given for a callable."""

    X: Any
    labels: HostArray  # Class numbers, or zeros.
    targets: HostArray  # For regression, or zeros.
    weights: HostArray
    scheme: Scheme
    backend: Backend
    home: Backend  # Where the caller's data came from.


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
        """Each row of `weightings` weighs the caller's rows. Formulations must be of the class of `kind`."""
        self.weightings = weightings
        self.data, self.spec, self.kind, self.watcher = data, spec, kind, watcher
        self.limits = limits if watcher is None else replace(limits, report=watcher.report)
        has_features = isinstance(spec.name, str) and spec.name != "precomputed"
        self.set = TrainingSet(data.backend, data.X, data.labels, data.targets, weightings, has_features=has_features)
        self.kernel = spec.bind(data.backend, data.X, self.set.rows, training=True, zero_sum=kind.zero_sum)
        share = 0.0
        if (order := order_by_place(self.kernel, data.X, self.set.rows)) is not None:
            share = skippable_share(self.kernel, data.X, self.set.rows)
            self.set.reorder(self.set.rows[order])
        self.merged_weightings = self.set.merge(weightings)
        self.source = Source(self.kernel, data.X, self.set.rows, share)
        if isinstance(self.kernel, CallableKernel):
            self._tabulate(self.kernel)

    def _tabulate(self, kernel: CallableKernel) -> None:
        """A callable is asked for no value twice, as long as the machine has the memory for them all."""
        backend, n_bytes = self.data.backend, 8 * len(self.set.rows) ** 2
        fits = n_bytes <= MIN_BUDGET_BYTES or n_bytes <= 2 * backend.fair_share() * backend.free_bytes()
        if fits and (table := kernel.tabulate(self.data.X, self.set.rows, self.limits.expired)):
            self.source = Source(PrecomputedKernel(backend, table[0], kernel.name), *table)

    def target_unit(self, tol: float) -> float:
        """What `tol` is multiplied by: less than 1 for regression on targets so small that it would hide them."""
        return self.kind.unit(self.set.targets, self.merged_weightings.max(axis=0), tol)

    def new_machines(self) -> Machines:
        return Machines(self.data.scheme, len(self.set.rows))

    def groups(self) -> Iterator[ProblemGroup]:
        """Each group in turn, with its operator in `self.gram`."""
        data, budget, kernel = self.data, self.limits.budget, self.source.kernel
        for group in plan_groups(self.set.labels, data.scheme, self.kind.variables_per_row, kernel, budget):
            source = self.source.take(group.rows)
            n_views = data.scheme.n_machines if data.scheme.is_pairwise else 1
            whole = holds_whole(kernel, group.index_map.rows.shape[1], n_views, budget)
            # Once time is up, an operator that computes nothing in advance will do.
            self.gram = make_gram(source, group.index_map, budget, whole=whole and not self.limits.expired())
            yield group
            del self.gram

    def solve(
        self,
        group: ProblemGroup,
        path: Sequence[Formulation],
        weights: HostArray,
        starts: Sequence[HostArray] | None,
        tol: float,
        spreads: HostArray | None = None,
    ) -> Iterator[Solved]:
        """Solve the group under each row of merged `weights`, for each formulation of the `path`.

        The first formulation begins from the weighting's table in `starts`, and each other from the one before.
        With `spreads`, one for each machine, `tol` is a share of those.
        """
        n_problems, size = len(group.machines) * len(weights), group.index_map.n_variables
        few = n_problems * size * BYTES_PER_VARIABLE < 2**24
        for part in spans(n_problems, n_problems if few else max_variables(self.kernel, self.limits.budget) // size):
            members, weightings = np.divmod(np.arange(part.start, part.stop), len(weights))
            views = group.view_of[members]  # The class ranges that each problem is on. Slots are rows of `dual_coef`.
            rows, slots = (
                group.rows[group.index_map.rows[views]],
                group.slots[members].repeat(group.index_map.width, 1),
            )
            signs = np.where(self.set.labels[rows] == group.positive_class[members, None], 1.0, -1.0)
            if self.kind.variables_per_row == 2:
                signs[:, size // 2 :] = -1
            own_weights = weights[weightings[:, None], rows] * group.index_map.real[views]
            unit = self.target_unit(tol) if spreads is None else spreads[group.machines[members]]
            last: Solved | None = None
            for step, formulation in enumerate(path):
                duals = formulation.duals(signs, self.set.targets[rows], own_weights)
                start = None if last is None else carry_over(last.solution, last.duals, duals)
                if last is None and starts is not None:
                    coefficients = np.array([starts[w][slots[p], rows[p]] for p, w in enumerate(weightings)])
                    start = formulation.start_from(coefficients * (own_weights > 0), duals)
                if self.watcher is not None:
                    self.watcher.start_batch(len(members))
                solution, self.gram = solve(duals, views, start, tol, unit, self.gram, self.limits)
                machines, margins = group.machines[members], formulation.margins(solution)
                intercepts = formulation.intercepts(duals, solution)
                last = Solved(
                    step, weightings, members, machines, rows, slots, signs, duals, solution, intercepts, margins
                )
                yield last

    def model(self, machines: Machines, formulation: Formulation, weights: HostArray) -> Model:
        """The model in the caller's rows, of which `weights` were those solved for."""
        data, scheme = self.data, self.data.scheme
        absent = np.bincount(data.labels, weights, scheme.n_classes) == 0
        if absent.any():
            machines.rule_out(absent)
        support, dual_coef = self.set.split(machines.beta, np.minimum(formulation.bound * weights, LARGEST_BOUND))
        by_class = np.argsort(data.labels[support], kind="stable")
        support, dual_coef = support[by_class], np.ascontiguousarray(dual_coef[:, by_class])
        if (machines.divisor != 1).any():
            dual_coef /= machines.divisor[scheme.machines_by_slot[data.labels[support]].T]
        model = Model(
            kernel=self.spec,
            scheme=scheme,
            support=support,
            support_vectors=self._rows_of_data(support),
            n_support=np.bincount(data.labels[support], minlength=scheme.n_classes),
            dual_coef=dual_coef,
            intercept=machines.intercept / machines.divisor,
            gap=machines.gap,
            steps=machines.steps,
            status=machines.status,
        )
        return with_weight_vectors(model, self.kernel, data.X) if isinstance(self.kernel, LinearKernel) else model

    def _rows_of_data(self, rows: HostArray) -> Any:
        data = self.data
        if self.spec.name == "precomputed":
            return None
        if callable(self.spec.name):
            return take_samples(data.X, rows)
        if sp.issparse(data.X):
            return data.X[rows].astype(np.float64, copy=False)
        return data.home.array(data.backend.take(data.X, rows), data.home.real)
