"""A two-dimensional y beside loops over its columns: `python -m benchmarks.many_targets [permutations large]`."""

import sys

import numpy as np
from sklearn import svm
from sklearn.base import is_classifier

import svm_xp
from benchmarks.measure import best_seconds

PEERS = {"scikit-learn": svm, "svm_xp": svm_xp}


def continuous_output(model, X):
    """A classifier's votes jump at a boundary, so its pairs' own decisions are compared."""
    values = model.decision_function(X) if is_classifier(model) else model.predict(X)
    return np.column_stack(values) if isinstance(values, list) else values


def compare(title, name, params, X, Y, unseen, peers):
    params = params | ({"decision_function_shape": "ovo"} if name == "SVC" else {})
    model = getattr(svm_xp, name)(**params)
    model.fit(X[:3000], Y[:3000]).predict(unseen)  # Warm up.
    fit, predict = best_seconds(lambda: model.fit(X, Y)), best_seconds(lambda: model.predict(unseen))
    print(f"{title}: fit {fit:.3f} s, predict {predict:.4f} s")
    for peer in peers:
        loop = [getattr(PEERS[peer], name)(**params) for _ in Y.T]
        own_fit = best_seconds(lambda loop=loop: [each.fit(X, y) for each, y in zip(loop, Y.T, strict=True)])
        own_predict = best_seconds(lambda loop=loop: [each.predict(unseen) for each in loop])
        theirs = np.column_stack([continuous_output(each, unseen) for each in loop])
        agreement = f"held-out values within {np.abs(continuous_output(model, unseen) - theirs).max():.1g}"
        if is_classifier(model):
            equal = model.predict(unseen) == np.column_stack([each.predict(unseen) for each in loop])
            agreement += f", {equal.mean():.2%} of labels equal"
        print(
            f"  loop over {peer}: fit {own_fit:.3f} s ({own_fit / fit:.1f}x), "
            f"predict {own_predict:.4f} s ({own_predict / predict:.1f}x), {agreement}"
        )


def permutations():
    rng = np.random.default_rng(0)
    X, unseen = rng.normal(size=(2, 80, 3000))
    for kernel, n_classes in ("linear", 2), ("rbf", 2), ("rbf", 3):
        Y = rng.permuted(np.tile(np.arange(80) % n_classes, (500, 1)), axis=1).T
        title = f"500 permutations of {n_classes} classes on 80 x 3,000, {kernel}"
        compare(title, "SVC", {"kernel": kernel}, X, Y, unseen, PEERS)


def large():
    for name, n_rows, n_features, n_columns in ("SVC", 50_000, 10, 3), ("SVC", 5000, 200, 16), ("SVR", 10_000, 10, 4):
        rng = np.random.default_rng(0)
        X, unseen = rng.normal(size=(n_rows, n_features)), rng.normal(size=(5000, n_features))
        Y = np.sin(X[:, :8] @ rng.normal(size=(8, n_columns)) / 2) + 0.2 * rng.normal(size=(n_rows, n_columns))
        title = f"{name}, {n_columns} columns on {n_rows:,} x {n_features}"
        compare(title, name, {}, X, Y > 0 if name == "SVC" else Y, unseen, ["svm_xp"])


if __name__ == "__main__":
    for section in sys.argv[1:] or ["permutations", "large"]:
        {"permutations": permutations, "large": large}[section]()
