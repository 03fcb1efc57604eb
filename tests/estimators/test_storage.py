"""Saving, pickling and exporting."""

import copy
import json
import os
import pickle
import pickletools
import tracemalloc
import zipfile
from contextlib import nullcontext, suppress
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from sklearn.model_selection import KFold, RepeatedKFold

import svm_xp
from svm_xp.storage.storable import FORMAT
from tests import oracle
from tests.data import ESTIMATORS, blobs, outputs

X, y = blobs(60, 3)
FRAME, NAMES = pd.DataFrame(X, columns=list("abcd")), np.array(["low", "mid", "top"], object)[y]
CASES = {name: (getattr(svm_xp, name)(), X, y) for name in ESTIMATORS} | {
    "frame": (svm_xp.SVC(probability=True, class_weight={"low": 2}, C=np.float32(2)), FRAME, NAMES),
    "sparse": (
        svm_xp.SVC(kernel="linear", multiclass="ovr", class_weight={np.int64(1): 2}),
        sp.csr_array(X),
        y,
    ),
    "one-vs-rest chances": (svm_xp.NuSVC(probability=True, multiclass="ovr"), X, y),
    "precomputed": (svm_xp.SVR(kernel="precomputed", max_time=np.inf), X @ X.T, y),
    "no vectors": (svm_xp.SVR(epsilon=9), X, y),
    "dates": (
        svm_xp.SVC(kernel="laplacian", random_state=np.random.RandomState(0)),
        X,
        y.astype("datetime64[D]"),
    ),
    "SVCCV": (
        svm_xp.SVCCV(Cs=(1, 2), gammas=["scale", 1.0], cv=KFold(3, shuffle=True, random_state=1)),
        FRAME,
        NAMES,
    ),
    "SVRCV": (svm_xp.SVRCV(Cs=np.array([1.0]), gammas=1, cv=RepeatedKFold(n_splits=2, n_repeats=1)), X, y),
}


def through_file(model, folder):
    model.save(folder / "model")
    return svm_xp.load(folder / "model")


def through_joblib(model, folder):
    joblib.dump(model, folder / "model")
    return joblib.load(folder / "model", mmap_mode="r")


