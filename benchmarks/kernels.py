"""The Tanimoto, chi-squared and cosine kernels beside scikit-learn: `python -m benchmarks.kernels [names]`.

scikit-learn has none of them built in, so it is given the quickest Gram matrix that it and NumPy can make.
"""

import sys
from types import SimpleNamespace

import numpy as np
import scipy.sparse as sp
from joblib import Parallel, delayed
from sklearn import svm
from sklearn.metrics.pairwise import chi2_kernel
from sklearn.preprocessing import normalize

import svm_xp
from benchmarks.measure import best_seconds, in_own_process
from tests import oracle

HELD_OUT, CHECKED_ROWS, TILE_ROWS = 2000, 2000, 128


def labels(X, rng):
    """They depend on pairs of features, and one in twenty is wrong."""
    some = X[:, :60] - X[:, :60].mean(axis=0)
    some /= some.std(axis=0)
    score = some @ rng.normal(size=60) + (some[:, :30] * some[:, 30:]) @ rng.normal(size=30) / 2
    return (score > np.median(score)) ^ (rng.random(len(X)) < 0.05)


def fingerprints(n_rows, commonest, rarest, *, counts=False):
    """2,048 bits. A molecule keeps most of the bits of one of 500 scaffolds, and has others of its own."""
    rng, shares = np.random.default_rng(0), np.geomspace(commonest, rarest, 2048)
    scaffolds = (rng.random((500, 2048)) < shares)[rng.integers(500, size=n_rows)]
    X = np.where(rng.random(scaffolds.shape) < 0.6, scaffolds, rng.random(scaffolds.shape) < shares).astype(np.uint8)
    return X * rng.geometric(0.6, X.shape).astype(np.uint8) if counts else X, labels(X, rng)


def histograms(n_rows, n_bins, n_draws):
    """Each row's shares of some draws from a mixture of 20 topics."""
    rng = np.random.default_rng(0)
    topics, mixtures = rng.dirichlet(np.full(n_bins, 0.3), 20), rng.dirichlet(np.full(20, 0.3), n_rows)
    score = mixtures @ rng.normal(size=20)
    y = (score > np.median(score)) ^ (rng.random(n_rows) < 0.05)
    return rng.multinomial(n_draws, mixtures @ topics) / n_draws, y


def as_sparse(X, y):
    return sp.csr_array(X), y


def embeddings(n_rows, n_features):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 30)) @ rng.normal(size=(30, n_features)) + 3 * rng.normal(size=(n_rows, n_features))
    return (X * rng.lognormal(size=(n_rows, 1))).astype(np.float32), labels(X, rng)


# Each has its kernel and its data, of which the last rows are held out.
PROBLEMS = {
    "tanimoto, 3% of bits set": ("tanimoto", lambda: fingerprints(22_000, 0.15, 0.001)),
    "tanimoto, 35% of bits set": ("tanimoto", lambda: fingerprints(22_000, 0.5, 0.25)),
    "tanimoto, counts": ("tanimoto", lambda: fingerprints(22_000, 0.15, 0.001, counts=True)),
    "chi2, 256 bins": ("chi2", lambda: histograms(12_000, 256, 2000)),
    "chi2, 2,000 sparse bins": ("chi2", lambda: as_sparse(*histograms(5000, 2000, 100))),
    "cosine, 384 features": ("cosine", lambda: embeddings(22_000, 384)),
    "cosine, 3,072 features": ("cosine", lambda: embeddings(12_000, 3072)),
}


def prepared(kernel, X):
    X = np.asarray(X.toarray() if sp.issparse(X) else X, np.float32)
    return normalize(X) if kernel == "cosine" else X


def gram_matrix(kernel, A, B, gamma):
    """Float32 arithmetic on all cores, and a float64 result, which is what LIBSVM reads. Symmetry halves a square."""
    is_square = A is B
    A = prepared(kernel, A)
    B = A if is_square else prepared(kernel, B)
    products = None if kernel == "chi2" else A @ B.T
    K, norms, other_norms = np.empty((len(A), len(B))), np.vecdot(A, A), np.vecdot(B, B)

    def fill(rows):
        if kernel == "chi2" and is_square:
            K[rows, rows.start :] = tile = chi2_kernel(A[rows], B[rows.start :], gamma=gamma)
            K[rows.start :, rows] = tile.T
        elif kernel == "chi2":
            K[rows] = chi2_kernel(A[rows], B, gamma=gamma)
        elif kernel == "tanimoto":
            K[rows] = products[rows] / (norms[rows, None] + other_norms - products[rows])
        else:
            K[rows] = products[rows]

    Parallel(-1, prefer="threads")(delayed(fill)(slice(row, row + TILE_ROWS)) for row in range(0, len(A), TILE_ROWS))
    return K


def sampled_gap(model, kernel, X, y, gamma):
    """The KKT gap in float64, on a sample of the rows."""
    [problem], sums = oracle.binary_problems(model, y), np.full(len(y), np.nan)
    rows, used = np.arange(0, len(y), len(y) // CHECKED_ROWS), problem.coef != 0
    sides = (oracle.to_numpy(X[chosen]).astype(np.float64) for chosen in (rows, used))
    sums[rows] = oracle.kernel_matrix(SimpleNamespace(kernel=kernel), *sides, gamma) @ problem.coef[used]
    return float(oracle.gap_of(model, problem, sums, y, np.ones(len(y))))


def time_problem(library, name):
    kernel, make_data = PROBLEMS[name]
    X, y = make_data()
    X, y, unseen, answers = X[:-HELD_OUT], y[:-HELD_OUT], X[-HELD_OUT:], y[-HELD_OUT:]
    gamma = oracle.numeric_gamma(svm_xp.SVC(kernel=kernel), oracle.to_numpy(X[:500]).astype(np.float64), None)
    is_ours = library == "svm_xp"
    model = svm_xp.SVC(kernel=kernel, gamma=gamma) if is_ours else svm.SVC(kernel="precomputed", cache_size=2000)

    def given(rows):
        return rows if is_ours else gram_matrix(kernel, rows, X, gamma)

    if is_ours:
        model.fit(X[:4000], y[:4000]).predict(unseen)  # Warm up.
    fit = best_seconds(lambda: model.fit(given(X), y), 6.0)
    predict = best_seconds(lambda: model.predict(given(unseen)), 1.0)
    return fit, predict, float(model.score(given(unseen), answers)), sampled_gap(model, kernel, X, y, gamma)


if __name__ == "__main__":
    print("| Problem | `fit`, s | scikit-learn, s | Ratio | Prediction ratio | Held-out scores | KKT gaps |")
    print("| --- " * 7 + "|")
    for name in sys.argv[1:] or PROBLEMS:
        ours, peer = (in_own_process(time_problem, library, name) for library in ("svm_xp", "sklearn"))
        times = f"{ours[0]:.3g} | {peer[0]:.3g} | {peer[0] / ours[0]:.1f}x | {peer[1] / ours[1]:.1f}x"
        print(f"| {name} | {times} | {ours[2]:.4f}, {peer[2]:.4f} | {ours[3]:.1e}, {peer[3]:.1e} |", flush=True)
