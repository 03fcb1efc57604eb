"""The code in the README, the manual, the examples and the docstrings runs."""

import doctest
import importlib.util
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import svm_xp

ROOT = Path(__file__).parents[1]
OPTIONAL = "distributed", "dask", "matplotlib", "mlflow", "onnxruntime", "skl2onnx", "skops"
CODE_BLOCK = re.compile(r"```(python|console)\n(.*?)```", re.DOTALL)


@pytest.fixture(autouse=True)
def in_empty_folder_and_offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")


def skip_unless_installed(code):
    for package in OPTIONAL:
        if package in code:
            pytest.importorskip(package, reason="run `nox -s docs`")


def run_session(transcript):
    """Each `$ svm-xp` command succeeds, and prints what the page shows after it."""
    for command, shown in re.findall(r"^\$ (.*)\n([^$]*)", transcript, re.MULTILINE):
        program, *arguments = shlex.split(command)
        assert program == "svm-xp"
        done = subprocess.run([sys.executable, "-m", "svm_xp", *arguments], capture_output=True, text=True)
        assert (done.returncode, done.stdout) == (0, shown), done.stderr


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.name)
def test_page(page):
    text, names = page.read_text(), {"__name__": "__main__"}
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists()
    has_gpu = importlib.util.find_spec("cupy") and importlib.import_module("cupy").is_available()
    for language, code in CODE_BLOCK.findall(text):
        if language == "console":
            run_session(code)
            continue
        skip_unless_installed(code)
        compiled = compile(code, page.name, "exec")
        if has_gpu or not re.search("cupy|cuda", code):
            exec(compiled, names)


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example(example, tmp_path, capsys):
    skip_unless_installed(example.read_text())
    runpy.run_path(example)
    assert "accuracy 0.99" in capsys.readouterr().out or list(tmp_path.glob("*.png"))


@pytest.mark.parametrize("name", sorted(svm_xp.loading.ESTIMATORS))
def test_docstring_and_reference(name):
    estimator, reference = getattr(svm_xp, name), (ROOT / "docs" / "reference.md").read_text()
    for parameter in estimator().get_params():
        assert f"\n{parameter} : " in estimator.__doc__ and f"`{parameter}`" in reference


@pytest.mark.parametrize("name", sorted(set(svm_xp.__all__) - {"load"}))
def test_docstring_example(name):
    examples = doctest.DocTestParser().get_doctest(getattr(svm_xp, name).__doc__, {}, name, None, None)
    assert examples.examples and not doctest.DocTestRunner().run(examples).failed
