"""On a machine with a GPU: run the tests and `compute-sanitizer`, then time and profile fits there and on its CPU.

`python -m benchmarks.gpu` needs the `test` extra, but neither nox nor a network.
"""

import argparse
import importlib.util
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import cupy
import joblib

import svm_xp
from benchmarks.launches import first_fit, rounds_and_steps
from benchmarks.measure import PREDICTED_ROWS, best_seconds, held_out_score, in_own_process, true_gap
from benchmarks.workloads import WORKLOADS
from svm_xp.backends.cuda.compiler import Kernel

NAMES = "a9a ijcnn1 magic letter-26 covtype-50k california-svr news20-sparse fashion-60k covtype-523k"
ON_CUPY = "cupy or cuda or gpu"
ALONE = "test_memory or megabytes or devices_memory"  # These take all the device's memory.
KERNEL_TESTS = "(to_the_bit and 1024 and float32) or (entries_and_sums and rbf) or halving or top_k or picks_and_puts"


def pytest(selection, *options, under=()):
    """Whether it failed."""
    command = [*under, sys.executable, "-m", "pytest", "-q", "-rf", "--libraries=cupy", "-k", selection, *options]
    return subprocess.run(command, cwd=Path(__file__).parents[1]).returncode != 0


def run_tests():
    shared = pytest(f"({ON_CUPY}) and not ({ALONE} or test_registers)", "-n", str(min(12, joblib.cpu_count())))
    return pytest(ALONE, "tests/gpu") or shared


def run_sanitizer():
    if not shutil.which("compute-sanitizer"):
        return print("compute-sanitizer is not installed.")

    def check(tool):
        return pytest(KERNEL_TESTS, "tests/gpu", under=["compute-sanitizer", "--tool", tool, "--error-exitcode=1"])

    return any(joblib.Parallel(2, prefer="threads")(map(joblib.delayed(check), ["memcheck", "racecheck"])))


def seconds(call):
    return best_seconds(lambda: (call(), cupy.cuda.runtime.deviceSynchronize()), 2.0)


def profile(fit):
    """The rounds, the pair steps in a row, and the milliseconds from before to after each kernel."""
    marks, launch = [], Kernel.__call__

    def timed(kernel, *arguments):
        marks.append((kernel.function.__name__, start := cupy.cuda.Event(), stop := cupy.cuda.Event()))
        start.record()
        launch(kernel, *arguments)
        stop.record()

    with mock.patch.object(Kernel, "__call__", timed), rounds_and_steps() as steps:
        fit()
    totals = Counter()
    for name, start, stop in marks:
        stop.synchronize()
        totals[name] += cupy.cuda.get_elapsed_time(start, stop)
    return len(steps), sum(steps), ", ".join(f"{name} {total:.0f}" for name, total in totals.most_common(4))


def time_workload(name):
    workload = WORKLOADS[name]
    X, y = workload.load()
    data = X if workload.sparse else cupy.asarray(X)
    model, on_cpu = (getattr(svm_xp, workload.estimator)(device=d, **workload.params) for d in ("cuda", "cpu"))
    model.fit(data, y).predict(data[:PREDICTED_ROWS])
    on_cpu.fit(X[:3000], y[:3000])
    cells = [name + " (generated data)" * workload.is_generated, f"{seconds(lambda: model.fit(data, y)):.3g}"]
    cells.append(f"{1e3 * seconds(lambda: model.predict(data[:PREDICTED_ROWS])):.2g}")
    cells += profile(lambda: model.fit(data, y))
    gap, is_sampled = true_gap(model, X, y, max_entries=1e9)
    cells += [f"{'~' * is_sampled}{gap:.4f}", f"{held_out_score(model, name):.4f}"]
    cells += [f"{seconds(lambda: on_cpu.fit(X, y)):.3g}", f"{held_out_score(on_cpu, name):.4f}"]
    if importlib.util.find_spec("cuml") and not workload.sparse:
        peer = getattr(importlib.import_module("cuml.svm"), workload.estimator)(cache_size=6000, **workload.params)
        peer.fit(rows := data.astype("float32"), labels := cupy.asarray(y))
        cells.append(
            f"cuML {seconds(lambda: peer.fit(rows, labels)):.3g} s, {held_out_score(peer, name, 'float32'):.4f}"
        )
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES.split())
    parser.add_argument("--skip", nargs="*", default=[], choices=["tests", "sanitizer", "times"])
    options = parser.parse_args()
    card = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())["name"].decode()
    print(f"{card}, CuPy {cupy.__version__}, {joblib.cpu_count()} CPU cores", flush=True)
    failures = [
        run() for stage, run in {"tests": run_tests, "sanitizer": run_sanitizer}.items() if stage not in options.skip
    ]
    if "times" not in options.skip:
        print("A first fit of magic compiles {} kernels in {:.1f} s.\n".format(*in_own_process(first_fit)))
        header = "Workload", "`fit`, s", "`predict`, ms", "Rounds", "Pair steps in a row", "Slowest kernels, ms"
        print("|", " | ".join([*header, "True gap", "Score", "CPU `fit`, s", "CPU score"]), "|\n" + "| --- " * 10 + "|")
        for name in options.names:
            time_workload(name)
    sys.exit(int(any(failures)))


if __name__ == "__main__":
    main()
