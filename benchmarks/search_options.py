"""A search's options beside GridSearchCV: `python -m benchmarks.search_options [workloads]`."""

import sys

import numpy as np
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

import svm_xp
from benchmarks.measure import best_seconds, in_own_process, prepare
from benchmarks.workloads import GRID

N_ROWS = 6000  # Of which a fifth is held out from the whole search.
METRICS = {"SVC": ["accuracy", "balanced_accuracy", "f1_macro"], "SVR": ["r2", "neg_mean_absolute_error"]}
CASES = "plain", "several metrics", "training scores", "preprocessor"


def time_search(library, name, case, is_ours):
    """The seconds, each cell's mean scores, and the refitted model's score on held-out rows."""
    model, X, y, _ = prepare(library, name)
    kind, preprocessor = type(model).__name__, StandardScaler() if case == "preprocessor" else None
    options = {"cv": KFold(5), "return_train_score": case == "training scores"}
    if case == "several metrics":
        options |= {"scoring": METRICS[kind], "refit": METRICS[kind][0]}
    if is_ours:
        axes = {"Cs": GRID["C"], "gammas": GRID["gamma"]} | ({"epsilons": [model.epsilon]} if kind == "SVR" else {})
        search = getattr(svm_xp, f"{kind}CV")(**axes, preprocessor=preprocessor, **options)
    elif preprocessor:
        steps = Pipeline([("preprocessor", preprocessor), ("svm", model)])
        search = GridSearchCV(steps, {f"svm__{axis}": values for axis, values in GRID.items()}, n_jobs=-1, **options)
    else:
        search = GridSearchCV(model, GRID, n_jobs=-1, **options)
    X, y = X[:N_ROWS], y[:N_ROWS]
    cut = len(y) * 4 // 5
    search.fit(X[: cut // 2], y[: cut // 2])  # Compiles the loops, and starts the workers.
    seconds = best_seconds(lambda: search.fit(X[:cut], y[:cut]), at_least=3 if library == "svm_xp" else 1)
    table = search.cv_results_
    means = [table[key].tolist() for key in sorted(table) if key.startswith(("mean_test", "mean_train"))]
    return seconds, means, search.score(X[cut:], y[cut:])


if __name__ == "__main__":
    for name in sys.argv[1:] or ["magic-search", "kin8nm-search", "letter-8"]:
        for case in CASES:
            ours, cells, score = in_own_process(time_search, "svm_xp", name, case, True)
            print(f"{name}, {case}: {ours:.2f} s, held-out score {score:.4f}", flush=True)
            for library in "svm_xp", "sklearnex", "sklearn":
                seconds, theirs, score = in_own_process(time_search, library, name, case, False)
                print(
                    f"  GridSearchCV over {library}: {seconds:.2f} s ({seconds / ours:.1f}x), held-out score "
                    f"{score:.4f}, cells within {np.abs(np.subtract(cells, theirs)).max():.4f}",
                    flush=True,
                )