@pytest.mark.parametrize("store", [through_file, through_joblib, lambda model, _: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("case", CASES)
def test_a_stored_model_is_the_same(tmp_path, case, store):
    model, data, targets = CASES[case]
    loaded = store(model.fit(data, targets), tmp_path)
    assert type(loaded) is type(model) and vars(loaded).keys() == vars(model).keys()
    assert repr(loaded) == repr(model) or case == "dates" or store is through_joblib
    for name in "classes_", "feature_names_in_", "n_iter_", "kkt_gap_", "best_params_", "cv_results_":
        assert_equal(getattr(loaded, name, None), getattr(model, name, None))
    for method in "predict", "decision_function", "predict_proba":
        if hasattr(model, method):
            assert_array_equal(getattr(loaded, method)(data), getattr(model, method)(data), strict=True)


@pytest.mark.parametrize("case", ["frame", "sparse", "SVCCV"])
def test_a_pickle_names_nothing_private(case):
    model, data, targets = CASES[case]
    words = {str(argument) for _, argument, _ in pickletools.genops(pickle.dumps(model.fit(data, targets)))}
    assert {word for word in words if "svm_xp" in word} == {"svm_xp"}


def test_a_model_from_any_device_is_stored_on_the_host(library, tmp_path):
    model = svm_xp.SVC().fit(library.array(X), library.array(y))
    expected = oracle.to_numpy(model.decision_function(library.array(X)))
    for loaded in through_file(model, tmp_path), pickle.loads(pickle.dumps(model)), model.to_sklearn():
        assert type(loaded.support_vectors_) is type(loaded.classes_) is np.ndarray
        assert_allclose(loaded.decision_function(X), expected, atol=1e-9)


FIXTURES = Path(__file__).with_name("fixtures")


@pytest.mark.parametrize(
    "name, decisions, chances",
    [
        ("format-1.npz", [2.23203, 0.835218, -0.189209], [0.866572, 0.070311, 0.063117]),
        ("format-1-ovr.pickle", [1.741533, -1.776576, -1.083687], [0.995415, 0.000925, 0.003659]),
        ("format-2.npz", [1.741533, -1.776576, -1.083687], [0.989064, 0.003717, 0.007219]),
    ],
)
def test_every_format_still_opens_with_its_own_calibration(name, decisions, chances):
    assert any(FIXTURES.glob(f"format-{FORMAT}.*"))
    model = svm_xp.load(FIXTURES / name) if name.endswith("npz") else pickle.loads((FIXTURES / name).read_bytes())
    samples = pd.DataFrame({"width": [0.0, 2.0, 4.0], "height": [0.0, 2.0, 0.0]})
    assert (model.C, model.class_weight) == (2.0, {"left": 1.5})
    assert model.predict(samples).tolist() == ["left", "middle", "right"]
    assert_allclose(model.decision_function(samples)[0], decisions, atol=1e-6)
    assert_allclose(model.predict_proba(samples)[0], chances, atol=1e-6)


@pytest.mark.cpu_only
def test_a_flipped_bit_is_refused_or_changes_nothing(tmp_path):
    path, rng = tmp_path / "model.npz", np.random.default_rng(0)
    model = svm_xp.SVC(probability=True).fit(*blobs(900, 3))  # Its arrays are longer than one read.
    model.save(path)
    whole, n_refused = path.read_bytes(), 0
    with zipfile.ZipFile(path) as archive:
        headers = [member.header_offset + np.arange(200) for member in archive.infolist()]
    for place in [*rng.choice(np.concatenate(headers), 900), *range(len(whole) - 900, len(whole)), len(whole) // 3]:
        damaged = bytearray(whole)
        damaged[place] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        try:
            assert_equal(svm_xp.load(path).__getstate__(), model.__getstate__())
        except ValueError:
            n_refused += 1
    assert n_refused > 900


@pytest.mark.cpu_only
@pytest.mark.parametrize("name, opens", [("unused", True), ("fitted.dual_coef", False), ("svm_xp", False)])
def test_loading_takes_only_the_memory_that_the_model_needs(tmp_path, name, opens):
    path = tmp_path / "model.npz"
    svm_xp.SVC().fit(X, y).save(path)
    with np.load(path) as stored:
        members = dict(stored)
    np.savez_compressed(path, **members | {name: np.zeros(2**23)})
    tracemalloc.start()
    with nullcontext() if opens else pytest.raises(ValueError, match="compressed"):
        svm_xp.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22


def test_an_array_that_claims_a_huge_shape_is_refused(tmp_path):
    svm_xp.SVC().fit(X, y).save(tmp_path / "model.npz")
    with zipfile.ZipFile(tmp_path / "model.npz") as old, zipfile.ZipFile(tmp_path / "new.npz", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"(3,), }" + b" " * 12, b"(3000000000000,), }"))
    with pytest.raises(ValueError, match="damaged"):
        svm_xp.load(tmp_path / "new.npz")


@pytest.mark.parametrize(
    "kernel, form", [("rbf", "dense"), ("linear", "dense"), ("rbf", "sparse"), (lambda A, B: A @ B.T, "dense")]
)
def test_writing_to_a_fitted_array_is_refused_or_changes_nothing(library, kernel, form):
    data = library.array(X[:20]) if form == "dense" else sp.csr_array(X[:20])
    model = svm_xp.SVC(kernel=kernel, C=0.1).fit(data, y[:20])
    before = copy.deepcopy(model.__getstate__()["fitted"])
    for name in [name for name in dir(model) if name.endswith("_") and name[0] != "_" and hasattr(model, name)]:
        array = getattr(model, name)
        with suppress(ValueError):
            if hasattr(array, "shape") and name != "class_weight_":
                (array.data if sp.issparse(array) else array)[...] = 7
    after = model.__getstate__()["fitted"]
    assert_equal(after, before)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    svm_xp.SVR().fit(X, y).save(tmp_path / "model.npz")
    with pytest.raises(ValueError, match=r"kernel.*code.*pickle"):
        svm_xp.SVC(kernel=lambda A, B: A @ B.T).fit(X, y).save(tmp_path / "model.npz")

    def fill_the_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        svm_xp.SVC().fit(X, y).save(tmp_path / "model.npz")
    assert os.listdir(tmp_path) == ["model.npz"] and type(svm_xp.load(tmp_path / "model.npz")) is svm_xp.SVR


def edit_header(arrays, **changes):
    arrays["svm_xp"] = np.frombuffer(json.dumps(json.loads(arrays["svm_xp"].tobytes()) | changes).encode(), "uint8")


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda arrays: arrays.pop("svm_xp"), "not an svm_xp model"),
        (lambda arrays: edit_header(arrays, format=FORMAT + 1), "newer.*Upgrade"),
        (lambda arrays: edit_header(arrays, estimator="SVR"), "inconsistent"),
        (lambda arrays: arrays.pop("fitted.intercept"), "inconsistent"),
        (
            lambda arrays: arrays.update({"fitted.dual_coef": np.zeros((2, 3))}),
            "inconsistent: dual_coef has shape",
        ),
        (lambda arrays: arrays["fitted.intercept"].fill(np.nan), "inconsistent: intercept"),
        (lambda arrays: arrays["fitted.support_vectors.indices"].fill(99), "inconsistent"),
    ],
)
def test_a_wrong_file_says_what_is_wrong(tmp_path, edit, message):
    svm_xp.SVC().fit(sp.csr_array(X), y).save(tmp_path / "model.npz")
    with np.load(tmp_path / "model.npz") as file:
        arrays = dict(file)
    edit(arrays)
    np.savez(tmp_path / "model.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        svm_xp.load(tmp_path / "model.npz")


def test_a_truncated_or_foreign_file_says_which(tmp_path):
    path = tmp_path / "model.npz"
    svm_xp.SVC().fit(X, y).save(path)
    whole = path.read_bytes()
    cases = [(whole[:length], "truncated") for length in (0, 2, 100, len(whole) // 2, len(whole) - 1)]
    for content, message in [*cases, (pickle.dumps(X), "not an svm_xp model")]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            svm_xp.load(path)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    "kernel, form",
    [
        ("rbf", np.asarray),
        ("linear", np.asarray),
        ("poly", sp.csr_matrix),
        ("precomputed", lambda X: X @ X.T),
        (np.inner, np.asarray),
    ],
)
@pytest.mark.parametrize("name", ESTIMATORS)
def test_to_sklearn_predicts_the_same(name, kernel, form, n_classes):
    data = form(X + 1 + 2 * (y % n_classes)[:, None])
    model = getattr(svm_xp, name)(kernel=kernel).fit(data, y % n_classes, np.arange(60) % 3)
    exported = pickle.loads(pickle.dumps(model.to_sklearn()))
    assert type(exported).__module__.startswith("sklearn.")
    assert_allclose(outputs(exported, data), outputs(model, data), atol=1e-8)
    assert_array_equal(exported.n_support_, model.n_support_)
    if name.endswith("SVC"):
        assert_array_equal(exported.predict(data), model.predict(data))
