"""A trip to the workers takes as long as several small rounds. So a round on a cluster may select a *pool*: far more
variables than one block holds. The client solves that as a dual of its own, in rounds that need no trip.
"""

import numpy as np

from svm_xp.backends import Array, HostArray
from svm_xp.cluster.gram import ClusterGram
from svm_xp.cluster.rounds import ClusterIterate
from svm_xp.gram import Gram
from svm_xp.gram.factory import restricted
from svm_xp.solver import Duals, Limits
from svm_xp.solver.decomposition import descend
from svm_xp.solver.iterate import Iterate
from svm_xp.solver.kkt import Variables
from svm_xp.solver.progress import Progress
from svm_xp.solver.schedule import Schedule, Shape, schedule_for
from svm_xp.solver.subproblems import aims_of, prepared, solve_sets
from svm_xp.solver.working_set import WorkingSets

POOL_EFFORT = 10  # The most for each variable of a pool.


class PoolSchedule(Schedule):
    def one_set(self, gram: Gram, enough: int, n_problems: int) -> Shape:
        shape = super().one_set(gram, enough, n_problems)
        if n_problems == 1 and isinstance(gram, ClusterGram) and gram.pool_size:
            return shape._replace(size=gram.plan.rounded(min(enough, gram.pool_size)))
        return shape


@schedule_for.register
def _schedule_for(gram: ClusterGram) -> Schedule:
    return PoolSchedule(gram)


@solve_sets.register
def _solve_pool(
    iterate: ClusterIterate, progress: Progress, problems: HostArray, pool: WorkingSets, shape: Shape
) -> tuple[Array, Array]:
    is_pool = iterate.gram.pool_size and len(problems) == 1 and shape.size > iterate.gram.plan.set_size
    if not is_pool:
        return solve_sets.dispatch(Iterate)(iterate, progress, problems, pool, shape)
    variables = Variables(pool.beta, pool.gradient, pool.lower, pool.upper)
    aims = aims_of(iterate, progress, problems, shape)
    _, target, [max_steps] = prepared(
        iterate.backend, variables, pool.gap, aims, n_groups=iterate.n_groups, dtype=np.float64
    )
    order = np.argsort(pool.positions[0])  # Rows may be in order of place.
    duals = Duals(pool.gradient, pool.lower, pool.upper, iterate.duals.sums[problems]).rearranged(lambda a: a[:, order])
    gram = restricted(iterate.gram, pool.positions[0, order])
    inner = Iterate(duals, 0 * problems, pool.beta[:, order], gram, is_shrunken=True)
    own = Progress(target, POOL_EFFORT * len(order), max_steps)
    descend(inner, own, inner.everyone, Limits(gram.budget, max_steps, shrinking=False))
    return inner.beta[:, np.argsort(order)], own.steps[:, None]
