"""The kernel's part of the decision values on held-out rows, for a whole path of fits at little cost."""

from collections.abc import Sequence

import numpy as np

from svm_xp.backends import HostArray, to_host
from svm_xp.kernels import LinearKernel
from svm_xp.problems.machines import Solved
from svm_xp.problems.trainer import Trainer
from svm_xp.problems.training import Fit
from svm_xp.solver import Status


class HeldOutSums:
    """`K[rows] @ beta`, from the solver's gradients where those are right to about `tol`, else from the kernel.

    A model's own decision values are no closer than that to the optimum's. The sums are None where its
    prediction is quicker: with weight vectors, or packed class pairs.
    """

    def __init__(self, trainer: Trainer, rows: Sequence[HostArray], n_steps: int, tol: float) -> None:
        """`rows` has the caller's rows that each of the trainer's weightings holds out."""
        self.trainer, self.rows, self.tol = trainer, rows, tol * trainer.target_unit(tol)
        scheme = trainer.data.scheme
        self.applies = not (scheme.is_pairwise or isinstance(trainer.kernel, LinearKernel))
        self._sums = [np.full((n_steps, scheme.n_slots, len(own)), np.nan) for own in rows if self.applies]

    def read_gradients(self, solved: Solved) -> None:
        if not self.applies:
            return
        sums, solution = solved.sums, solved.solution
        for problem in np.flatnonzero(solution.status == Status.CONVERGED.value):
            weighting = solved.weightings[problem]
            places = self.trainer.set.merged_into[self.rows[weighting]]  # Without pairs, these are variables too.
            known = (places >= 0) & (solution.error[problem, places] <= self.tol)
            self._sums[weighting][solved.step, solved.slots[problem, 0], known] = sums[problem, places[known]]

    def complete(self, weighting: int, fits: Sequence[Fit]) -> Sequence[HostArray | None]:
        """`(rows, machines)` for each of the weighting's fits along the path."""
        if not self.applies:
            return [None] * len(fits)
        sums = self._sums[weighting]
        if (missing := np.isnan(sums).any(axis=(0, 1))).any():
            beta = np.concatenate([fit.machines.beta for fit in fits])
            sums[:, :, missing] = self._compute(self.rows[weighting][missing], beta).reshape(*sums.shape[:2], -1)
        return [own.T / fit.machines.divisor for own, fit in zip(sums, fits, strict=True)]

    def _compute(self, rows: HostArray, beta: HostArray) -> HostArray:
        data, kernel, backend = self.trainer.data, self.trainer.kernel, self.trainer.data.backend
        support = np.flatnonzero(beta.any(axis=0))
        if not support.size:
            return np.zeros((len(beta), len(rows)))
        left, right = (kernel.embed(data.X, own, backend.real).points for own in (rows, self.trainer.set.rows[support]))
        return to_host(kernel.product(left, right, backend.array(beta[:, support].T))).T
