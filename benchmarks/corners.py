"""Unusual problems on generated data, beside the peers: `python -m benchmarks.corners [names]`."""

import importlib
import sys
import warnings

import numpy as np
import pandas as pd
from sklearn.datasets import make_classification
from sklearn.metrics.pairwise import laplacian_kernel, rbf_kernel

from benchmarks.measure import MODULES, best_seconds, in_own_process


def data(n_rows=10_000, n_features=20, n_classes=2, **options):
    informative = min(n_features, 12)
    shape = {"n_informative": informative, "n_redundant": 0, "n_clusters_per_class": 1 + (n_classes == 2)}
    return make_classification(n_rows, n_features, n_classes=n_classes, random_state=0, **shape | options)


def changed(change, **options):
    return lambda: change(*data(**options))


def with_outliers(X, y):
    X[::1000] *= 1000
    return X, y


def torch_tensors(X, y):
    return importlib.import_module("torch").asarray(X), y


def fingerprints():
    """4,000 molecules of 2,048 bits, whose class depends on a few of them."""
    rng = np.random.default_rng(0)
    bits = rng.random((4000, 2048)) < np.geomspace(0.4, 0.004, 2048)
    return bits.astype(float), (bits[:, :40] @ rng.normal(size=40) > 0).astype(int)


def tanimoto(A, B):
    shared = A @ B.T
    return shared / (A.sum(axis=1)[:, None] + B.sum(axis=1) - shared)


def words():
    """Each is a row of character codes, which is how scikit-learn must be given strings."""
    codes = np.random.default_rng(0).integers(97, 101, size=(600, 30))
    return codes.astype(float), ((codes[:, 1:] == codes[:, :-1]).sum(axis=1) > 7).astype(int)


def shared_trigrams(A, B):
    left, right = ([{bytes(row[i : i + 3]) for i in range(28)} for row in side.astype(np.uint8)] for side in (A, B))
    return np.array([[len(a & b) for b in right] for a in left]) / 28


# Each has its data, its parameters, and the method to time after `fit`.
CORNERS = {
    "sorted by class": (changed(lambda X, y: (X[np.argsort(y)], np.sort(y))), {}),
    "99:1": (lambda: data(30_000, weights=[0.99]), {}),
    "100 classes": (lambda: data(n_classes=100, class_sep=2), {}),
    "1,000 classes": (lambda: data(n_classes=1000, class_sep=3), {}),
    "2 features": (lambda: data(20_000, 2, flip_y=0.1), {}),
    "10,000 features": (lambda: data(2000, 10_000), {}),
    "2,000 features": (lambda: data(10_000, 2000), {}),
    "500 features": (lambda: data(n_features=500), {}),
    "300 features": (lambda: data(n_features=300), {}),
    "few support vectors": (lambda: data(5000, class_sep=4, flip_y=0), {}),
    "outliers": (changed(with_outliers), {"gamma": 0.02}),
    "tiny gamma": (data, {"gamma": 1e-7}),
    "huge gamma": (data, {"gamma": 100}),
    "huge gamma, 500 features": (lambda: data(n_features=500), {"gamma": 100}),
    "tiny C": (data, {"C": 1e-4}),
    "huge C": (lambda: data(flip_y=0.1), {"C": 1e5}),
    "equal rows": (changed(lambda X, y: (X[:, :6] > 0, y), n_rows=20_000), {}),
    "linear": (data, {"kernel": "linear"}),
    "linear, 300 features": (lambda: data(4000, 300), {"kernel": "linear", "C": 0.1}),
    "poly": (data, {"kernel": "poly"}),
    "sigmoid": (data, {"kernel": "sigmoid"}),
    "laplacian": (data, {"kernel": "laplacian", "gamma": 1 / 20}),
    "ovr": (lambda: data(n_classes=10), {"multiclass": "ovr"}),
    "weights": (changed(lambda X, y: (X, y, np.random.default_rng(0).exponential(size=len(y)))), {}),
    "float32": (changed(lambda X, y: (X.astype(np.float32), y)), {}),
    "frame": (changed(lambda X, y: (pd.DataFrame(X).add_prefix("x"), y)), {}),
    "tensors": (changed(torch_tensors), {}),
    "decision_function": (lambda: data(n_classes=10), {}, "decision_function"),
    "predict_proba": (lambda: data(n_classes=10), {"probability": True}, "predict_proba"),
    "precomputed": (changed(lambda X, y: (rbf_kernel(X, gamma=0.02), y)), {"kernel": "precomputed"}),
    "callable": (data, {"kernel": rbf_kernel}),
    "Tanimoto": (fingerprints, {"kernel": tanimoto}),
    "strings": (words, {"kernel": shared_trigrams}),
}


def time_corner(library, name):
    warnings.simplefilter("ignore", FutureWarning)
    make_data, params, *method = CORNERS[name]
    X, y, *weights = make_data()
    estimator = importlib.import_module(MODULES[library]).SVC
    if library == "svm_xp":
        model = estimator(**params)
    else:  # The peers get what they lack in the way that their users would.
        X = X if hasattr(X, "iloc") else np.asarray(X, np.float32 if library == "sklearnex" else None)
        own = {
            key: laplacian_kernel if value == "laplacian" else value
            for key, value in params.items()
            if key != "multiclass"
        }
        model = estimator(cache_size=6000, **own)
        if "multiclass" in params:
            model = importlib.import_module("sklearn.multiclass").OneVsRestClassifier(model)
    if library != "sklearn":  # The others compile or load code in a first fit.
        model.fit(X, y, *weights)
    fit = best_seconds(lambda: model.fit(X, y, *weights), 3.0)
    call, some = getattr(model, (*method, "predict")[0]), X[: 200 if name == "1,000 classes" else 2000]
    return fit, best_seconds(lambda: call(some), 0.5), float(model.score(some, y[: len(some)]))


if __name__ == "__main__":
    print("| Problem | svm_xp `fit`, s | Fastest peer, s | Ratio | Prediction ratio | Score | Peer's score |")
    print("| --- " * 7 + "|")
    for name in sys.argv[1:] or CORNERS:
        ours, *peers = (in_own_process(time_corner, library, name, timeout=40) for library in MODULES)
        peers = [peer for peer in peers if peer] or [[float("nan")] * 3]
        (fit, _, score), predict = min(peers), min(peer[1] for peer in peers)
        cells = (
            f"{ours[0]:.3g} | {fit:.3g} | {fit / ours[0]:.1f}x | {predict / ours[1]:.1f}x | {ours[2]:.3f} | {score:.3f}"
        )
        print(f"| {name} | {cells} |", flush=True)
