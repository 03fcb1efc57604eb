"""How many working sets the next round has, and how large they are, from what the last round showed."""

from functools import singledispatch
from typing import NamedTuple

from svm_xp.backends import HostArray
from svm_xp.gram import Gram
from svm_xp.gram.plan import affordable_size, has_neighbourhoods

ROOM_PER_VIOLATOR, SPARE_ROOM = 1.4, 128  # Violators are not spread evenly over the up and low sets.
# The sets double in number while they keep this share of what they would gain apart, and halve under the second.
GROW_ABOVE, SHRINK_BELOW = 0.85, 0.55
# With fewer pair steps for each variable than this, what is left to do lies between the sets.
IDLE_BELOW_STEPS = 0.03
FIRST_SETS = 8  # Where sets run at once.


class Shape(NamedTuple):
    n_sets: int
    size: int
    is_neighbourhood: bool = False  # Whether its one set gathers around the worst violator.


class Schedule:
    def __init__(self, gram: Gram) -> None:
        index, at_once = gram.index, gram.backend.costs.side_by_side > 1
        self.n_violators, self.n_free = index.n_variables, 0.0
        self.n_sets, self.needs_one_set = FIRST_SETS if at_once else 2, False
        self.extra_sets_are_free = at_once  # Until they have got in each other's way.

    def next_shape(self, gram: Gram, steps_left: HostArray) -> Shape:
        usual = gram.plan.set_size
        if gram.is_whole:
            return Shape(1, usual)
        # Each step scans its whole set, so once few variables violate, a round takes little more than those.
        enough = min(int(ROOM_PER_VIOLATOR * self.n_violators + SPARE_ROOM), gram.n_variables)
        # A batch is side by side already. And several sets gain little while one can hold all the free variables.
        is_worthwhile = self.n_free > usual or self.extra_sets_are_free
        if len(steps_left) == 1 and is_worthwhile and not self.needs_one_set:
            n_sets, most = 1, min(self.n_sets, gram.plan.max_sets, enough // gram.plan.size_step)
            while 2 * n_sets <= most and n_sets * usual < min(enough, steps_left[0]):
                n_sets *= 2
            if n_sets > 1:
                return Shape(n_sets, gram.plan.rounded(min(usual, enough // n_sets)))
        return self.one_set(gram, enough, len(steps_left))

    def one_set(self, gram: Gram, enough: int, n_problems: int) -> Shape:
        plan, size = gram.plan, gram.plan.set_size
        # Rounds undo each other unless a set retains the free variables, so it grows to twice their number. If even
        # the largest would be filled by them, it keeps its usual size.
        if self.n_free < 0.8 * plan.max_size:
            size = max(size, affordable_size(min(int(2 * self.n_free), plan.max_size), gram.budget))
        size = plan.rounded(min(enough, size))
        is_crowded = self.n_free > size and has_neighbourhoods(gram.kernel) and gram.index.n_views == 1
        return Shape(1, size, is_neighbourhood=is_crowded)

    def record(
        self, shape: Shape, n_violators: HostArray, n_free: HostArray, steps: HostArray, gain_share: float
    ) -> None:
        """Several sets, taken together, kept a `gain_share` of what they would have gained apart."""
        self.n_violators, self.n_free = int(n_violators.max()), float(n_free.mean())
        self.needs_one_set = False
        if shape.n_sets > 1:
            factor = 2 if gain_share > GROW_ABOVE else 1 if gain_share > SHRINK_BELOW else 1 / 2
            self.extra_sets_are_free &= gain_share > SHRINK_BELOW
            self.n_sets = max(2, int(factor * shape.n_sets))
            self.needs_one_set = factor * shape.n_sets < 2 or steps[0] < IDLE_BELOW_STEPS * shape.n_sets * shape.size


@singledispatch
def schedule_for(gram: Gram) -> Schedule:
    """The `cluster` package registers its own."""
    return Schedule(gram)
