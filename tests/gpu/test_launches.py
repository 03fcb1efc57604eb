"""On a GPU, Python's time goes with the launches, and the device idles at each wait. So a round must make few."""

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.base import clone

import svm_xp
from svm_xp.solver.working_set import Selector
from tests.data import blobs

LAUNCHES = "kernel", "cub", "sort", "gemm", "solver", "memset", "d2d", "h2d"


def count(events):
    return sum(event.kind in LAUNCHES for event in events), sum(event.kind == "sync" for event in events)


@pytest.fixture
def rounds_of(simulator, monkeypatch):
    """A function that fits, and gives the shape and the events of each round but the first and last of a descent."""
    select = Selector.select

    def fit(model, X, y):
        marks = []
        with simulator.trace() as events:

            def mark(selector, problems, shape):
                marks.append((selector, shape, len(events)))
                return select(selector, problems, shape)

            monkeypatch.setattr(Selector, "select", mark)
            model.fit(X, y)
        triples = zip(marks, marks[1:], marks[2:], strict=False)
        return [(own[1], events[own[2] : after[2]]) for before, own, after in triples if before[0] is after[0]]

    return fit


@pytest.mark.parametrize(
    "model, n_rows, n_classes, n_features",
    [
        (svm_xp.SVC(C=10), 2500, 2, 4),
        (svm_xp.SVC(C=10), 3000, 5, 4),
        (svm_xp.NuSVR(), 1200, 2, 4),
        (svm_xp.SVC(C=10), 2000, 3, 300),
        (svm_xp.SVCCV(Cs=[1, 10], gammas=[0.2], cv=3), 1500, 2, 4),
    ],
    ids=["binary", "class pairs", "regression", "wide", "search"],
)
def test_a_round_takes_a_dozen_launches_and_one_wait(cupy, rounds_of, model, n_rows, n_classes, n_features):
    X, y = blobs(n_rows, n_classes, n_features, spread=2 / n_features**0.5)
    rounds = rounds_of(clone(model).set_params(tol=1e-5), cupy.asarray(X), y)
    launches, waits = np.array([count(events) for shape, events in rounds if not shape.is_neighbourhood]).T
    assert len(waits) and waits.tolist() == [1] * len(waits) and np.median(launches) <= 13 and launches.max() <= 20


@pytest.mark.usefixtures("as_if_large")
def test_a_round_of_several_sets_waits_once(cupy, rounds_of):
    X, y = blobs(600)
    rounds = rounds_of(svm_xp.SVC(C=10, gamma=3, shrinking=False), cupy.asarray(X), y)
    launches, waits = np.array([count(events) for shape, events in rounds if shape.n_sets > 1]).T
    assert len(waits) > 3 and set(waits.tolist()) == {1} and launches.max() <= 32


def test_sparse_rows_stay_sparse_and_on_the_device(cupy, rounds_of):
    rng = np.random.default_rng(0)
    X, y = sp.random_array((1300, 20_000), density=2e-4, rng=rng, format="csr"), rng.integers(2, size=1300)
    rounds = rounds_of(svm_xp.SVC(device="cuda", C=10, gamma=0.5, tol=1e-5), X, y)
    assert rounds and max(sum(e.amount for e in events if e.kind in ("h2d", "d2h")) for _, events in rounds) < 1000


@pytest.mark.parametrize("method", ["predict", "decision_function"])
def test_a_prediction_waits_twice(cupy, simulator, method):
    X, y = blobs(2000)
    predict, data = getattr(svm_xp.SVC().fit(X, y), method), cupy.asarray(X)
    predict(data)
    with simulator.trace() as events:
        predict(data)
    launches, waits = count(events)
    assert launches <= 20 and waits <= 2
