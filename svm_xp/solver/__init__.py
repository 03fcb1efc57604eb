"""Solve a batch of duals to a tolerance that holds in full precision.

Every formulation is the same problem in signed variables `beta = y * alpha`:

    maximise  linear @ beta - beta @ K @ beta / 2
    with      lower <= beta <= upper,  and sum(beta) fixed

The nu forms fix two sums: that of the variables that may be positive, and that of the others.

The gradient is `linear - K @ beta`. Moving weight from a variable `j` that can fall to a variable
`i` that can rise gains when `gradient[i] > gradient[j]`. The largest such difference is the KKT
gap, and a problem is solved when that is at most `tol`.

`decomposition` has the rounds that do the work, and `backends.portable.smo` the pair steps within them, after Fan,
Chen and Lin, "Working set selection using second order information for training support vector machines" (2005).
"""

from svm_xp.solver.continuation import carry_over
from svm_xp.solver.driver import solve
from svm_xp.solver.duals import Duals, Solution, Status
from svm_xp.solver.limits import Limits

__all__ = ["Duals", "Limits", "Solution", "Status", "carry_over", "solve"]
