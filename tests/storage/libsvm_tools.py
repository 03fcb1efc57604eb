"""LIBSVM's own programs, and data files to give them."""

import shutil
import subprocess

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file

from tests.data import blobs

LABELS = np.array([7, -2, 30, 0])  # Not sorted, and first seen in yet another order.


def libsvm(program, *arguments):
    """What `svm-train` or `svm-predict` prints."""
    if not shutil.which(f"svm-{program}"):
        pytest.skip("LIBSVM's programs are not installed (Debian has them in libsvm-tools)")
    return subprocess.run([f"svm-{program}", *map(str, arguments)], check=True, capture_output=True, text=True).stdout


def write_problem(n_classes, *, precomputed=False, zero_based=False):
    """Write the files `train` and `test` in the current folder, and return their `X, y, X_test`."""
    X, classes = blobs(300, n_classes, 5, seed=3)
    X, y = np.where(np.abs(X) < 0.3, 0, X).round(3), LABELS[classes]
    if precomputed:
        X = np.exp(-0.2 * ((X[:, None] - X[:100]) ** 2).sum(axis=2))
    written = np.column_stack([np.arange(1, 301), X]) if precomputed else X
    dump_svmlight_file(written[:100], y[:100], "train", zero_based=zero_based or precomputed)
    dump_svmlight_file(written[100:], y[100:], "test", zero_based=zero_based or precomputed)
    return X[:100], y[:100], X[100:]


def read_chances(path):
    """The probabilities of an output file, with the classes sorted."""
    with open(path) as file:
        labels = np.array(file.readline().split()[1:], int)
        return np.loadtxt(file)[:, 1:][:, labels.argsort()]
