"""Every Gram operator serves the same matrix."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

from svm_xp.backends import to_host
from svm_xp.gram import IndexMap, Plan, Source, make_gram
from svm_xp.kernels import KernelSpec
from svm_xp.runtime.budget import Budget
from tests.oracle import kernel_matrix

PLANS = {
    "whole": None,
    "streamed": Plan("streamed", 24),
    "cached": Plan("cached", 24, cache_rows=90, cache_at_first_request=True),
    "evicting": Plan("cached", 24, cache_rows=13),
    "gathered": Plan("gathered", 24),
    "gathered from a matrix": Plan("gathered", 24, cache_rows=90),
}
INDEX_MAPS = {
    "binary": ([0, 90], [[0]]),
    "regression": ([0, 90], [[0, 0]]),
    "pairs": ([0, 20, 50, 90], [[0, 1], [0, 2], [1, 2]]),
}


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("storage", PLANS)
@pytest.mark.parametrize("shape", INDEX_MAPS)
@pytest.mark.parametrize(
    "name, sparse",
    [
        ("linear", False),
        ("poly", False),
        ("sigmoid", True),
        ("rbf", False),
        ("rbf", True),
        ("laplacian", True),
    ],
)
def test_blocks_and_products(library, name, sparse, shape, storage):
    rng, backend = np.random.default_rng(0), library.backend
    if storage.startswith("gathered") and not backend.gatherer:
        pytest.skip("needs a gatherer")
    X = rng.normal(size=(90, 3)) * (rng.random((90, 3)) < [1, 0.4, 0.2])
    K = kernel_matrix(SimpleNamespace(kernel=name, degree=2, coef0=-0.5), X, X, 0.7)
    index, rows = IndexMap(*map(np.array, INDEX_MAPS[shape])), np.arange(90)
    problems = np.arange(len(index.rows)).repeat(2)
    own = K[index.rows[problems, :, None], index.rows[problems, None, :]]
    real, each = index.real[problems], np.arange(len(problems))[:, None]

    with backend.running(2):
        data = sp.csr_array(X) if sparse else backend.array(X)
        kernel = KernelSpec(name, 0.7, 2, -0.5).bind(backend, data, rows, training=True, zero_sum=False)
        limit = Budget.of(backend, 1e9)
        gram = make_gram(Source(kernel, data, rows), index, limit, whole=storage == "whole", plan=PLANS[storage])
        for _ in range(5):
            positions = np.tile(np.arange(gram.n_variables), (len(problems), 1))
            if storage != "whole":
                positions = rng.permuted(positions, axis=1)[:, :25]
            changes = rng.normal(size=positions.shape) * (rng.random(positions.shape) < 0.7)
            beta = np.zeros(real.shape)
            beta[each, positions] = changes
            expected = np.vecdot(own, beta[..., None, :])
            assert_allclose(to_host(gram.product(problems, positions, changes)) * real, expected * real, atol=2e-4)
        block = to_host(gram.blocks(problems, backend.array(positions)))
        assert_allclose(block, own[each[:, :, None], positions[:, :, None], positions[:, None, :]], atol=2e-5)
        chosen = rng.random(beta.shape) < 0.2
        owners, places, sums = gram.exact_products(problems, beta, chosen)
        assert set(zip(owners, places, strict=True)) >= set(zip(*np.nonzero(chosen), strict=True))
        assert_allclose(to_host(sums), expected[owners, places], atol=1e-11)
        coupling = np.einsum(
            "si,stij,tj->st", changes[:2], own[0][positions[:2, None, :, None], positions[:2, None, :]], changes[:2]
        )
        found = gram.interactions(0, backend.array(positions[:2]), backend.array(changes[:2]))
        assert_allclose(to_host(found), coupling, atol=2e-3)


@pytest.mark.parametrize("views", [[0, 0, 0, 2, 2, 2], [1, 1], [0, 1, 1, 2]], ids=str)
@pytest.mark.parametrize("blocks_in_a_tile", [1, 100])
def test_problems_that_share_a_pair_of_classes(library, monkeypatch, views, blocks_in_a_tile):
    rng, backend, views, rows = np.random.default_rng(0), library.backend, np.array(views), np.arange(90)
    X, index = rng.normal(size=(90, 3)), IndexMap(*map(np.array, INDEX_MAPS["pairs"]))
    K = kernel_matrix(SimpleNamespace(kernel="rbf", degree=2, coef0=0), X, X, 0.7)
    own = K[index.rows[views, :, None], index.rows[views, None, :]]
    changes = rng.normal(size=own.shape[:2])
    with backend.running(2):
        kernel = KernelSpec("rbf", 0.7, 2, 0).bind(backend, backend.array(X), rows, training=True, zero_sum=False)
        source, plan = Source(kernel, backend.array(X), rows), Plan("whole", index.n_variables)
        gram = make_gram(source, index, Budget.of(backend, 1e9), whole=True, plan=plan)
        monkeypatch.setattr(type(backend), "tile_entries", blocks_in_a_tile * index.n_variables**2)
        assert_allclose(to_host(gram.product(views, None, changes)), np.vecdot(own, changes[:, None]), atol=2e-4)
        for some in [*np.arange(len(views))[:, None], np.arange(len(views))]:
            assert_allclose(to_host(gram.blocks(views[some], None)), own[some], atol=2e-5)
