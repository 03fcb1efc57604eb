"""Peak memory beyond the caller's own data, on Linux: `python -m benchmarks.memory`."""

from pathlib import Path

import numpy as np
import scipy.sparse as sp

import svm_xp
from benchmarks.corners import data
from benchmarks.measure import in_own_process
from benchmarks.workloads import WORKLOADS


def of_workload(name, **params):
    return lambda: (*WORKLOADS[name].load(), WORKLOADS[name].params | params)


def sixty_topics():
    X, y = WORKLOADS["news20-sparse"].load()
    return X, 3 * y + np.arange(len(y)) % 3, {"kernel": "linear"}


CASES = {
    "covtype-50k": of_workload("covtype-50k"),
    "letter-26": of_workload("letter-26"),
    "10,000 rows in 300 classes": lambda: (*data(n_classes=300, class_sep=3), {}),
    "fashion-10": of_workload("fashion-10"),
    "fashion-10, `cache_size=50`": of_workload("fashion-10", cache_size=50),
    "news20-sparse": of_workload("news20-sparse"),
    "news20, linear, 60 classes": sixty_topics,
}


def megabytes(field):
    [line] = [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field)]
    return int(line.split()[1]) / 2**10


def growth(call):
    """By the kernel's own high-water mark, which `ru_maxrss` also reads."""
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    call()
    return megabytes("VmHWM") - before


def size(matrix):
    return (12 * matrix.nnz if sp.issparse(matrix) else matrix.nbytes) / 2**20


def measure(name):
    X, y, params = CASES[name]()
    svm_xp.SVC(**params).fit(X[:2500], y[:2500] == y[0]).predict(X[:2500])  # The compiled loops are loaded.
    model, some = svm_xp.SVC(**params), X[:10_000]
    fit, predict = growth(lambda: model.fit(X, y)), growth(lambda: model.predict(some))
    parts = [model.support_vectors_, model.dual_coef_, *([model.coef_] if model.kernel == "linear" else [])]
    return size(X), sum(map(size, parts)), fit, predict


if __name__ == "__main__":
    print("| Problem | X, MB | The model, MB | `fit`, MB | `predict`, MB |\n" + "| --- " * 5 + "|")
    for name in CASES:
        print("|", " | ".join([name, *(f"{value:,.0f}" for value in in_own_process(measure, name))]), "|", flush=True)
