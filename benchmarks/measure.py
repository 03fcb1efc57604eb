"""Measure one library on one workload. `in_own_process` gives each measurement a fresh process."""

import importlib
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from sklearn.metrics.pairwise import pairwise_kernels

from benchmarks.workloads import WORKLOADS
from tests import oracle

MODULES = {"svm_xp": "svm_xp", "sklearnex": "sklearnex.svm", "sklearn": "sklearn.svm"}
PREDICTED_ROWS = 5000
MAX_CHECKED_ENTRIES = 4e9  # Beyond this, the gap is recomputed on a sample of the rows.


def in_own_process(function, *arguments, timeout=None):
    """The JSON result of `function(*arguments)`, or None if it ran out of time."""
    module = sys.modules[function.__module__].__spec__.name
    code = f"import json, {module} as m; print(json.dumps(m.{function.__name__}(*{arguments!r})))"
    try:
        done = subprocess.run(
            [sys.executable, "-c", code],
            cwd=Path(__file__).parents[1],
            stdout=subprocess.PIPE,
            timeout=timeout,
            check=True,
        )
    except subprocess.TimeoutExpired:
        return None
    return json.loads(done.stdout.splitlines()[-1])


def best_seconds(function, budget=4.0, at_least=1):
    """The least time of several calls: up to 3, or up to 50 of quick ones, while the budget lasts."""
    times = []
    while len(times) < at_least or (sum(times) < budget and len(times) < (50 if sum(times) < 0.5 else 3)):
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return min(times)


def prepare(library, name, **params):
    """The estimator and data with each library's best settings, or None if it lacks the estimator."""
    workload = WORKLOADS[name]
    estimator = getattr(importlib.import_module(MODULES[library]), workload.estimator, None)
    if estimator is None:
        return None
    X, y = workload.load()
    params = workload.params | ({} if library == "svm_xp" else {"cache_size": 6000}) | params
    return estimator(**params), X.astype(np.float32) if library == "sklearnex" else X, y, X


def score(model, X, y):
    return float(model.score(X, y) if hasattr(model, "score") else np.mean(model.predict(X) == 1))


def held_out_score(model, name, dtype=np.float64):
    """On rows that follow the workload's own. If there are too few, the model is fitted again without its last ones."""
    workload = WORKLOADS[name]
    X, y, unseen, labels = workload.split(PREDICTED_ROWS)
    if len(y) != workload.rows:
        model.fit(X.astype(dtype), y)
    return score(model, unseen.astype(dtype), labels)


def true_gap(model, X, y, max_entries=MAX_CHECKED_ENTRIES):
    """The largest KKT gap of any binary problem in float64, and whether that is from a sample."""
    gamma = oracle.numeric_gamma(model, X, None) if isinstance(model.gamma, str) else model.gamma
    options = {
        "metric": model.kernel,
        "filter_params": True,
        "gamma": gamma,
        "degree": model.degree,
        "coef0": model.coef0,
    }
    gaps, sampled = [], False
    for problem in oracle.binary_problems(model, y):
        used, sums = problem.coef != 0, np.full(len(problem.rows), np.nan)
        vectors, stride = X[problem.rows[used]], int(np.ceil(len(sums) * used.sum() / max_entries))
        checked, sampled = np.arange(0, len(sums), stride), sampled or stride > 1
        for part in np.array_split(checked, 1 + len(checked) * used.sum() // 10**7):
            sums[part] = pairwise_kernels(X[problem.rows[part]], vectors, **options) @ problem.coef[used]
        gaps.append(
            oracle.gap_of(
                model,
                problem,
                sums,
                y[problem.rows],
                np.ones(len(sums)),
                slack=1e-4 if hasattr(model, "_onedal_estimator") else 1e-9,
            )
        )
    return float(max(gaps)), bool(sampled)


def fit_and_predict(library, name, params):
    prepared = prepare(library, name, **params)
    if prepared is None:
        return {}
    model, X, y, exact_X = prepared
    model.fit(X[:3000], y[:3000]).predict(X[:200])  # Warm up.
    fit = best_seconds(lambda: model.fit(X, y), 6.0)
    resource = importlib.import_module("resource")  # Not on Windows, where the tests import this module too.
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    some, one = X[:PREDICTED_ROWS], X[:1]
    gap, sampled = true_gap(model, exact_X, y)
    result = {
        "fit": fit,
        "predict": best_seconds(lambda: model.predict(some), 2.0),
        "predict_one": best_seconds(lambda: model.predict(one), 0.5),
        "megabytes": megabytes,
        "gap": gap,
        "gap_is_sampled": sampled,
        "n_support": len(model.support_),
    }
    return result | {"score": held_out_score(model, name, X.dtype)}
