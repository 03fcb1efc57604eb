"""This tree beside an earlier commit, in one run: `python -m benchmarks.release COMMIT [workloads or groups]`."""

import argparse
import importlib
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from sklearn.model_selection import KFold

from benchmarks.measure import best_seconds, held_out_score, in_own_process, prepare, true_gap
from benchmarks.workloads import GRID, GROUPS, SEARCHES

ROOT = Path(__file__).parents[1]


def time_source(folder, name):
    """The seconds, score and true gap of the package in `folder`. A search has its best score, and no gap."""
    sys.path.insert(0, folder)
    package = importlib.import_module("svm_xp")
    assert Path(package.__file__).is_relative_to(folder), "another copy was imported first"
    model, X, y, _ = prepare("svm_xp", name)
    if name in SEARCHES:
        model = getattr(package, f"{type(model).__name__}CV")(Cs=GRID["C"], gammas=GRID["gamma"], cv=KFold(5))
    model.fit(X[:6000], y[:6000])  # Warm up.
    seconds = best_seconds(lambda: model.fit(X, y), 6.0, at_least=1 if len(y) > 200_000 else 2)
    if name in SEARCHES:
        return seconds, f"{model.best_score_:.4f}", ""
    gap, is_sampled = true_gap(model, X, y, max_entries=5e8)
    return seconds, f"{held_out_score(model, name):.4f}", f"{'~' * is_sampled}{gap:.4f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("names", nargs="*", default=["main"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder) / "source.tar"
        subprocess.run(["git", "archive", "-o", archive, options.commit, "svm_xp"], cwd=ROOT, check=True)
        with tarfile.open(archive) as source:
            source.extractall(folder, filter="data")
        print("| Workload | Now, s | Then, s | Ratio | Score | True gap |\n" + "| --- " * 6 + "|")
        for name in [name for choice in options.names for name in GROUPS.get(choice, [choice])]:
            (now, then), *quality = zip(
                *(in_own_process(time_source, str(f), name) for f in (ROOT, folder)), strict=True
            )
            cells = (
                name,
                f"{now:.3g}",
                f"{then:.3g}",
                f"{then / now:.1f}x",
                *(" / ".join(filter(None, q)) for q in quality),
            )
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
