"""The benchmark's data sets and models. Without the data folder, data of the same shape is generated."""

import gzip
import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import scipy.sparse as sp
from sklearn import datasets
from sklearn.preprocessing import MinMaxScaler, StandardScaler, scale

DATA = Path(os.environ.get("SVM_XP_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))
FASHION = Path(os.environ.get("SVM_XP_FASHION", "/usr/share/datasets/fashion-mnist"))

# Rows, features, classes (0 for regression), and non-zeros in a row if the data is sparse.
SHAPES = {
    "a9a": (32_561, 123, 2, 14),
    "w8a": (49_749, 300, 2, 12),
    "ijcnn1": (49_990, 22, 2, None),
    "magic": (19_020, 10, 2, None),
    "letter": (20_000, 16, 26, None),
    "covtype": (581_012, 54, 7, None),
    "fashion": (60_000, 784, 10, None),
    "news20_tfidf": (11_314, 130_107, 20, 158),
    "california_housing": (20_640, 8, 0, None),
    "kin8nm": (8_192, 8, 0, None),
}


@dataclass(frozen=True)
class Workload:
    source: str
    estimator: str
    params: dict = field(default_factory=dict)
    rows: int | None = None
    columns: int | None = None
    scaling: str | None = None  # "z", "0-1" or "bytes"
    target: str | None = None  # A key of TARGETS.
    sparse: bool = False
    labels_below: int | None = None

    @property
    def is_generated(self):
        path = FASHION if self.source == "fashion" else DATA / f"{self.source}.npz"
        return self.source in SHAPES and not path.exists()

    def load(self):
        X, y = self._shuffled()
        X, y = X[: self.rows], y[: self.rows]
        return SCALINGS[self.scaling](self._as_given(X), len(y)), TARGETS[self.target](y, len(y))

    def split(self, n_held_out):
        """`X, y, X_held_out, y_held_out`, all scaled as the workload's own rows are."""
        X, y = self._shuffled()
        n_own = self.rows or len(y)
        n_rows = min(len(y), n_own + n_held_out)
        cut = n_own if n_rows > n_own else n_rows - min(n_held_out, n_rows // 5)
        X, y = SCALINGS[self.scaling](self._as_given(X[:n_rows]), n_own), TARGETS[self.target](y[:n_rows], n_own)
        return X[:cut], y[:cut], X[cut:], y[cut:]

    def _shuffled(self):
        if self.source == "waves":
            X, y = waves(self.rows, self.columns)
        elif self.source == "classification":
            X, y = datasets.make_classification(self.rows, self.columns, random_state=0)
        else:
            X, y = generate(self.source) if self.is_generated else read(self.source)
        order = np.random.default_rng(0).permutation(len(y))
        order = order if self.labels_below is None else order[y[order] < self.labels_below]
        return X[order], y[order]

    def _as_given(self, X):
        X = X[:, : self.columns].astype(np.float64)
        return X.toarray() if sp.issparse(X) and not self.sparse else X


def standardised(values, n_own):
    table = values.reshape(len(values), -1)
    return StandardScaler().fit(table[:n_own]).transform(table).reshape(values.shape)


# Each takes its figures from the first `n_own` rows.
SCALINGS = {
    None: lambda X, _: X,
    "z": standardised,
    "0-1": lambda X, n_own: MinMaxScaler().fit(X[:n_own]).transform(X),
    "bytes": lambda X, _: X / 255,
}
TARGETS = {
    None: lambda y, _: y,
    "is 2": lambda y, _: (y == 2).astype(int),
    "is 4": lambda y, _: (y == 4).astype(int),
    "odd": lambda y, _: y % 2,
    "crest": lambda y, _: (y > 0).astype(int),
    "/ 1e5": lambda y, _: y / 1e5,
    "z": standardised,
}


def read(source):
    if source not in SHAPES:
        return getattr(datasets, f"load_{source}")(return_X_y=True)
    if source == "fashion":
        images, labels = (
            np.frombuffer(gzip.decompress((FASHION / f"train-{name}-ubyte.gz").read_bytes()), np.uint8)
            for name in ("images-idx3", "labels-idx1")
        )
        return images[16:].reshape(-1, 784), labels[8:].astype(int)
    with np.load(DATA / f"{source}.npz") as file:
        if "X" in file:
            return file["X"], file["y"]
        parts = file["X_data"], file["X_indices"], file["X_indptr"]
        return sp.csr_matrix(parts, shape=tuple(file["X_shape"])), file["y"]


def generate(source):
    """Labels from a smooth function of a few hidden factors, which the features mix."""
    n_rows, n_features, n_classes, n_nonzeros = SHAPES[source]
    rng = np.random.default_rng(0)
    if n_nonzeros:
        columns = (n_features * rng.random((n_rows, n_nonzeros)) ** 4).astype(np.int32)
        starts = np.arange(n_rows + 1, dtype=np.int32) * n_nonzeros
        values = np.full(columns.size, min(1, 6 / n_nonzeros**0.85 if n_nonzeros > 50 else 1))
        X = sp.csr_matrix((values, columns.ravel(), starts), (n_rows, n_features))
        X.sum_duplicates()
        factors = scale(X @ rng.normal(size=(n_features, 6)))
    else:
        factors = rng.normal(size=(n_rows, 6))
        X = (factors @ rng.normal(size=(6, n_features)) / 12).astype(np.float32)
        X = 128 + 128 * X if source == "fashion" else X
    scores = np.sin(factors @ rng.normal(size=(6, max(n_classes, 1))) / 3)
    scores += 0.1 * rng.normal(size=scores.shape)
    if n_classes:
        return X, scores.argmax(axis=1)
    return X, scores[:, 0] * (1e5 if source == "california_housing" else 0.3)


def waves(n_rows, n_features):
    """Normal rows, and a noisy wave along the first two features."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, n_features))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] + 0.15 * rng.normal(size=n_rows)


def covtype(rows):
    return Workload("covtype", "SVC", {"C": 32, "gamma": 8}, rows, scaling="0-1", target="is 2")


FASHION_MODEL = {"C": 10, "gamma": 0.01}
MAIN = {
    "a9a": Workload("a9a", "SVC", {"C": 1, "gamma": 0.05}),
    "a9a-hard": Workload("a9a", "SVC", {"C": 100, "gamma": 0.5}),
    "ijcnn1": Workload("ijcnn1", "SVC", {"C": 32, "gamma": 2}),
    "magic": Workload("magic", "SVC", {"C": 10, "gamma": 0.1}, scaling="z"),
    "magic-poly": Workload("magic", "SVC", {"kernel": "poly", "degree": 3, "coef0": 1, "gamma": 0.1}, scaling="z"),
    "covtype-50k": covtype(50_000),
    "fashion-2": Workload("fashion", "SVC", FASHION_MODEL, 20_000, scaling="bytes", target="odd"),
    "fashion-10": Workload("fashion", "SVC", FASHION_MODEL, 20_000, scaling="bytes"),
    "letter-26": Workload("letter", "SVC", {"C": 10, "gamma": 0.2}, scaling="z"),
    "w8a-sparse": Workload("w8a", "SVC", {"C": 8, "gamma": 0.05}, sparse=True),
    "news20-sparse": Workload("news20_tfidf", "SVC", {"C": 10, "gamma": 0.5}, sparse=True),
    "ijcnn1-linear": Workload("ijcnn1", "SVC", {"kernel": "linear", "C": 10}),
    "ijcnn1-nu": Workload("ijcnn1", "NuSVC", {"nu": 0.1, "gamma": 2}),
    "california-svr": Workload("california_housing", "SVR", {"C": 10, "gamma": 0.5}, scaling="z", target="/ 1e5"),
    "kin8nm-nusvr": Workload("kin8nm", "NuSVR", {"nu": 0.5, "gamma": 0.125}, scaling="z"),
    "covtype-oneclass": Workload("covtype", "OneClassSVM", {"nu": 0.1, "gamma": 1}, 50_000, scaling="0-1"),
    "fashion-coats": Workload("fashion", "SVC", rows=15_000, scaling="bytes", target="is 4"),
}
SMALL = {
    "iris": Workload("iris", "SVC", scaling="z"),
    "breast-cancer": Workload("breast_cancer", "SVC", scaling="z"),
    "digits": Workload("digits", "SVC", scaling="z"),
    "diabetes": Workload("diabetes", "SVR", scaling="z", target="z"),
}
TINY = {
    "tiny-svc": Workload("magic", "SVC", rows=60, scaling="z"),
    "tiny-oneclass": Workload("magic", "OneClassSVM", {"nu": 0.1}, 60, scaling="z"),
    "tiny-svr": Workload("kin8nm", "SVR", rows=60, scaling="z", target="z"),
    "tiny-linear": Workload("classification", "SVC", {"kernel": "linear"}, 100, 5000),
}
SCALING = {f"covtype-{rows}k": covtype(1000 * rows) for rows in (20, 50, 100, 200)}
LARGE = {
    "fashion-60k": Workload("fashion", "SVC", FASHION_MODEL, scaling="bytes"),
    "covtype-523k": Workload("covtype", "SVC", {"C": 1, "gamma": 1}, 523_000, 10, "z", "is 2"),
}
# Large problems of other kinds, with a local kernel.
LOCAL = {
    "covtype-7": Workload("covtype", "SVC", {"C": 32, "gamma": 8}, 100_000, scaling="0-1"),
    "waves-svr": Workload("waves", "SVR", {"C": 1, "gamma": 2, "epsilon": 0.2}, 100_000, 4),
    "waves-2d": Workload("waves", "SVC", {"C": 10, "gamma": 10}, 200_000, 2, target="crest"),
    "waves-3d": Workload("waves", "SVC", {"C": 10, "gamma": 3}, 150_000, 3, target="crest"),
}
MILLION = {"waves-1m": Workload("waves", "SVC", {"gamma": 0.1}, 1_000_000, 10, target="crest")}
GRID = {"C": [0.25, 1, 4, 16, 64], "gamma": [0.02, 0.06, 0.2, 0.6]}
SEARCHES = {
    "magic-search": Workload("magic", "SVC", rows=8000, scaling="z"),
    "kin8nm-search": Workload("kin8nm", "SVR", rows=4000, scaling="z", target="z"),
    "letter-8": Workload("letter", "SVC", rows=4000, scaling="z", labels_below=8),
}
HARD = {
    "unscaled-C1": Workload("breast_cancer", "SVC", {"kernel": "linear", "C": 1}),
    "unscaled-C1000": Workload("breast_cancer", "SVC", {"kernel": "linear", "C": 1000}),
    "ijcnn1-linear-C1000": Workload("ijcnn1", "SVC", {"kernel": "linear", "C": 1000}),
}
WORKLOADS = MAIN | SMALL | TINY | SCALING | LARGE | LOCAL | MILLION | SEARCHES | HARD
GROUPS = {"main": MAIN, "small": SMALL, "tiny": TINY, "scaling": SCALING, "large": LARGE, "local": LOCAL, "hard": HARD}
