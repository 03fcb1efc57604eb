"""How close a fit comes to the least work it must do, and how well it uses threads."""

import time
from unittest import mock

import numpy as np
from scipy import sparse

from benchmarks.measure import best_seconds, prepare
from svm_xp.backends import backend_of, select_backend, to_host
from svm_xp.runtime import threads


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
