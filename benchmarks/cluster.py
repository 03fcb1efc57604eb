"""Time fits on Dask workers of one thread each, beside one local thread: `python -m benchmarks.cluster`.

The estimator has its defaults there, so the client solves blocks on all the cores while the workers wait.
Bytes are all that crosses the loopback interface, the data's own dealing included.
"""

import argparse
import time
from collections import Counter
from unittest import mock

import dask
import dask.array as da
import distributed
import psutil

import svm_xp
from benchmarks.launches import rounds_and_steps
from benchmarks.measure import held_out_score, true_gap
from benchmarks.workloads import WORKLOADS
from svm_xp.cluster.rounds import ClusterSelector
from svm_xp.solver import decomposition

NAMES = "covtype-200k", "covtype-523k"


def loopback_bytes():
    return sum(own.bytes_sent for name, own in psutil.net_io_counters(pernic=True).items() if name.startswith("lo"))


def timed(owner, name, spent, key):
    def call(*arguments, function=getattr(owner, name)):  # noqa: B008
        started, before = time.perf_counter(), spent[key]
        result = function(*arguments)
        spent[key] = before + time.perf_counter() - started  # A pool's own rounds are within it, and count once.
        spent[f"{name} calls"] += 1
        return result

    return mock.patch.object(owner, name, call)


def quality(model, name, X, y):
    return f"~{true_gap(model, X, y, max_entries=1e9)[0]:.4f}", f"{held_out_score(model, name):.4f}"


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def on_one_thread(model, name, X, y):
    model.set_params(n_threads=1).fit(X[:5000], y[:5000])
    started = time.perf_counter()
    with rounds_and_steps() as rounds:
        model.fit(X, y)
    row(name, "local", f"{time.perf_counter() - started:.1f}", *quality(model, name, X, y), len(rounds), *[""] * 4)


def on_cluster(model, name, X, y, client):
    lazy, spent = da.from_array(X, (50_000, -1)).persist(), Counter()
    model.set_params(n_threads=None).fit(lazy[:5000], y[:5000])
    distributed.wait(lazy)
    with (
        distributed.get_task_stream() as stream,
        timed(decomposition, "solve_sets", spent, "blocks"),
        timed(decomposition, "read_and_combine", spent, "blocks"),
        timed(ClusterSelector, "choose", spent, "trips"),
    ):
        sent, started = loopback_bytes(), time.perf_counter()
        model.fit(lazy, y)
        seconds, sent = time.perf_counter() - started, loopback_bytes() - sent
    busy = Counter()
    for task in stream.data:
        busy[task["worker"]] += sum(
            own["stop"] - own["start"] for own in task["startstops"] if own["action"] == "compute"
        )
    rounds, workers, blocks = spent["choose calls"], max(busy.values()), spent["blocks"]
    costs = (
        f"{workers:.1f}",
        f"{blocks:.1f}",
        f"{1e3 * (seconds - workers - blocks) / rounds:.0f}",
        f"{sent / rounds / 1e6:.2f}",
    )
    row(name, f"{len(client.nthreads())} workers", f"{seconds:.1f}", *quality(model, name, X, y), rounds, *costs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--skip-local", action="store_true")
    options = parser.parse_args()
    dask.config.set({"distributed.admin.large-graph-warning-threshold": "1GB"})  # The data starts out here.
    costs = "Busiest worker, s", "Blocks on the client, s", "The rest, ms a round", "MB a round"
    row("Workload", "On", "`fit`, s", "True gap", "Score", "Rounds", *costs)
    row(*["---"] * 10)
    for name in options.names:
        workload = WORKLOADS[name]
        model, (X, y) = getattr(svm_xp, workload.estimator)(**workload.params), workload.load()
        if not options.skip_local:
            on_one_thread(model, name, X, y)
        place = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        with distributed.Client(n_workers=options.workers, threads_per_worker=1, **place) as client:
            on_cluster(model, name, X, y, client)


if __name__ == "__main__":
    main()
