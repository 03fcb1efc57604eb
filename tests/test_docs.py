"""The code in the README, the manual, the examples and the docstrings runs."""

import doctest
import importlib.util
import re
import runpy
from pathlib import Path

import pytest

import svm_xp

ROOT = Path(__file__).parents[1]
OPTIONAL = "distributed", "matplotlib", "onnxruntime", "skl2onnx"


def skip_unless_installed(code):
    for package in OPTIONAL:
        if package in code:
            pytest.importorskip(package, reason="run `nox -s docs`")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {"__name__": "__main__"}
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists()
    has_gpu = importlib.util.find_spec("cupy") and importlib.import_module("cupy").is_available()
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        skip_unless_installed(code)
        compiled = compile(code, page.name, "exec")
        if has_gpu or not re.search("cupy|cuda", code):
            exec(compiled, names)


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example(example, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    skip_unless_installed(example.read_text())
    runpy.run_path(example)
    assert "accuracy 0.99" in capsys.readouterr().out or list(tmp_path.glob("*.png"))


@pytest.mark.parametrize("name", sorted(set(svm_xp.__all__) - {"load"}))
def test_docstring_and_reference(name):
    estimator, reference = getattr(svm_xp, name), (ROOT / "docs" / "reference.md").read_text()
    for parameter in estimator().get_params():
        assert f"\n{parameter} : " in estimator.__doc__ and f"`{parameter}`" in reference
    examples = doctest.DocTestParser().get_doctest(estimator.__doc__, {}, name, None, None)
    assert examples.examples and not doctest.DocTestRunner().run(examples).failed
