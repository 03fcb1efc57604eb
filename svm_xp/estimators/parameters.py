"""What each parameter may be."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np

from svm_xp.estimators.validation import on_host
from svm_xp.kernels import KERNEL_NAMES

Estimator = TypeVar("Estimator")
Rule = tuple[Callable[[Any], bool], str]


def _is_number(value: Any) -> bool:
    return isinstance(value, (float, int, Real)) and not isinstance(value, bool)


def _is_integer(value: Any) -> bool:
    return isinstance(value, (int, Integral)) and not isinstance(value, bool)


def _is_one_of(value: Any, *options: str) -> bool:
    return isinstance(value, str) and value in options


def _is_flag(value: Any) -> bool:
    return isinstance(value, (bool, np.bool_))


def _is_seed(value: Any) -> bool:
    return value is None or isinstance(value, np.random.RandomState) or (_is_integer(value) and 0 <= value < 2**32)


def _is_class_weight(value: Any) -> bool:
    if isinstance(value, list):
        return all(isinstance(own, Mapping) and _is_class_weight(own) for own in value)
    if isinstance(value, Mapping):
        return all(_is_number(weight) and 0 <= weight < math.inf for weight in value.values())
    return value is None or _is_one_of(value, "balanced")


FLAG: Rule = _is_flag, "True or False"
OVO_OR_OVR: Rule = lambda v: _is_one_of(v, "ovo", "ovr"), "'ovo' or 'ovr'"
RULES: dict[str, Rule] = {
    "C": (lambda v: _is_number(v) and v > 0, "a number above 0"),
    "nu": (lambda v: _is_number(v) and 0 < v <= 1, "a number above 0 and at most 1"),
    "epsilon": (lambda v: _is_number(v) and 0 <= v < math.inf, "a finite number of at least 0"),
    "kernel": (lambda v: callable(v) or _is_one_of(v, *KERNEL_NAMES), f"a callable or one of {KERNEL_NAMES}"),
    "degree": (lambda v: _is_integer(v) and 0 <= v < 2**31, "a whole number of at least 0"),
    "gamma": (
        lambda v: _is_one_of(v, "scale", "auto") or (_is_number(v) and 0 <= v < math.inf),
        "'scale', 'auto' or a finite number of at least 0",
    ),
    "coef0": (lambda v: _is_number(v) and math.isfinite(v), "a finite number"),
    "tol": (lambda v: _is_number(v) and 0 < v < math.inf, "a finite number above 0"),
    "cache_size": (
        lambda v: _is_one_of(v, "auto") or (_is_number(v) and v > 0),
        "'auto' or megabytes above 0",
    ),
    "class_weight": (
        _is_class_weight,
        "None, 'balanced', a dict of finite weights of at least 0, or a list of such dicts",
    ),
    "max_iter": (lambda v: _is_integer(v) and v >= -1, "a whole number of at least 0, or -1 for no limit"),
    "max_time": (lambda v: v is None or (_is_number(v) and v > 0), "None or seconds above 0"),
    "n_threads": (lambda v: v is None or (_is_integer(v) and (v >= 1 or v == -1)), "None, -1 or at least 1"),
    "n_jobs": (lambda v: v is None or (_is_integer(v) and v != 0), "None or a whole number other than 0"),
    "device": (
        lambda v: v is None or (isinstance(v, str) and bool(re.fullmatch(r"cpu|cuda(:\d+)?", v))),
        "None, 'cpu', 'cuda' or 'cuda:N'",
    ),
    "verbose": (lambda v: _is_flag(v) or (_is_integer(v) and v >= 0), "True, False or a whole number"),
    "random_state": (_is_seed, "None, a RandomState or a whole number from 0 to 2**32 - 1"),
    "decision_function_shape": OVO_OR_OVR,
    "multiclass": OVO_OR_OVR,
    "shrinking": FLAG,
    "probability": (lambda v: _is_flag(v) or _is_one_of(v, "deprecated"), "True or False"),
    "break_ties": FLAG,
    "warm_start": FLAG,
}
PLAIN = frozenset([bool, int, float, str, type(None)])
PARAMETER_NAMES = frozenset([*RULES, "Cs", "gammas", "epsilons", "cv"])  # All that can hold numbers.


def wants_probabilities(estimator: Any) -> bool:
    """scikit-learn's default is "deprecated", which arrives with parameters copied from its estimators."""
    return getattr(estimator, "probability", False) not in (False, "deprecated")


def check_parameter(owner: Any, name: str, value: Any, shown_name: str | None = None) -> None:
    accepts, wanted = RULES[name]
    if not accepts(value):
        raise ValueError(
            f"The {shown_name or name!r} parameter of {type(owner).__name__} must be {wanted}. Got {value!r} instead."
        )


def check_parameters(estimator: Any) -> None:
    for name, value in vars(estimator).items():
        if name in RULES:
            check_parameter(estimator, name, value)


def store_parameters(estimator: Any, arguments: dict[str, Any]) -> None:
    """Keep a constructor's arguments, given as its `locals()`, untouched until `fit`."""
    for name, value in arguments.items():
        if value is not estimator:
            setattr(estimator, name, value)


@contextmanager
def draft_of(estimator: Estimator) -> Iterator[Estimator]:
    """A copy to fit, with its parameters on the host. The estimator takes what it learns, unless there is an error."""
    given = {name: value for name, value in vars(estimator).items() if name in PARAMETER_NAMES}
    draft = object.__new__(type(estimator))
    draft.__dict__ = vars(estimator) | {
        name: on_host(value) for name, value in given.items() if type(value) not in PLAIN
    }
    yield draft
    estimator.__dict__ = vars(draft) | given
