"""Where a batch of duals stands. It lives on the device, and its gradient is always that of its `beta`."""

from collections.abc import Callable, Sequence

import numpy as np

from svm_xp.backends import Array, HostArray, to_host
from svm_xp.gram import Gram
from svm_xp.solver.duals import Duals
from svm_xp.solver.kkt import Slopes, Variables
from svm_xp.solver.limits import Limits

ENTRIES_BETWEEN_CLOCK_READS = 1e9
SCAN_ENTRIES = 8  # Passing over a variable takes about as long as this many kernel entries.


class Iterate:
    """Each array has a row for each problem. `views` says which rows of the data that problem is on."""

    def __init__(self, duals: Duals, views: HostArray, beta: HostArray, gram: Gram) -> None:
        """`duals.linear` is taken for the gradient at `beta`. If it is not, call `recompute_gradient`."""
        self.duals, self.views, self.gram, self.backend = duals, views, gram, gram.backend
        self.n_groups, self.everyone = duals.n_groups, np.arange(len(views))
        self.lower, self.upper = self.backend.array(duals.lower), self.backend.array(duals.upper)
        self.beta, self.gradient = self.backend.array(beta.copy()), self.backend.array(duals.linear.copy())
        # The gradient gathers rounding errors as beta moves: see `verification`.
        self.error = self.backend.zeros(beta.shape)  # Modelled for each entry, as of `checked_beta`.
        self.checked_beta = self.backend.zeros(beta.shape)
        self.squared_path = np.zeros(len(views))  # The sum of squares of all changes since then, weighted by noise.

    def rows(self, array: Array, problems: HostArray) -> Array:
        """`array[problems]`, for problems in order. It may be a view."""
        first, last = int(problems[0]), int(problems[-1])
        return array[first : last + 1, :] if last - first + 1 == len(problems) else self.backend.take(array, problems)

    def with_rows(self, array: Array, problems: HostArray, values: Array) -> Array:
        return values if len(problems) == len(self.views) else self.backend.put_rows(array, problems, values)

    def variables(self, problems: HostArray) -> Variables:
        return Variables(*(self.rows(a, problems) for a in (self.beta, self.gradient, self.lower, self.upper)))

    def scan(self, problems: HostArray, function: Callable[[HostArray], Sequence[Array]]) -> Sequence[Array]:
        """Apply a `function` that passes over all the variables of some problems, on threads if they are many."""
        work = SCAN_ENTRIES * self.gram.n_variables
        return self.backend.map_in_parts(lambda some: function(problems[some]), len(problems), work)

    def gaps(self, problems: HostArray) -> HostArray:
        xp = self.backend.xp
        [gaps] = self.scan(problems, lambda some: [Slopes.at(self.variables(some), self.n_groups, xp).gap(xp)])
        return to_host(gaps)

    def advance(
        self, problems: HostArray, positions: Array, beta: Array, host_positions: HostArray, changes: HostArray
    ) -> None:
        """Set `beta` at these positions, and update the gradient by one product with the `changes` that this makes."""
        backend, gram, views = self.backend, self.gram, self.views[problems]
        if gram.is_whole:
            self.beta = self.with_rows(self.beta, problems, beta)
        else:
            self.beta = backend.put(self.beta, backend.array(problems[:, None]), positions, beta)
        gradient = self.rows(self.gradient, problems)
        gradient -= gram.product(views, host_positions, changes)
        self.gradient = self.with_rows(self.gradient, problems, gradient)
        weighted = changes * gram.embedding.noise[gram.index.rows_at(views, host_positions)]
        self.squared_path[problems] += np.vecdot(weighted, weighted)

    def recompute_gradient(self, problems: HostArray, limits: Limits) -> None:
        """From scratch. If time runs out, scale up the sample of rows that is done by then."""
        backend, gram, views = self.backend, self.gram, self.views[problems]
        beta = to_host(self.rows(self.beta, problems)).astype(np.float64, copy=False)
        positions = np.broadcast_to(np.arange(gram.n_variables), beta.shape)
        n_samples = int(np.ceil(np.count_nonzero(beta) * gram.n_variables / ENTRIES_BETWEEN_CLOCK_READS))
        total, done = backend.zeros(beta.shape), 0
        while done < n_samples and not (done and limits.expired()):
            sample = beta if n_samples == 1 else beta * (gram.index.rows[views] // 256 % n_samples == done)
            total, done = total + gram.product(views, positions, sample), done + 1
        gradient = backend.array(self.duals.linear[problems]) - total * (n_samples / max(done, 1))
        self.gradient = self.with_rows(self.gradient, problems, gradient)
        self.error = self.with_rows(
            self.error, problems, backend.zeros(beta.shape) + (np.inf if done < n_samples else 0)
        )
        self.checked_beta = self.with_rows(self.checked_beta, problems, backend.zeros(beta.shape))
        self.squared_path[problems] = 0
