"""The rules of second-order SMO (Fan, Chen and Lin, 2005), written once.

A pair step raises one variable and lowers another by the same amount, which keeps their sum. The first comes from
the up set, of variables that can rise, and the second from the low set, of those that can fall.

On an ill-conditioned problem such steps zigzag along a valley. So after each run of them, a momentum step repeats part
of the run's net move, as in Nesterov's method with the restarts of O'Donoghue and Candes (2015).

The rules use only operators, `minimum`, `maximum` and `where`, so the same source runs on whole
arrays, in Numba and in `cupyx.jit`. No entry meets a literal, which would change its width.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

Rule = Callable[..., Any]

MOMENTUM_PERIOD = 97  # In pair steps. Odd, so that it falls to each of two groups in turn.


def can_rise(beta: Any, upper: Any) -> Any:
    return beta < upper


def can_fall(beta: Any, lower: Any) -> Any:
    return beta > lower


def in_group(upper: Any, group: Any, n_groups: Any) -> Any:
    """With two sums fixed, group 0 has the variables that may be positive and group 1 the rest."""
    return (n_groups == 1) | ((upper > 0) == (group == 0))


def gain(slope: Any, curvature: Any) -> Any:
    """Twice what the objective would gain from the best step along a pair, bounds aside."""
    return slope * slope / curvature


def has_gained(slope_here: Any, slope_at_anchor: Any) -> Any:
    """Whether the objective rose along a move, given its slope at both ends. If not, there is no momentum step."""
    return slope_here + slope_at_anchor > 0


def momentum(streak: Any) -> Any:
    """The share of a move to repeat, after `streak` runs in a row that ended still climbing. It tends to 0.94."""
    return streak / (1.0625 * streak + 1.5)


def extrapolated(beta: Any, anchor: Any, share: Any) -> Any:
    """Where a momentum step aims. The bounds may cut some of it off."""
    return beta + share * (beta - anchor)


def absorbs(room: Any, surplus: Any) -> Any:
    """Whether a variable can take up a surplus. Strictly, so that rounding cannot carry it past a bound."""
    return ((-room < surplus) & (surplus < room)) | (surplus == 0)


class Rules(NamedTuple):
    can_rise: Rule
    can_fall: Rule
    in_group: Rule
    gain: Rule
    curvature: Rule
    clipped_step: Rule
    risen: Rule
    fallen: Rule
    has_gained: Rule
    restarted: Rule
    momentum: Rule
    extrapolated: Rule
    clipped: Rule
    headroom: Rule
    absorbs: Rule


def bind(compile_rule: Rule, minimum: Rule, maximum: Rule, where: Rule) -> Rules:
    """The rules for one compiler, given its three elementary functions."""

    def curvature(k_ii: Any, k_jj: Any, k_ij: Any, eps: Any, tiny: Any) -> Any:
        # Equal rows give a flat direction, and an indefinite kernel one that curves the wrong
        # way. Flooring at the entries' own rounding sends both to a bound, at any scale.
        return maximum((k_ii - k_ij) + (k_jj - k_ij), maximum(eps * k_ii, tiny))

    def clipped_step(step: Any, beta_i: Any, upper_i: Any, beta_j: Any, lower_j: Any) -> Any:
        # Round the step to one that both can take exactly, or their sum would drift.
        exact = (beta_i + step) - beta_i
        exact = beta_j - (beta_j - exact)
        # A row with huge kernel values needs steps that are too small for its partner to register.
        return minimum(where(exact > 0, exact, step), minimum(upper_i - beta_i, beta_j - lower_j))

    # A variable that reaches a bound lands on it exactly.
    def risen(beta: Any, step: Any, upper: Any) -> Any:
        return where(step == upper - beta, upper, minimum(beta + step, upper))

    def fallen(beta: Any, step: Any, lower: Any) -> Any:
        return where(step == beta - lower, lower, maximum(beta - step, lower))

    def restarted(streak: Any, slope_here: Any) -> Any:
        """The streak goes on only while the objective still rises along the move."""
        return where(slope_here > 0, streak, streak - streak)

    def clipped(beta: Any, lower: Any, upper: Any) -> Any:
        return minimum(maximum(beta, lower), upper)

    def headroom(beta: Any, lower: Any, upper: Any) -> Any:
        return minimum(upper - beta, beta - lower)

    rules = can_rise, can_fall, in_group, gain, curvature, clipped_step, risen, fallen
    of_momentum = has_gained, restarted, momentum, extrapolated, clipped, headroom, absorbs
    return Rules(*map(compile_rule, (*rules, *of_momentum)))


def choose(condition: Any, if_true: Any, if_false: Any) -> Any:
    """`where` for scalars."""
    return if_true if condition else if_false
