"""Apply a search's scorers to one model, and say what becomes of an error."""

import inspect
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import is_classifier
from sklearn.metrics import check_scoring

Scorer = Callable[..., Any]
Metric = str | None  # A name, or None if there is only one.

# These end the whole search, whatever `error_score` is.
FATAL = CancelledError, MemoryError


class Scores(NamedTuple):
    values: dict[Metric, float]  # Without the metrics that failed.
    errors: list[str]


class ProcessLock:
    """A lock that can be sent to another process, which gets a new one."""

    def __init__(self) -> None:
        self.lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessLock, ()


def scorers_of(estimator: Any, scoring: Any) -> Scorer | dict[str, Scorer]:
    """As `scorer_` of GridSearchCV: one scorer, which may return a dict, or several by name."""
    scorer = check_scoring(estimator, scoring)
    return getattr(scorer, "_scorers", scorer)


class Scoring:
    def __init__(self, estimator: Any, scoring: Any, error_score: float | str) -> None:
        scorers = scorers_of(estimator, scoring)
        by_name: dict[Any, Scorer] = scorers if isinstance(scorers, dict) else {None: scorers}
        self.error_score = error_score
        self.named_metrics: list[Metric] = [name for name in by_name if name is not None]
        # scikit-learn's scorers ask about the rows that they are given. Another may ask about anything.
        self.is_plain = all(map(_is_scikit_learns, by_name.values()))
        self.one_at_a_time = ProcessLock()  # A scorer need not be safe for threads.
        self._calls = [(name, scorer, _takes_weights(scorer)) for name, scorer in by_name.items()]
        if is_classifier(estimator) and scoring in (None, "accuracy"):
            self._calls = [(None, _accuracy, True)]
        elif self.is_plain and len(by_name) > 1:  # Together, they ask for each kind of prediction once.
            groups: dict[bool, dict[Any, Scorer]] = {}
            for name, scorer, takes_weights in self._calls:
                groups.setdefault(takes_weights, {})[name] = scorer
            self._calls = [
                (None, check_scoring(estimator, group, raise_exc=error_score == "raise"), takes_weights)
                for takes_weights, group in groups.items()
            ]

    def measure(self, estimator: Any, X: Any, y: Any, weights: Any) -> Scores:
        scores = Scores({}, [])
        for name, scorer, takes_weights in self._calls:
            options = {"sample_weight": weights} if takes_weights and weights is not None else {}
            try:
                result = scorer(estimator, X, y, **options)
                by_name = result if name is None and isinstance(result, dict) else {name: result}
                for metric, value in by_name.items():
                    if self.is_plain and isinstance(value, str):  # In a group, the traceback of one that failed.
                        scores.errors.append(f"{metric}: {value}")
                    else:
                        scores.values[metric] = float(value)
            except Exception as error:
                scores.errors.append(self.tolerate(error))
        return scores

    def tolerate(self, error: Exception) -> str:
        """Describe an error that costs only its cell, and raise any other."""
        if self.error_score == "raise" or isinstance(error, FATAL):
            raise error
        return f"{type(error).__name__}: {error}"


def _accuracy(estimator: Any, X: Any, y: Any, sample_weight: Any = 1.0) -> float:
    """`accuracy_score` would check the labels again for every cell, which is a tenth of a small search."""
    is_right = estimator.predict(X) == np.ravel(y)
    return float(np.average(is_right, weights=np.broadcast_to(sample_weight, is_right.shape)))


def _is_scikit_learns(scorer: Scorer) -> bool:
    return type(scorer).__module__.startswith("sklearn.")


def _takes_weights(scorer: Scorer) -> bool:
    if _is_scikit_learns(scorer) and not hasattr(scorer, "_score_func"):  # It calls the estimator's `score`.
        return True
    return "sample_weight" in inspect.signature(getattr(scorer, "_score_func", scorer)).parameters
