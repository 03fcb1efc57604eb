"""Solve each working set of a round by SMO, on its own block of the Gram matrix, with all other variables fixed."""

from functools import singledispatch
from typing import NamedTuple

import numpy as np

from svm_xp.backends import Array, Backend, DType, HostArray, fusable
from svm_xp.backends.portable.smo import Blocks
from svm_xp.solver.iterate import Iterate
from svm_xp.solver.kkt import Slopes, Variables
from svm_xp.solver.progress import Progress
from svm_xp.solver.schedule import Shape
from svm_xp.solver.working_set import WorkingSets

# A block is solved until its gap is this share of the problem's, since the gradient outside it is about to change.
# A batch's steps run in parallel, so it takes more of them to save rounds.
BLOCK_REDUCTION, BLOCK_REDUCTION_IN_BATCH = 0.1, 0.03
GOAL_MARGIN = 0.8  # Aiming a little under the goal saves the round that would find it just missed.
MAX_STEPS_PER_VARIABLE = 25  # Bounds the time between two looks at the clock and at Ctrl-C.


class Aims(NamedTuple):
    """How far the working sets of a round are to be solved."""

    goals: HostArray
    max_steps: HostArray
    reduction: float


@singledispatch
def solve_sets(
    iterate: Iterate, progress: Progress, problems: HostArray, sets: WorkingSets, shape: Shape
) -> tuple[Array, Array]:
    """Return the sets' new `beta`, and the pair steps that each took."""
    backend, xp, gram = iterate.backend, iterate.backend.xp, iterate.gram
    owners = problems.repeat(shape.n_sets)
    positions, beta, gradient, lower, upper = (
        xp.reshape(a, (-1, shape.size)) for a in (sets.positions, sets.beta, sets.gradient, sets.lower, sets.upper)
    )
    variables, gaps = Variables(beta, gradient, lower, upper), sets.gap if shape.n_sets == 1 else None
    aims = aims_of(iterate, progress, problems, shape)
    gradient, targets, max_steps = prepared(
        backend, variables, gaps, aims, n_groups=iterate.n_groups, dtype=gram.points.dtype
    )

    # SMO needs about half of a block's rows. But it computes them on its one thread, and whole blocks are built on all.
    blocks_of = gram.lazy_blocks if 2 * len(owners) >= backend.n_own_threads else gram.blocks

    def solve(some: slice) -> tuple[Array, Array]:
        if xp is np and not max_steps[some].any():  # They are done. A device would have to be waited for to know.
            return beta[some, :], max_steps[some]
        blocks = blocks_of(iterate.views[owners[some]], positions[some, :])
        own = gradient[some, :], beta[some, :], lower[some, :], upper[some, :], targets[some], max_steps[some]
        return backend.smo(Blocks(blocks, *own, iterate.n_groups))

    new_beta, steps = backend.map_in_parts(solve, len(owners), -(-(shape.size**2) // gram.tiles_of_blocks))
    return xp.reshape(new_beta, (len(problems), -1)), xp.reshape(steps, (len(problems), -1))


def aims_of(iterate: Iterate, progress: Progress, problems: HostArray, shape: Shape) -> Aims:
    gram, owners = iterate.gram, problems.repeat(shape.n_sets)
    reduction = BLOCK_REDUCTION if len(problems) == 1 else BLOCK_REDUCTION_IN_BATCH
    if gram.is_whole:  # There is nothing outside it, so it goes as far as its own gradient can be trusted.
        reduction = min(reduction, 1000 * gram.rounding.entry_eps)
    most_steps = MAX_STEPS_PER_VARIABLE * max(shape.size, 1000 // len(problems))
    max_steps = np.minimum(progress.steps_left()[owners] // shape.n_sets, most_steps)
    return Aims(progress.goal[owners], max_steps, reduction)


@fusable
def prepared(
    backend: Backend, variables: Variables, gaps: Array, aims: Aims, *, n_groups: int, dtype: DType
) -> tuple[Array, Array, Array]:
    """For each working set: its gradient in the entries' precision, the gap to solve it to, and its most steps."""
    xp, goals = backend.xp, backend.array(aims.goals)
    gaps = Slopes.at(variables, n_groups, xp).gap(xp) if gaps is None else gaps[:, 0]
    targets = xp.maximum(aims.reduction * gaps, GOAL_MARGIN * goals)
    max_steps = xp.where(gaps > goals, backend.array(aims.max_steps), 0)
    return xp.astype(variables.gradient, dtype, copy=False), targets, max_steps
