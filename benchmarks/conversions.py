"""The command line beside LIBSVM's, and a converted model beside its source.

`python -m benchmarks.conversions [workload ...]` needs `svm-train` and `svm-predict` on the path.
"""

import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
import scipy.sparse as sp
from sklearn import svm
from sklearn.datasets import dump_svmlight_file

import svm_xp
from benchmarks.measure import PREDICTED_ROWS, best_seconds, score
from benchmarks.workloads import WORKLOADS
from svm_xp.storage.libsvm_model import KERNEL_TYPES, SVM_TYPES

DEFAULT_WORKLOADS = "a9a", "ijcnn1", "magic", "letter-26", "w8a-sparse", "kin8nm-nusvr"
FLAGS = {"C": "-c", "gamma": "-g", "nu": "-n", "epsilon": "-p", "degree": "-d", "coef0": "-r"}
# LIBSVM gets its best cache, as every peer does.
COMMANDS = {
    "svm-xp": ([sys.executable, "-m", "svm_xp", "train"], [sys.executable, "-m", "svm_xp", "predict"]),
    "LIBSVM": (["svm-train", "-m", "6000"], ["svm-predict"]),
}


def flags_of(workload):
    params = dict(workload.params)
    kernel = list(KERNEL_TYPES.values()).index(params.pop("kernel", "rbf"))
    flags = ["-s", list(SVM_TYPES.values()).index(workload.estimator), "-t", kernel]
    return [str(word) for word in flags + [word for name in params for word in (FLAGS[name], params[name])]]


def command_line(workload, X, y, unseen, labels):
    """Whole processes, with their start and their files. The score is on held-out rows."""
    with tempfile.TemporaryDirectory() as folder:
        run = partial(subprocess.run, cwd=folder, check=True, stdout=subprocess.PIPE, text=True)
        for name, rows, targets in ("train", X, y), ("test", unseen, labels):
            dump_svmlight_file(rows, targets, f"{folder}/{name}", zero_based=False)
        for name, (train, predict) in COMMANDS.items():
            training = partial(run, [*train, *flags_of(workload), "train", "model"])
            predicting = partial(run, [*predict, "test", "model", "out"])
            at_least = 2 if name == "svm-xp" else 1  # Its first run may compile.
            seconds = [best_seconds(step, at_least=at_least) for step in (training, predicting)]
            print(
                f"  {name}: train {seconds[0]:.2f} s, predict {seconds[1]:.2f} s,", predicting().stdout.split("\n")[0]
            )


def converted(workload, X, y, unseen, labels):
    source = getattr(svm, workload.estimator)(cache_size=6000, **workload.params).fit(X, y)
    ours, times = svm_xp.from_sklearn(source), {}
    for name, model in ("scikit-learn", source), ("from_sklearn", ours):
        times[name], one = (best_seconds(partial(model.predict, rows), 2.0, 2) for rows in (unseen, unseen[:1]))
        print(
            f"  {name}: predict {times[name]:.4f} s ({times['scikit-learn'] / times[name]:.0f}x), one row "
            f"{1000 * one:.2f} ms, score {score(model, unseen, labels):.4f}"
        )
    difference = np.abs(ours.predict(unseen).astype(float) - source.predict(unseen)).max()
    seconds = best_seconds(partial(svm_xp.from_sklearn, source), 0.5)
    print(f"  converting takes {seconds:.4f} s, and predictions differ by up to {difference:.1g}")


def with_small_indices(X):
    """scikit-learn's SVMs and its writer take only 32-bit indices."""
    return (
        sp.csr_array((X.data, X.indices.astype(np.int32), X.indptr.astype(np.int32)), X.shape) if sp.issparse(X) else X
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or DEFAULT_WORKLOADS:
        workload = WORKLOADS[name]
        data = list(map(with_small_indices, workload.split(PREDICTED_ROWS)))
        print(f"{name}{' (generated)' * workload.is_generated}: {len(data[1])} rows, and {len(data[3])} held out")
        command_line(workload, *data)
        converted(workload, *data)
