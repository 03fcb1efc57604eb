"""This tree beside an earlier commit, in one run: `python -m benchmarks.release COMMIT [workloads or groups]`.

Each has a process of its own. They take turns, so that a slow spell of the machine falls on both.
"""

import argparse
import importlib
import io
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from sklearn.model_selection import KFold

from benchmarks.measure import best_seconds, held_out_score, prepare, true_gap
from benchmarks.workloads import GRID, GROUPS, SEARCHES

ROOT = Path(__file__).parents[1]


def import_from(folder):
    sys.path.insert(0, str(folder))
    assert Path(importlib.import_module("svm_xp").__file__).is_relative_to(folder), "another copy was imported first"


@lru_cache(1)
def warm_problem(name):
    model, X, y, _ = prepare("svm_xp", name)
    model.fit(X[:6000], y[:6000])
    if name in SEARCHES:
        kind = getattr(sys.modules["svm_xp"], f"{type(model).__name__}CV")
        model = kind(Cs=GRID["C"], gammas=GRID["gamma"], cv=KFold(5))
    return model, X, y


def seconds(name):
    model, X, y = warm_problem(name)
    return best_seconds(lambda: model.fit(X, y), 0.1)


def quality(name):
    """The score and the true gap. A search has its best score, and no gap."""
    model, X, y = warm_problem(name)
    if name in SEARCHES:
        return f"{model.best_score_:.4f}", "-"
    gap, is_sampled = true_gap(model, X, y, max_entries=2e8)
    return f"{held_out_score(model, name):.4f}", f"{'~' * is_sampled}{gap:.4f}"


def row(name, processes):
    """The best of up to four turns, as many as begin within a minute."""
    turns, started = [], time.monotonic()
    while len(turns) < 4 and time.monotonic() - started < 60:
        turns.append([process.submit(seconds, name).result() for process in processes])
    now, then = np.min(turns, axis=0)
    scores, gaps = zip(*[job.result() for job in [p.submit(quality, name) for p in processes]], strict=True)
    return name, f"{now:.3g}", f"{then:.3g}", f"{then / now:.2f}x", " / ".join(scores), " / ".join(gaps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("names", nargs="*", default=["main"])
    options = parser.parse_args()
    archive = subprocess.check_output(["git", "archive", options.commit, "svm_xp"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as source:
        source.extractall(folder, filter="data")
        processes = [ProcessPoolExecutor(1, get_context("spawn"), import_from, [own]) for own in (ROOT, folder)]
        print("| Workload | Now, s | Then, s | Ratio | Score | True gap |\n" + "| --- " * 6 + "|")
        for name in [name for choice in options.names for name in GROUPS.get(choice, [choice])]:
            print("|", " | ".join(row(name, processes)), "|", flush=True)


if __name__ == "__main__":
    main()
