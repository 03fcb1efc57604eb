"""`nox` runs lint, types and the tests on each array library. `nox --list` shows the rest."""

import shutil
import sys
from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "tests", "cupy"]
ROOT = Path(__file__).parent
TORCH = "torch==2.13.0"
ONNX = "skl2onnx", "onnxruntime"
ON_NUMPY = "pytest", "-q", "--libraries=numpy"


@nox.session
def lint(session):
    """Ruff on everything."""
    session.install("ruff")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def types(session):
    """Mypy on the source."""
    session.install("mypy", ".")
    session.run("mypy")


@nox.session
@nox.parametrize("library", [nox.param(name, id=name) for name in ("numpy", "strict", "torch")])
def tests(session, library):
    """The tests on one library, with the compiled primitives on and off."""
    session.install(".[test]", *[TORCH] * (library == "torch"))
    libraries = library if library == "strict" else f"{library},{library}-portable"
    session.run("pytest", "-q", f"--libraries={libraries}", *["-k", library] * (library != "numpy"))


@nox.session
def cupy(session):
    """The tests on a real GPU."""
    if not shutil.which("nvidia-smi"):
        session.skip("there is no NVIDIA GPU here")
    session.install(".[test,cuda13]")
    session.run("pytest", "-q", "--libraries=cupy,cupy-portable")


@nox.session
def gpu_emulation(session):
    """Compile the GPU kernel and run it on the host. It needs g++, and no GPU."""
    session.install(".[test]", "cupy-cuda13x", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime")
    session.run("pytest", "-q", "tests/gpu_emulation")


@nox.session
def cluster(session):
    """A search on a local Dask cluster."""
    session.install(".[test]", "distributed")
    session.run("pytest", "-q", "tests/estimators/test_cluster.py")


@nox.session
def docs(session):
    """The code in the docs and examples, and the tests that need their extra packages."""
    session.install(".[test]", "distributed", "matplotlib", *ONNX)
    session.run(*ON_NUMPY, "-k", "test_docs or onnx or display")


@nox.session(python="3.13")
def newest(session):
    """The tests on the newest release of every dependency."""
    session.install("--upgrade", ".[test]", "matplotlib")
    session.run(*ON_NUMPY)


@nox.session
def oldest(session):
    """The tests on the lower bound of every dependency."""
    bounds = nox.project.load_toml("pyproject.toml")["project"]["dependencies"]
    session.install(".[test]", *(bound.replace(">=", "==") for bound in bounds))
    session.run(*ON_NUMPY)


@nox.session
def package(session):
    """A wheel, an sdist and the git repository each install and run the quickstart elsewhere."""
    session.install("build")
    folder = Path(session.create_tmp()).resolve()
    session.run("python", "-m", "build", "--outdir", folder / "dist", silent=True)
    shutil.copy("examples/quickstart.py", folder)
    session.chdir(folder)
    for source in [*(folder / "dist").iterdir(), f"git+{ROOT.as_uri()}"]:
        session.run("python", "-m", "venv", "--clear", "clean")
        python = folder / "clean" / ("Scripts" if sys.platform == "win32" else "bin") / "python"
        session.run(python, "-m", "pip", "install", source, external=True, silent=True)
        session.run(python, "quickstart.py", external=True)
        marker = "import importlib.resources as r; assert r.files('svm_xp').joinpath('py.typed').is_file()"
        session.run(python, "-c", marker, external=True)


@nox.session
def fuzz(session):
    """A long, unseeded run over extreme inputs."""
    session.install(".[test]")
    session.run(*ON_NUMPY, "-k", "extreme", env={"HYPOTHESIS_PROFILE": "long"})


@nox.session
def bench(session):
    """Time chosen workloads beside the peers: `nox -s bench -- magic ijcnn1`."""
    session.install(".", "scikit-learn-intelex; platform_machine in 'x86_64 AMD64'")
    session.run("python", "-m", "benchmarks.run", *session.posargs)
