import importlib.util
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings

from svm_xp.backends import Backend, backend_of, select_backend
from svm_xp.backends.cuda.backend import CudaBackend
from svm_xp.backends.cuda.compiled import CompiledCudaBackend
from svm_xp.backends.numba.backend import CompiledCpuBackend
from svm_xp.estimators.base import BaseSVM

QUIET = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=10, derandomize=True, phases=[Phase.explicit, Phase.generate], **QUIET)
settings.register_profile("long", max_examples=1000, **QUIET)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

LIBRARIES = ["numpy", "numpy-portable", "strict", "torch", "torch-portable", "cupy", "cupy-portable"]


ESTIMATOR_TESTS = "tests.estimators.", "tests.solver.", "tests.kernels.", "tests.gram."


def pytest_addoption(parser):
    default = [name for name in LIBRARIES if "cupy" not in name or importlib.util.find_spec("cupy")]
    parser.addoption("--libraries", default=",".join(default), help="the array libraries to test on")


def pytest_generate_tests(metafunc):
    """A test that takes no `library` hands NumPy arrays to estimators, which compute on each `device`."""
    libraries = metafunc.config.getoption("libraries").split(",")
    if "library" in metafunc.fixturenames:
        metafunc.parametrize("library", libraries, indirect=True)
    elif "cupy" in libraries and metafunc.module.__name__.startswith(ESTIMATOR_TESTS):
        devices = ["cpu"] * ("numpy" in libraries) + ["cuda"] * (not metafunc.definition.get_closest_marker("cpu_only"))
        metafunc.parametrize("device", devices, indirect=True)


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    """Where an estimator computes if its own `device` is None."""
    if getattr(request, "param", "cpu") == "cuda":
        require_gpu()
        if "cupy_sim" in sys.modules and request.node.get_closest_marker("too_long_to_simulate"):
            pytest.skip("takes minutes on the simulated device")
        monkeypatch.setattr(BaseSVM, "_backend", lambda self, home: select_backend(home, self.device or "cuda"))
    return getattr(request, "param", "cpu")


@pytest.fixture(autouse=True)
def rounds_from_1500_variables(monkeypatch):
    """Sooner than by default, so that the tests of rounds can stay small."""
    monkeypatch.setattr(CompiledCpuBackend, "costs", replace(CompiledCpuBackend.costs, max_whole=1500))


class Library(NamedTuple):
    name: str
    array: Callable

    @property
    def backend(self):
        return select_backend(backend_of(self.array(np.zeros(1))), None)

    @property
    def is_compiled(self):
        return self.name in ("numpy", "torch", "cupy")

    def holds(self, array):
        own = self.array(np.zeros(1))
        return type(array) is type(own) and array.device == own.device


def require_gpu():
    cupy = pytest.importorskip("cupy", reason="CuPy is not installed")
    if not cupy.is_available():
        pytest.skip("there is no GPU")
    return cupy


@pytest.fixture
def library(request, monkeypatch):
    """An array library, with the compiled primitives on or, as "-portable", off."""
    name, _, portable = request.param.partition("-")
    monkeypatch.setenv("SVM_XP_COMPILED", "0" if portable else "1")
    if name == "strict":
        xp = pytest.importorskip("array_api_strict")
        return Library(name, lambda array: xp.asarray(array, device=xp.Device("device1")))
    xp = require_gpu() if name == "cupy" else pytest.importorskip(name, reason=f"{name} is not installed")
    return Library(request.param, xp.asarray)


@pytest.fixture
def as_if_large(monkeypatch):
    """Plan small problems as large ones are: rounds, several sets, float32, the cache, merged rows."""
    for backend in Backend, CompiledCpuBackend, CudaBackend, CompiledCudaBackend:
        monkeypatch.setattr(
            backend,
            "costs",
            replace(backend.costs, set_sizes=(16, 32), max_whole=20, least_work=0, skippable_for_sets=0),
        )
