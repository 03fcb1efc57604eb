"""Time svm_xp beside its peers: `python -m benchmarks.run [workloads or groups] [--out FILE]`."""

import argparse
import json
import platform
from importlib import metadata, util
from pathlib import Path

import joblib

from benchmarks import report
from benchmarks.efficiency import efficiency
from benchmarks.measure import MODULES, fit_and_predict, in_own_process
from benchmarks.workloads import GROUPS, MAIN, WORKLOADS


def measure(name, libraries, timeout):
    row = {"generated": WORKLOADS[name].is_generated}
    for library in libraries:
        row[library] = in_own_process(
            fit_and_predict, library, name, {}, timeout=None if library == "svm_xp" else timeout
        )
    if name in MAIN:
        row["efficiency"] = in_own_process(efficiency, name)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["main"], help=f"of {[*GROUPS, *WORKLOADS]}")
    installed = [library for library in MODULES if util.find_spec(library)]
    parser.add_argument("--peers", nargs="*", default=installed[1:], choices=installed[1:])
    parser.add_argument("--timeout", type=float, default=600, help="the seconds that a peer's process may take")
    parser.add_argument("--out", type=Path, help="a JSON file to add the results to")
    options = parser.parse_args()

    packages = {package.name: package.version for package in metadata.distributions()}
    versions = {name: packages.get(name) for name in ("numpy", "numba", "scikit-learn", "scikit-learn-intelex")}
    stored = json.loads(options.out.read_text()) if options.out and options.out.exists() else {"workloads": {}}
    stored["machine"] = {"cores": joblib.cpu_count(), "architecture": platform.machine(), **versions}
    results = {}
    for name in [name for choice in options.names for name in GROUPS.get(choice, [choice])]:
        results[name] = stored["workloads"][name] = measure(name, ["svm_xp", *options.peers], options.timeout)
        print(f"{name}: {results[name]['svm_xp']['fit']:.3g} s", flush=True)
        if options.out:
            options.out.write_text(json.dumps(stored, indent=1) + "\n")
    print(
        "",
        report.fit_table(results),
        report.predict_table(results),
        report.efficiency_table(results),
        sep="\n\n",
    )


if __name__ == "__main__":
    main()
