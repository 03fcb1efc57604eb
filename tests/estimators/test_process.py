"""A fit as a guest in its process: output, interrupts, threads, forks and memory."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_info

import svm_xp
from svm_xp.backends import costs
from svm_xp.backends.numba.backend import CompiledCpuBackend
from tests import oracle
from tests.data import blobs

X, y = blobs(4400, 3)


def fit_and_decide(_=None):
    return svm_xp.SVC(n_threads=2).fit(X, y).decision_function(X)


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_only_verbose_prints(capfd):
    svm_xp.SVC().fit(X, y)
    assert capfd.readouterr() == ("", "")
    threads = threading.active_count()
    model = svm_xp.SVC(verbose=True).fit(X, y)
    assert f"(tol 0.001), 3/3 problems, {len(model.support_)} support vectors" in capfd.readouterr().err
    assert threading.active_count() == threads


@pytest.mark.cpu_only
@pytest.mark.parametrize("call", ["fit", "decision_function"])
def test_an_interrupt_leaves_everything_as_it_was(monkeypatch, call):
    model = svm_xp.SVC(n_threads=3).fit(X, y)
    before, fill = (
        (model.decision_function(X), threading.active_count(), threadpool_info()),
        CompiledCpuBackend.fused_sums,
    )
    calls = iter(range(10**9))

    def interrupt_once(*arguments):
        if next(calls) == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return fill(*arguments)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CompiledCpuBackend, "fused_sums", interrupt_once)
        model.fit(X[:, :2], y % 2) if call == "fit" else model.decision_function(np.tile(X, (9, 1)))
    signal.signal(signal.SIGINT, handler)
    assert (threading.active_count(), threadpool_info()) == before[1:]
    assert_array_equal(model.decision_function(X), before[0])


def test_concurrent_calls_give_the_same_bits():
    expected, blas = fit_and_decide(), threadpool_info()
    shared = svm_xp.SVC(n_threads=2).fit(X, y)
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(fit_and_decide, range(4)), *pool.map(shared.decision_function, [X] * 4)]
    assert_array_equal(results, [expected] * 8)
    assert threadpool_info() == blas


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_workers_give_the_same_bits(method, monkeypatch):
    monkeypatch.setattr(CompiledCpuBackend, "costs", costs.NUMBA)  # As in a new process.
    expected = fit_and_decide()
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert_array_equal(pool.apply(fit_and_decide), expected)


@pytest.mark.cpu_only
def test_it_works_where_no_cache_can_be_written_and_imports_numba_late():
    code = """if True:
        import sys, tempfile, svm_xp
        assert "numba" not in sys.modules
        def refuse(*args, **kwargs):
            raise PermissionError
        tempfile.TemporaryFile = refuse  # How Numba tries a folder. Even root cannot write now.
        assert svm_xp.SVC().fit([[0], [1]], [0, 1]).predict([[1]]) == 1
        from svm_xp.backends.numba.loops import smo
        assert smo.stats.cache_path is None
    """
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"SVM_XP_COMPILED": "1"})


@pytest.mark.cpu_only
def test_a_fit_stays_within_its_budget_and_keeps_no_cache():
    data, labels = blobs(12_000, n_features=8)
    model = svm_xp.SVC(cache_size=40, gamma=0.5, n_threads=2).fit(data[:2000], labels[:2000])
    assert peak_bytes(lambda: model.fit(data, labels)) < (40 + 2 * 16) * 2**20 + 12_000 * 512
    oracle.assert_optimal(model, data, labels)

    gc.disable()  # A reference cycle would keep the cache alive.
    tracemalloc.start()
    model.fit(data, labels)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    gc.enable()
    assert kept < 2 * data.nbytes


@pytest.mark.cpu_only
def test_prediction_works_in_constant_memory():
    model, many = svm_xp.SVC(n_threads=2).fit(X[:300], y[:300]), np.tile(X.astype("float32"), (250, 1))
    model.predict(many[:9000])
    assert peak_bytes(lambda: model.predict(many)) < 40 * 2**20 + 24 * len(many)


@pytest.mark.cpu_only
def test_asking_for_a_missing_gpu_says_how_to_get_one(monkeypatch):
    model = svm_xp.SVC().fit(X, y)
    expected = model.predict(X)  # First, since array-api-compat meets a new type by looking into `sys.modules`.
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(RuntimeError, match="pip install"):
        svm_xp.SVC(device="cuda").fit(X, y)
    assert_array_equal(model.set_params(device="cuda").predict(X), expected)


SMALL_FIT = "import svm_xp; assert svm_xp.SVC().fit([[0], [1]], [0, 1]).predict([[1]]) == 1"


def run_python(code, **environment):
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"SVM_XP_COMPILED": "1"} | environment)


@pytest.mark.cpu_only
def test_it_works_with_numba_switched_off():
    run_python(SMALL_FIT, NUMBA_DISABLE_JIT="1")


@pytest.mark.cpu_only
@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux limits")
def test_a_full_disk_or_a_damaged_cache_does_not_fail_a_loop(tmp_path):
    code = """if True:
        import resource, numpy as np
        from svm_xp.backends.numba.loops import power_in_place
        resource.setrlimit(resource.RLIMIT_FSIZE, ({0}, {0}))
        power_in_place(values := np.full(9, 2.0), 3)
        assert (values == 8).all() and sum(power_in_place.stats.cache_hits.values()) == {1}
    """

    def run(max_bytes=-1, hits=0):
        run_python(code.format(max_bytes, hits), NUMBA_CACHE_DIR=str(tmp_path), PYTHONDONTWRITEBYTECODE="1")

    run(max_bytes=4096)
    run()
    for file in *tmp_path.rglob("*.nbc"), *tmp_path.rglob("*.nbi"):
        content = bytearray(file.read_bytes())
        content[len(content) // 9 :: 50] = bytes(len(content[len(content) // 9 :: 50]))
        file.write_bytes(content)
        run()
    run(hits=1)


@pytest.mark.cpu_only
@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "linear"])
@pytest.mark.parametrize("form", [np.asarray, sp.csr_array], ids=["dense", "sparse"])
def test_a_few_rows_are_predicted_without_the_compiler(tmp_path, kernel, form):
    X, y = blobs(200, 3)
    model = svm_xp.SVC(kernel=kernel).fit(form(X * (X > 0)), y)
    model.save(tmp_path / "model.npz")
    code = f"""if True:
        import sys, svm_xp
        model = svm_xp.load({str(tmp_path / "model.npz")!r})
        print(*model.decision_function(model.support_vectors_[:8]).ravel())
        assert "numba" not in sys.modules
    """
    printed = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout
    expected = model.decision_function(model.support_vectors_)[:8].ravel()
    np.testing.assert_allclose(np.array(printed.split(), float), expected, atol=1e-10)
