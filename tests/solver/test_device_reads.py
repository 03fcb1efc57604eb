"""A GPU stalls whenever the host reads from it, so a round should do that about once."""

import pytest

import svm_xp
from svm_xp.solver import driver, working_set
from tests.data import blobs

xp = pytest.importorskip("array_api_strict")


@pytest.mark.cpu_only
@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("name, n_classes", [("SVC", 2), ("SVC", 3), ("NuSVR", 2)])
def test_a_round_reads_from_the_device_about_once(monkeypatch, name, n_classes):
    counts = {"reads": 0, "rounds": 0, "descents": 0, "watching": False}
    X, y = blobs(120, n_classes)
    device, array_type = xp.Device("device1"), type(xp.zeros(1))

    def spy(owner, attribute, before, after=lambda: None):
        original = getattr(owner, attribute)

        def wrapper(*args, **kwargs):
            before()
            result = original(*args, **kwargs)
            after()
            return result

        monkeypatch.setattr(owner, attribute, wrapper)

    def watch(on):
        return lambda: counts.update(watching=on)

    for attribute in "to_device", "__bool__", "__int__", "__float__", "__index__":
        spy(array_type, attribute, lambda: counts.update(reads=counts["reads"] + counts["watching"]))
    spy(driver, "descend", watch(True), watch(False))
    spy(driver, "descend", lambda: counts.update(descents=counts["descents"] + 1))  # First gap, last gradient.
    spy(svm_xp.backends.Backend, "smo", watch(False), watch(True))  # One launch on a GPU.
    spy(working_set.Selector, "select", lambda: counts.update(rounds=counts["rounds"] + 1))

    getattr(svm_xp, name)(tol=1e-5, shrinking=False).fit(xp.asarray(X, device=device), y)
    assert counts["rounds"] >= 10
    assert counts["rounds"] <= counts["reads"] <= 1.4 * counts["rounds"] + 3 * counts["descents"]
