"""Count what a call asks of the GPU: `python -m benchmarks.launches`, on the simulated device.

A launch is a kernel, a matrix product, a fill or a copy on the device. An upload is a copy to it, and a wait is a
synchronisation. The counts do not depend on the card.
"""

import argparse
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import svm_xp
from benchmarks.measure import in_own_process, true_gap
from benchmarks.workloads import WORKLOADS
from svm_xp.backends import to_host
from svm_xp.solver import decomposition

LAUNCHES = "kernel", "cub", "sort", "gemm", "solver", "memset", "d2d", "h2d"


@contextmanager
def rounds_and_steps():
    """Yield a list that receives, for each round, the pair steps of its slowest working set."""
    slowest, solve_blocks = [], decomposition.solve_sets

    def noting_steps(*arguments):
        beta, steps = solve_blocks(*arguments)
        slowest.append(steps)
        return beta, steps

    with mock.patch.object(decomposition, "solve_sets", noting_steps):
        yield slowest
    slowest[:] = [int(to_host(steps).max()) for steps in slowest]


def count(call, where=False):
    """Launches and uploads, waits, rounds, and pair steps in a row."""
    import cupy_sim

    with rounds_and_steps() as steps, cupy_sim.trace("svm_xp") as events:
        call()
    events = [event for event in events if event.kind in (*LAUNCHES, "sync")]
    if where:
        outside = (
            [frame for frame in event.stack if "/backends/" not in frame[0]] or [("", 0, "")] for event in events
        )
        places = Counter((stack[0][2], stack[0][1], e.kind, e.name) for e, stack in zip(events, outside, strict=True))
        print(*(f"{number:6} {place}" for place, number in places.most_common()), sep="\n")
    waits = sum(event.kind == "sync" for event in events)
    return len(events) - waits, waits, len(steps), sum(steps)


def first_fit():
    """The kernels that a first fit compiles, and the seconds of translating and compiling them."""
    import cupy
    from cupyx.jit import _compile

    spent = Counter()

    def timed(owner, name):
        def call(*arguments, function=getattr(owner, name), **options):  # noqa: B008
            started = time.perf_counter()
            result = function(*arguments, **options)
            spent.update({name: 1, "seconds": time.perf_counter() - started})
            return result

        return mock.patch.object(owner, name, call)

    X, y = WORKLOADS["magic"].load()
    data, labels = cupy.asarray(X), cupy.asarray(y)
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict("os.environ", CUPY_CACHE_DIR=empty, CUPY_CACHE_IN_MEMORY="1"),
        timed(cupy.cuda.compiler, "_compile_using_nvrtc_no_warning"),
        timed(_compile, "transpile"),
    ):
        svm_xp.SVC(**WORKLOADS["magic"].params).fit(data, labels)
    return spent["_compile_using_nvrtc_no_warning"], spent["seconds"]


def main():
    import cupy
    import cupy_sim

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calls", nargs="*", default=["fit", "predict", "multiclass", "search", "sparse", "compile"])
    parser.add_argument("--where", action="store_true", help="list the lines that make them")
    options = parser.parse_args()

    def report(title, call, quality):
        print("|", " | ".join(map(str, [title, *count(call, options.where), quality()])), "|", flush=True)

    def fit(title, model, name, n_rows=None):
        X, y = (array[:n_rows] for array in WORKLOADS[name].load())
        data, labels = cupy.asarray(X), cupy.asarray(y)
        report(
            title,
            lambda: model.fit(data, labels),
            lambda: f"{true_gap(getattr(model, 'best_estimator_', model), X, y)[0]:.4f}",
        )
        return model, data

    print("| Call | Launches and uploads | Waits | Rounds | Pair steps in a row | True gap |\n" + "| --- " * 6 + "|")
    if {"fit", "predict"} & set(options.calls):
        model, data = fit("`fit`, magic", svm_xp.SVC(**WORKLOADS["magic"].params), "magic")
        for title in "The first `predict`, 2,000 rows", "`predict`, 2,000 rows":
            report(title, lambda: model.predict(data[:2000]), str)
    if "multiclass" in options.calls:
        fit("`fit`, 10,000 rows of fashion-10", svm_xp.SVC(**WORKLOADS["fashion-10"].params), "fashion-10", 10_000)
    if "search" in options.calls:
        fit("Default `SVCCV`, 3,000 rows of magic", svm_xp.SVCCV(), "magic", 3000)
    if "sparse" in options.calls:
        (X, y), params = (
            (array[:2000] for array in WORKLOADS["news20-sparse"].load()),
            WORKLOADS["news20-sparse"].params,
        )
        model = svm_xp.SVC(device="cuda", **params)
        report("`fit`, 2,000 rows of news20", lambda: model.fit(X, y), lambda: f"{true_gap(model, X, y)[0]:.4f}")
        print(f"\nThat fit takes {cupy_sim.host_seconds(lambda: model.fit(X, y)):.3f} s of the host's time.")
    if "compile" in options.calls:
        print("\nA first fit of magic compiles {} kernels in {:.1f} s.".format(*in_own_process(first_fit)))


if __name__ == "__main__":
    main()
