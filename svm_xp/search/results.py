"""From the cells of a search to its table, its best cell, and what its user should be told."""

import warnings
from collections import Counter
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from scipy.stats import rankdata
from sklearn.exceptions import FitFailedWarning
from sklearn.model_selection import ParameterGrid

from svm_xp.backends import HostArray
from svm_xp.search.job import TEST, TRAIN, Cell, Job
from svm_xp.search.scoring import Metric

GRID_FACTOR = 4.0


def metrics_of(job: Job, cells: list[Cell]) -> list[Metric]:
    """Only a callable's results tell which metrics it has."""
    found = (metric for cell in cells for scores in cell.scores.values() for metric in scores.values)
    return job.scoring.named_metrics or list(dict.fromkeys(found))


def ranking_metric(refit: Any, metrics: Sequence[Metric]) -> str | None:
    """The name in the table of the metric that chooses the best cell, if one does."""
    if callable(refit):
        return None
    if None in metrics:
        return "score"
    if refit and refit not in metrics:
        raise ValueError(
            f"For multi-metric scoring, refit={refit!r} does not say how to choose the best cell. Set refit to one "
            f"of {list(metrics)}, to a callable that picks an index from cv_results_, or to False."
        )
    return refit or None


def report_failures(cells: list[Cell], error_score: float | str) -> None:
    """As GridSearchCV does: a warning for the cells that get `error_score`, or an error if all do."""
    fit_errors = Counter(cell.fit_error for cell in cells if cell.fit_error)
    score_errors = Counter(error for cell in cells for scores in cell.scores.values() for error in scores.errors)

    def listed(errors: Counter[str]) -> str:
        return "".join(f"\n{count} with {error}" for error, count in errors.most_common(5))

    if fit_errors.total() == len(cells):
        raise ValueError(f"All the {len(cells)} fits failed:{listed(fit_errors)}")
    if not any(cell.scores[TEST].values for cell in cells if not cell.fit_error):
        raise ValueError(f"Scoring failed for every fit:{listed(score_errors)}")
    outcome = f"The score is then {error_score}, and error_score='raise' would show where:"
    if fit_errors:
        message = f"{fit_errors.total()} fits failed out of a total of {len(cells)}. {outcome}{listed(fit_errors)}"
        warnings.warn(message, FitFailedWarning, stacklevel=4)
    if score_errors:
        warnings.warn(f"Scoring failed. {outcome}{listed(score_errors)}", UserWarning, stacklevel=4)


def tabulate(job: Job, cells: list[Cell]) -> dict[str, Any]:
    """`cv_results_`, with the keys and the order of rows that GridSearchCV has."""
    names, params = sorted(job.axes), list(ParameterGrid(job.axes))
    ordered = sorted(cells, key=lambda cell: (*(cell.place[name] for name in names), cell.fold))
    results: dict[str, Any] = {"params": params}
    for name in names:
        values = [setting[name] for setting in params]
        results[f"param_{name}"] = np.array(values, object if any(isinstance(v, str) for v in values) else None)

    def summarise(name: str, values: list[Any]) -> HostArray:
        table = np.array(values, float).reshape(len(params), len(job.splits))
        results[f"mean_{name}"], results[f"std_{name}"] = table.mean(axis=1), table.std(axis=1)
        return table

    def score(cell: Cell, side: int, metric: Metric) -> float | str:
        return ({} if cell.fit_error else cell.scores[side].values).get(metric, job.scoring.error_score)

    summarise("fit_time", [cell.fit_time for cell in ordered])
    summarise("score_time", [cell.score_time for cell in ordered])
    for metric in metrics_of(job, cells):
        for side in job.sides:
            name = f"{'train' if side == TRAIN else 'test'}_{'score' if metric is None else metric}"
            table = summarise(name, [score(cell, side, metric) for cell in ordered])
            results |= {f"split{fold}_{name}": column.copy() for fold, column in enumerate(table.T)}
            if side == TEST:
                means = results[f"mean_{name}"]
                results[f"rank_{name}"] = rankdata(-np.where(np.isnan(means), -np.inf, means), "min").astype(np.int32)
    return results


def best_ranked(results: dict[str, Any], metric: str) -> int:
    if np.isnan(results[f"mean_test_{metric}"]).all():
        raise ValueError(f"Every cell has a NaN {metric} on some fold. Use larger folds, or another scoring.")
    return int(results[f"rank_test_{metric}"].argmin())


def chosen_by(refit: Any, results: dict[str, Any]) -> int:
    index, n_cells = refit(results), len(results["params"])
    message = f"refit returned {index!r}. It must return the index of a cell, from 0 to {n_cells - 1}."
    if not isinstance(index, Integral):
        raise TypeError(message)
    if not 0 <= int(index) < n_cells:
        raise IndexError(message)
    return int(index)


def report_edges(results: dict[str, Any], best: int, metric: str | None, default_axes: dict[str, list[float]]) -> None:
    """Warn of each axis that ends at the best cell, unless a cell further in is as good."""
    edges, ways_out = [], []
    for name, values in default_axes.items():
        column, value = results[f"param_{name}"], results["params"][best][name]
        if len(values) < 3 or value not in (values[0], values[-1]):  # A shorter axis is all edge.
            continue
        if metric is not None and (results[f"rank_test_{metric}"][column != value] == 1).any():
            continue
        end, direction = ("lowest", -1) if value == values[0] else ("highest", 1)
        beyond = sorted(float(f"{value * GRID_FACTOR ** (direction * step):.3g}") for step in range(-1, 3))
        edges.append(f"{name}={value:.3g} is the {end} tried")
        ways_out.append(f"{name}s={beyond}")
    if edges:
        warnings.warn(
            f"The best cell is on the edge of the default grid: {' and '.join(edges)}. A better one may lie beyond "
            f"it: try {', '.join(ways_out)}.",
            UserWarning,
            stacklevel=5,
        )
