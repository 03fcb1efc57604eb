"""What each of the solver's heuristics earns: `python -m benchmarks.heuristics`. One stays only if it earns 5%."""

from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

from sklearn.model_selection import KFold

import svm_xp
from benchmarks.corners import CORNERS
from benchmarks.measure import best_seconds, prepare
from benchmarks.workloads import GRID, SEARCHES
from svm_xp.backends import costs
from svm_xp.solver.schedule import Schedule

CPU, next_shape = "svm_xp.backends.numba.backend.CompiledCpuBackend.", Schedule.next_shape

# Each has a workload, and the replacements that switch it off.
HEURISTICS = {
    "Retained free variables": ("waves-2d", {"svm_xp.solver.working_set.FREE_SHARE": 0.02}),
    "A random draw of violators": ("a9a", {"svm_xp.solver.working_set.DRAW_BELOW_SHARE": 0}),
    "A neighbourhood as the set": (
        "california-svr",
        {"svm_xp.solver.schedule.Schedule.next_shape": lambda *a: next_shape(*a)._replace(is_neighbourhood=False)},
    ),
    "Several sets": ("covtype-200k", {CPU + "costs": replace(costs.NUMBA, max_sets=1)}),
    "Skipping far tiles": ("covtype-50k", {"svm_xp.problems.trainer.skippable_share": lambda *_: 0}),
    "The fused loop": ("ijcnn1-nu", {CPU + "fused_shape": (1, 1)}),
    "Lazy rows of a block": ("covtype-50k", {"svm_xp.gram.streamed.MAX_LAZY_WIDTH": 0}),
    "Skipping in the check": ("covtype-200k", {"svm_xp.solver.verification.SKIPPED_BOUND": 0}),
    "16-bit integers": ("fashion-coats", {CPU + "integer_lanes": 0}),
    "No threads for tiny fits": ("tiny-svr", {"svm_xp.estimators.fitting.TINY_WORK": 0}),
    "Shrinking": ("ijcnn1", {"svm_xp.solver.shrinking.is_due": lambda *_: False}),
    "Tighter blocks in a batch": ("fashion-10", {"svm_xp.solver.subproblems.BLOCK_REDUCTION_IN_BATCH": 0.1}),
    "A start from a sample": ("covtype-oneclass", {"svm_xp.solver.start.SAMPLE_STRIDE": 10**6}),
    "The full matrix in mid-fit": (
        "500 features",
        {"svm_xp.solver.iterate.full_matrix_if_due": lambda gram, _: gram},
    ),
    "Sets that grow": ("linear, 300 features", {"svm_xp.solver.schedule.affordable_size": lambda *_: 0}),
    "No rounds for a small problem": ("tiny-svc", {"svm_xp.solver.driver.can_solve_directly": lambda *_: False}),
    "A tiny fit's layout is kept": ("iris", {"svm_xp.problems.groups.MAX_KEPT_ROWS": 0}),
    "Errors follow a rising C": ("magic-search", {"svm_xp.solver.continuation.FOLLOW_FROM_SHARE": float("inf")}),
}


def problem(name):
    if name in CORNERS:
        return svm_xp.SVC(**CORNERS[name][1]), *CORNERS[name][0]()
    model, X, y, _ = prepare("svm_xp", name)
    if name in SEARCHES:
        model = getattr(svm_xp, f"{type(model).__name__}CV")(Cs=GRID["C"], gammas=GRID["gamma"], cv=KFold(5))
    return model, X, y


def seconds(model, X, y, replacements):
    with ExitStack() as patches:
        for target, value in replacements.items():
            patches.enter_context(mock.patch(target, value))
        return best_seconds(lambda: model.fit(X, y), 1.0, at_least=2)


if __name__ == "__main__":
    print("| Heuristic | Workload | With, s | Without, s |\n| --- | --- | --- | --- |")
    for heuristic, (name, replacements) in HEURISTICS.items():
        model, X, y = problem(name)
        times = (f"{seconds(model, X, y, own):.3g}" for own in ({}, replacements))
        print("|", " | ".join([heuristic, name, *times]), "|", flush=True)
