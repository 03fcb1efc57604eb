"""How close a fit comes to the least work it must do, where its time goes, and how well it uses threads.

`python -m benchmarks.efficiency NAMES` takes workloads, corners and searches.
"""

import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import numpy as np
from scipy import sparse
from sklearn.base import clone

from benchmarks.heuristics import problem
from benchmarks.measure import PREDICTED_ROWS, best_seconds, prepare
from benchmarks.workloads import SEARCHES
from svm_xp.backends import backend_of, select_backend, to_host
from svm_xp.problems.predictor import Expansion
from svm_xp.problems.trainer import Trainer
from svm_xp.runtime import threads
from svm_xp.solver import decomposition
from svm_xp.solver.iterate import Iterate
from svm_xp.solver.stopping import Stopping
from svm_xp.solver.working_set import Selector

PHASES = {
    "Set-up": [(Trainer, "__init__"), (Trainer, "_operator")],
    "Selection": [(Selector, "select")],
    "Blocks and pair steps": [(decomposition, "solve_sets"), (decomposition, "read_and_combine")],
    "Products, and the matrix": [
        (Iterate, "advance"),
        (Iterate, "recompute_gradient"),
        (Iterate, "take_full_matrix_if_due"),
    ],
    "Check": [(Stopping, "review")],
}
SUMS = {"Of that, kernel sums": [(Expansion, "decisions")]}


def floor_seconds(model, X):
    """The time of `n * n_support` float32 kernel entries, at the rate of a large product.

    A multiclass fit can beat it, since a pair needs a support vector against two classes only.
    """
    backend = select_backend(backend_of(X), None)
    rows = np.arange(min(X.shape[0], backend.tile_entries // 128))
    with backend.running(None):
        kernel = model._model.kernel.bind(backend, X, rows, training=True, zero_sum=True)
        points = kernel.embed(X, rows, backend.xp.float32).points
        left, weights = points.span(slice(4096)), backend.array(np.ones((1, len(rows))), points.dtype)
        seconds = best_seconds(lambda: to_host(kernel.sums(left, points, weights)), 1.0, at_least=2)
    return seconds / len(left) / len(rows) * X.shape[0] * len(model.support_)


def efficiency(name):
    model, X, y, _ = prepare("svm_xp", name)
    shared_seconds, share = [], threads.Team.map

    def timed_map(team, function, items):
        started = time.perf_counter()
        results = share(team, function, items)
        if min(team.size, len(items)) > 1:
            shared_seconds.append(time.perf_counter() - started)
        return results

    model.fit(X, y)
    with mock.patch.object(threads.Team, "map", timed_map):
        serial = best_seconds(lambda: model.fit(X, y), 0) - sum(shared_seconds)
    one_thread = best_seconds(lambda: model.set_params(n_threads=1).fit(X, y), 2.0)
    floor = floor_seconds(model, sparse.csr_array(X) if sparse.issparse(X) else X)
    return {"floor": floor, "one_thread": one_thread, "serial": serial}


def phase_shares(run, phases):
    """The share of each phase in the time of `run`. A phase inside another counts for the outer one."""
    spent, running = Counter(), []

    def timed(phase, function):
        def call(*arguments, **options):
            if running or threading.current_thread() is not threading.main_thread():
                return function(*arguments, **options)
            running.append(time.perf_counter())
            result = function(*arguments, **options)
            spent[phase] += time.perf_counter() - running.pop()
            return result

        return call

    with ExitStack() as patches:
        for phase, places in phases.items():
            for owner, name in places:
                patches.enter_context(mock.patch.object(owner, name, timed(phase, getattr(owner, name))))
        started = time.perf_counter()
        run()
    return [f"{spent[phase] / (time.perf_counter() - started):.0%}" for phase in phases]


def profile_row(name):
    model, X, y = problem(name)
    if name in SEARCHES:
        return search_row(name, model, X, y)
    model.fit(X[:5000], y[:5000])
    seconds = best_seconds(lambda: model.fit(X, y), 5.0)
    shares, some = phase_shares(lambda: model.fit(X, y), PHASES), X[:PREDICTED_ROWS]
    floor = floor_seconds(model, sparse.csr_array(X) if sparse.issparse(X) else X)
    over_floor = best_seconds(lambda: model.predict(some), 2.0, at_least=3) / (floor * some.shape[0] / X.shape[0])
    [in_sums] = phase_shares(lambda: model.set_params(n_threads=1).predict(some), SUMS)
    return [name, f"{seconds:.3g}", f"{seconds / floor:.1f}x", *shares, f"{over_floor:.1f}x", in_sums]


def search_row(name, search, X, y):
    """Folds can share their entries, so the floor is that of one fit for each cell. The phases are of one thread."""
    seconds = best_seconds(lambda: search.fit(X, y), 5.0, at_least=2)
    cells = (clone(search.best_estimator_).set_params(**params) for params in search.cv_results_["params"])
    floor = sum(floor_seconds(cell.fit(X, y), X) for cell in cells)
    shares = phase_shares(lambda: search.set_params(n_threads=1).fit(X, y), PHASES)
    return [name, f"{seconds:.3g}", f"{seconds / floor:.1f}x", *shares, "", ""]


if __name__ == "__main__":
    header = ["Problem", "`fit`, s", "Over the floor", *PHASES, "`predict` over its floor", *SUMS]
    print("|", " | ".join(header), "|\n" + "| --- " * len(header) + "|")
    for name in sys.argv[1:]:
        print("|", " | ".join(profile_row(name)), "|", flush=True)
