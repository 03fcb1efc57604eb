"""Figures beyond a plain fit: `python -m benchmarks.features [searches probability linear startup]`."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time

import numpy as np
from sklearn import svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, KFold

import svm_xp
from benchmarks.measure import best_seconds, in_own_process, prepare
from benchmarks.workloads import GRID, SEARCHES, WORKLOADS


def time_search(library, name, n_jobs):
    """`n_jobs=0` stands for our own search estimator, and any other for GridSearchCV."""
    model, X, y, _ = prepare(library, name)
    search = GridSearchCV(model, GRID, cv=KFold(5), n_jobs=n_jobs)
    if not n_jobs:
        search = getattr(svm_xp, f"{type(model).__name__}CV")(Cs=GRID["C"], gammas=GRID["gamma"], cv=KFold(5))
    search.fit(X[:2000], y[:2000])  # Enough rows to warm up the loops that the whole search uses.
    seconds = best_seconds(lambda: search.fit(X, y), at_least=3 if library == "svm_xp" else 1)
    return seconds, search.cv_results_["mean_test_score"].tolist()


def searches():
    for name in SEARCHES:
        ours, scores = in_own_process(time_search, "svm_xp", name, 0)
        print(f"{name}: {ours:.2f} s, best score {max(scores):.4f}")
        for library in ["svm_xp", "sklearnex"] + ["sklearn"] * (name == "letter-8"):  # Elsewhere it is the slower peer.
            seconds, theirs = in_own_process(time_search, library, name, 2)
            difference = np.abs(np.subtract(scores, theirs)).max()
            print(
                f"  GridSearchCV over {library}: {seconds:.2f} s ({seconds / ours:.1f}x), cells within {difference:.4f}"
            )


def probability():
    for name in "ijcnn1", "fashion-10":
        model, X, y, _ = prepare("svm_xp", name)
        plain, calibrated = (
            best_seconds(lambda m=model, X=X, y=y, on=on: m.set_params(probability=on).fit(X, y), at_least=3)
            for on in (False, True)
        )
        print(f"{name}: {plain:.2f} s plain, {calibrated:.2f} s with probability=True ({calibrated / plain:.2f}x)")
    for name in "magic", "letter-26":
        (X, y), params, cut = WORKLOADS[name].load(), WORKLOADS[name].params, 12_000
        models = {
            "ovo": svm_xp.SVC(probability=True, **params),
            "ovr": svm_xp.SVC(probability=True, multiclass="ovr", **params),
            "CalibratedClassifierCV": CalibratedClassifierCV(svm.SVC(**params), ensemble=False, n_jobs=-1),
        }
        if "probability" in svm.SVC().get_params():
            models["sklearn"] = svm.SVC(probability=True, random_state=0, **params)
        losses = {key: log_loss(y[cut:], m.fit(X[:cut], y[:cut]).predict_proba(X[cut:])) for key, m in models.items()}
        print(f"{name}, held-out log loss:", ", ".join(f"{key} {loss:.4f}" for key, loss in losses.items()))


def linear():
    X, y = WORKLOADS["news20-sparse"].load()
    model, some = svm_xp.SVC(kernel="linear").fit(X, y), X[:5000]
    print(f"linear predict of 5,000 rows of news20: {best_seconds(lambda: model.predict(some)):.3f} s")


def first_prediction(path):
    model = svm_xp.load(path)
    rows = model.support_vectors_[:5]
    return best_seconds(lambda: model.predict(rows), 0), "numba" in sys.modules


def startup():
    for name in "magic", "fashion-2", "news20-sparse":
        model, X, y, _ = prepare("svm_xp", name)
        with tempfile.TemporaryDirectory() as folder:
            model.fit(X, y).save(path := f"{folder}/model.npz")
            print(
                "{}, first predict of 5 rows: {:.4f} s, Numba loaded: {}".format(
                    name, *in_own_process(first_prediction, path)
                )
            )

    def seconds(module, **environment):
        code = f"from {module} import SVC; from sklearn.datasets import load_iris as d; SVC().fit(*d(return_X_y=True))"
        command = [sys.executable, "-c", code]
        return best_seconds(
            lambda: subprocess.run(command, env=os.environ | environment, check=True), 0 if environment else 9
        )

    with tempfile.TemporaryDirectory() as empty:
        first = seconds("svm_xp", NUMBA_CACHE_DIR=empty)
    ours, theirs = seconds("svm_xp"), seconds("sklearn.svm")
    print(f"import and fit iris: {ours:.2f} s, the first time {first:.2f} s, sklearn {theirs:.2f} s")

    signal.signal(signal.SIGINT, signal.default_int_handler)
    model, X, y, _ = prepare("svm_xp", "covtype-200k")
    model.fit(X[:3000], y[:3000])
    waits = []
    for delay in 0.1, 0.5, 1, 2, 4:
        threading.Timer(delay, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
        started = time.perf_counter()
        try:
            model.fit(X, y)
        except KeyboardInterrupt:
            waits.append(time.perf_counter() - started - delay)
    print(f"Ctrl-C during covtype-200k: at most {max(waits):.3f} s in {len(waits)} tries")


if __name__ == "__main__":
    for section in sys.argv[1:] or ["searches", "probability", "linear", "startup"]:
        {function.__name__: function for function in (searches, probability, linear, startup)}[section]()
