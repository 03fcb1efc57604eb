"""On a machine with a GPU: run the tests on CuPy, then time and profile fits there.

`python -m benchmarks.gpu` needs neither nox nor a network.
"""

import argparse
import importlib
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import svm_xp
from benchmarks.efficiency import floor_seconds
from benchmarks.measure import PREDICTED_ROWS, best_seconds, true_gap
from benchmarks.workloads import WORKLOADS
from svm_xp.backends import backend_of, to_host
from svm_xp.gram import Gram
from svm_xp.solver.iterate import Iterate
from svm_xp.solver.working_set import Selector

TARGET_SECONDS = {
    "a9a": 0.1,
    "ijcnn1": 0.15,
    "letter-26": 0.15,
    "covtype-50k": 1,
    "fashion-60k": 1,
    "covtype-523k": 8,
}


def phase_seconds(fit, backend, wait):
    """Where a fit's time goes. Waiting after each phase makes their sum more than a plain fit."""
    phases = {
        "selection": (Selector, "select"),
        "Gram blocks": (Gram, "blocks"),
        "pair steps": (type(backend), "smo"),
        "gradient": (Iterate, "advance"),
    }
    totals = Counter(dict.fromkeys(phases, 0.0))

    def timed(phase, function):
        def wrapper(*arguments):
            wait()
            started = time.perf_counter()
            result = function(*arguments)
            wait()
            totals[phase] += time.perf_counter() - started
            return result

        return wrapper

    with ExitStack() as patches:
        for phase, (owner, name) in phases.items():
            patches.enter_context(mock.patch.object(owner, name, timed(phase, getattr(owner, name))))
        fit()
    return totals


def benchmark(name, xp, wait):
    workload = WORKLOADS[name]
    X, y = workload.load()
    on_device, model = xp.asarray(X), svm_xp.SVC(**workload.params)

    def timed_fit(estimator, data, labels):
        estimator.fit(data[:5000], labels[:5000])
        seconds = best_seconds(lambda: (estimator.fit(data, labels), wait()))
        predicted = to_host(estimator.predict(data[:PREDICTED_ROWS]))
        return f"{seconds:.3f} s, score {(predicted == y[:PREDICTED_ROWS]).mean():.4f}"

    print(f"{name}{' (generated data)' * workload.is_generated}, target {TARGET_SECONDS.get(name)} s")
    print("  svm_xp:", timed_fit(model, on_device, y), f"gap {true_gap(model, X, y)[0]:.4f}")
    phases = phase_seconds(lambda: model.fit(on_device, y), backend_of(on_device), wait)
    print("  " + ", ".join(f"{phase} {seconds:.3f} s" for phase, seconds in phases.items()))
    print(f"  floor: {floor_seconds(model, on_device):.3f} s")
    if len(y) <= 100_000:  # Larger ones take minutes there.
        print("  CPU:", timed_fit(svm_xp.SVC(**workload.params), X, y))
    if importlib.util.find_spec("cuml"):
        peer = importlib.import_module("cuml.svm").SVC(cache_size=6000, **workload.params)
        print("  cuML:", timed_fit(peer, on_device.astype("float32"), xp.asarray(y)), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(TARGET_SECONDS))
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--rehearse", action="store_true", help="use NumPy, to try this script without a GPU")
    options = parser.parse_args()
    xp, wait = importlib.import_module("numpy" if options.rehearse else "cupy"), lambda: None
    if not options.rehearse:
        wait = xp.cuda.runtime.deviceSynchronize
        print(xp.cuda.runtime.getDeviceProperties(xp.cuda.runtime.getDevice())["name"].decode())
    command = [sys.executable, "-m", "pytest", "-q", "--libraries=cupy,cupy-portable"]
    failed = not options.no_tests and subprocess.run(command, cwd=Path(__file__).parents[1]).returncode
    for name in options.names:
        benchmark(name, xp, wait)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
