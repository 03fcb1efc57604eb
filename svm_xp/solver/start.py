"""A feasible point to start from."""

from dataclasses import replace

import numpy as np

from svm_xp.backends import HostArray, to_host
from svm_xp.backends.portable.smo_rules import in_group
from svm_xp.gram import Gram
from svm_xp.gram.factory import restricted
from svm_xp.solver.decomposition import descend
from svm_xp.solver.duals import Duals
from svm_xp.solver.iterate import iterate_on
from svm_xp.solver.limits import Limits
from svm_xp.solver.progress import Progress

SAMPLE_STRIDE = 8
ROUGH_TOL = 0.05
ROUGH_EFFORT = 5  # For each variable of the sample.


def feasible_start(duals: Duals, views: HostArray, guess: HostArray | None, gram: Gram, limits: Limits) -> HostArray:
    if guess is not None:
        return duals.nearest_feasible(guess)
    if not duals.sums.any():
        return np.zeros_like(duals.linear)
    is_large = gram.n_variables >= 2 * SAMPLE_STRIDE * gram.backend.costs.set_sizes[0] and not gram.is_whole
    # The sample's pair steps are not counted, so none are taken under a limit on them.
    if is_large and gram.index.n_views == 1 and limits.max_steps >= ROUGH_EFFORT * gram.n_variables:
        return _from_a_sample(duals, views, gram, limits)
    return duals.nearest_feasible(np.zeros_like(duals.linear)) if gram.is_whole else _filled_at_random(duals)


def _from_a_sample(duals: Duals, views: HostArray, gram: Gram, limits: Limits) -> HostArray:
    """For the nu forms, whose start must put a share `nu` of the variables at a bound.

    Each wrong choice costs two kernel rows, one to bring it in and one to take it out. So a sample is solved roughly,
    and the variables that its model would push furthest from zero are filled first.
    """
    positions = np.arange(0, gram.n_variables, SAMPLE_STRIDE)
    groups = np.array([in_group(duals.upper, group, duals.n_groups) for group in range(duals.n_groups)])
    room = groups * (duals.upper - duals.lower)
    share = np.nan_to_num(room[:, :, positions].sum(axis=2) / room.sum(axis=2)).T
    sample = duals.rearranged(lambda array: array.take(positions, axis=1))._replace(sums=duals.sums * share)

    iterate = iterate_on(restricted(gram, positions), sample, views, _filled_at_random(sample))
    iterate.recompute_gradient(iterate.everyone, limits)
    progress = Progress(np.full(len(views), ROUGH_TOL), ROUGH_EFFORT * len(positions), limits.max_steps)
    descend(iterate, progress, iterate.everyone, replace(limits, report=None))

    beta = to_host(iterate.beta).astype(np.float64)
    gradient = duals.linear - to_host(gram.product(views, np.broadcast_to(positions, beta.shape), beta))
    return _filled_in_order(duals, np.argsort(np.where(duals.upper > 0, -gradient, gradient), axis=1))


def _filled_at_random(duals: Duals) -> HostArray:
    """Rows may be in order of place, and a start all in one corner would be far from the optimum."""
    return _filled_in_order(duals, np.random.default_rng(0).permutation(duals.linear.shape[1])[None])


def _filled_in_order(duals: Duals, order: HostArray) -> HostArray:
    ordered = duals.rearranged(lambda array: np.take_along_axis(array, order, axis=1))
    return np.take_along_axis(ordered.nearest_feasible(np.zeros_like(duals.linear)), np.argsort(order, axis=1), axis=1)
