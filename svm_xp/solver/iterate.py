"""Where a batch of duals stands. It lives on the device, and each round updates all of its gradient."""

from collections.abc import Callable, Sequence
from functools import singledispatch
from typing import NamedTuple

import numpy as np

from svm_xp.backends import Array, Backend, HostArray, fusable, to_host
from svm_xp.gram import Gram
from svm_xp.gram.factory import full_matrix_if_due
from svm_xp.gram.operator import at_positions
from svm_xp.solver.duals import Duals
from svm_xp.solver.kkt import Slopes, Variables
from svm_xp.solver.limits import Limits

NANOSECONDS_BETWEEN_CLOCK_READS = 6e8  # If the entries are of the cheapest kind.
SCAN_ENTRIES = 8  # Passing over a variable takes about as long as this many kernel entries.


class Move(NamedTuple):
    """Changes of `beta`. They are on the host if the Gram operator `reads_changes`, and else may be on the device."""

    positions: Array
    changes: Array
    squared_length: HostArray  # See `squared_length`.


class Iterate:
    """Each array has a row for each problem. `views` says which rows of the data that problem is on."""

    def __init__(
        self, duals: Duals, views: HostArray, beta: HostArray, gram: Gram, *, is_shrunken: bool = False
    ) -> None:
        """`duals.linear` is taken for the gradient at `beta`, as it is if shrunken. Else call `recompute_gradient`."""
        self.is_shrunken = is_shrunken
        self.duals, self.views, self.gram, self.backend = duals, views, gram, gram.backend
        self.n_groups, self.everyone = duals.n_groups, np.arange(len(views))
        self.lower, self.upper = self.backend.array(duals.lower), self.backend.array(duals.upper)
        self.beta, self.gradient = self.backend.array(beta.copy()), self.backend.array(duals.linear.copy())
        # The gradient gathers rounding errors as beta moves: see `verification`.
        self.error = self.backend.zeros(beta.shape)  # Modelled for each entry, as of `checked_beta`.
        self.checked_beta = self.backend.zeros(beta.shape)
        self.squared_path = np.zeros(len(views))  # The sum of squares of all changes since then, weighted by noise.

    @property
    def all_variables(self) -> Variables:
        return Variables(self.beta, self.gradient, self.lower, self.upper)

    def variables(self, problems: HostArray) -> Variables:
        return self.all_variables.of(problems, self.backend)

    def scan(self, problems: HostArray, function: Callable[[HostArray], Sequence[Array]]) -> Sequence[Array]:
        """Apply a `function` that passes over all the variables of some problems, on threads if they are many."""
        work = SCAN_ENTRIES * self.gram.n_variables
        return self.backend.map_in_parts(lambda some: function(problems[some]), len(problems), work)

    def gaps(self, problems: HostArray) -> HostArray:
        [gaps] = self.scan(
            problems, lambda some: [_gaps(self.backend, some, self.all_variables, n_groups=self.n_groups)]
        )
        return to_host(gaps)

    def advance(self, problems: HostArray, positions: Array, beta: Array, move: Move) -> None:
        """Set `beta` at these positions, and update the gradient by one product with the `move` that this makes."""
        product = self.gram.product(self.views[problems], move.positions, move.changes)
        self.beta, self.gradient = _advanced(
            self.backend, problems, self.beta, self.gradient, None if self.gram.is_whole else positions, beta, product
        )
        self.squared_path[problems] += move.squared_length

    def take_full_matrix_if_due(self, n_violators: int, limits: Limits) -> None:
        if limits.deadline is not None:  # Building it could overrun max_time.
            return
        earlier, self.gram = self.gram, full_matrix_if_due(self.gram, n_violators)
        # Errors are modelled by the present operator, so those of a rougher one must go. A shrunken one's go with it.
        if earlier.rounding.entry_eps > self.gram.rounding.entry_eps and not self.is_shrunken:
            self.recompute_gradient(self.everyone, limits)

    def recompute_gradient(self, problems: HostArray, limits: Limits) -> None:
        """From scratch. If time runs out, scale up the sample of rows that is done by then."""
        backend, gram, views = self.backend, self.gram, self.views[problems]
        beta = to_host(backend.rows(self.beta, problems)).astype(np.float64, copy=False)
        positions = np.broadcast_to(np.arange(gram.n_variables), beta.shape)
        work = np.count_nonzero(beta) * gram.n_variables * backend.costs.entry[0]
        n_samples = int(np.ceil(work / gram.n_shards / NANOSECONDS_BETWEEN_CLOCK_READS))
        if limits.deadline is None:
            n_samples = min(n_samples, 1)
        total, done = backend.zeros(beta.shape), 0
        while done < n_samples and not (done and limits.expired()):
            sample = beta if n_samples == 1 else beta * (gram.index.rows[views] // 256 % n_samples == done)
            total, done = total + gram.product(views, positions, sample), done + 1
        gradient = backend.array(self.duals.linear[problems]) - total * (n_samples / max(done, 1))
        self.gradient = backend.with_rows(self.gradient, problems, gradient)
        self.error = backend.with_rows(
            self.error, problems, backend.zeros(beta.shape) + (np.inf if done < n_samples else 0)
        )
        self.checked_beta = backend.with_rows(self.checked_beta, problems, backend.zeros(beta.shape))
        self.squared_path[problems] = 0


@singledispatch
def iterate_on(gram: Gram, duals: Duals, views: HostArray, beta: HostArray, *, is_shrunken: bool = False) -> Iterate:
    """The iterate that goes with an operator. The `cluster` package registers its own."""
    return Iterate(duals, views, beta, gram, is_shrunken=is_shrunken)


@fusable
def squared_length(backend: Backend, views: HostArray, noise: Array, positions: Array, changes: Array) -> Array:
    """Of each problem's changes, weighted by the noise of their rows."""
    weighted = changes * at_positions(backend, views, noise, positions)
    return backend.xp.vecdot(weighted, weighted)


@fusable
def _gaps(backend: Backend, problems: HostArray, everyone: Variables, *, n_groups: int) -> Array:
    return Slopes.at(everyone.of(problems, backend), n_groups, backend.xp).gap(backend.xp)


@fusable
def _advanced(
    backend: Backend, problems: HostArray, beta: Array, gradient: Array, positions: Array, values: Array, product: Array
) -> tuple[Array, Array]:
    """No `positions` stand for all of them."""
    if positions is None:
        beta = backend.with_rows(beta, problems, values)
    else:
        beta = backend.put(beta, backend.array(problems)[:, None], positions, values)
    own = backend.rows(gradient, problems)
    own -= product
    return beta, backend.with_rows(gradient, problems, own)
