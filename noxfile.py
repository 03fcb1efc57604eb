"""`nox` runs lint, types and the tests on each array library. `nox --list` shows the rest."""

import shutil
import subprocess
import sys
from pathlib import Path

import nox

nox.options.sessions = ["lint", "types", "tests", "cupy"]
ROOT = Path(__file__).parent
SIMULATOR = ROOT / "tests" / "cupy_sim"
ONNX = "skl2onnx", "onnxruntime", "scikit-learn<1.10"  # skl2onnx 1.20 does not import beside 1.10.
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
    session.install(".[test]", *["torch"] * (library == "torch"))
    libraries = library if library == "strict" else f"{library},{library}-portable"
    session.run("pytest", "-q", "-n", "auto", f"--libraries={libraries}", *["-k", library] * (library != "numpy"))


@nox.session
def cupy(session):
    """The tests on CuPy: on a GPU if there is one, and else on the simulated device, which needs g++."""
    if has_gpu():
        place, options = "a GPU", []  # One at a time: some tests take all its memory.
        session.install(".[test,dask,cuda13]", "torch")
    else:
        place, options = "the simulated device, not a GPU", ["-n", "auto", "--dist=worksteal", "--timeout=1200"]
        install_simulator(session, ".[test,dask]")
    session.log(f"CuPy runs on {place}.")
    options += [f"--ignore=tests/cluster/test_{name}.py" for name in ("fits", "operation")]  # They use no GPU.
    session.run("pytest", "-q", "--libraries=cupy,cupy-portable", *options, *session.posargs)
    session.log(f"CuPy ran on {place}.")


@nox.session(python="3.11")
def tensors(session):
    """CUDA tensors on the simulated device. The newest PyTorch does not install beside its CUDA libraries."""
    install_simulator(session, ".[test]", "torch==2.13.0")
    session.run("pytest", "-q", "--libraries=cupy", "-n", "auto", "tests/gpu/test_tensors.py")


def install_simulator(session, *packages):
    session.install(*packages, "-r", SIMULATOR / "requirements.txt")
    session.run("python", SIMULATOR / "install.py")


def has_gpu():
    return shutil.which("nvidia-smi") and b"GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout


@nox.session
@nox.parametrize("cuda", [nox.param(version, id=version) for version in ("12.4", "12.9", "13.5")])
def registers(session, cuda):
    """The pair-step kernel fits every card under one version of CUDA. The `cupy` session covers 13.0."""
    suffix = "-cu12" * cuda.startswith("12")
    toolkit = [f"nvidia-cuda-{part}{suffix}=={cuda}.*" for part in ("nvrtc", "runtime")]
    session.install(".[test]", f"cupy-cuda{cuda[:2]}x", *toolkit)
    session.run("pytest", "-q", "tests/gpu/test_registers.py")


@nox.session
def cluster(session):
    """Fits and searches on a local Dask cluster."""
    session.install(".[test,dask]", "pyarrow")
    session.run("pytest", "-q", "tests/estimators/test_cluster.py", "tests/cluster")


@nox.session
def docs(session):
    """The code in the docs and examples, and the tests that need their extra packages."""
    session.install(".[test,dask]", "jax", "matplotlib", "mlflow", "skops", *ONNX)
    session.run(*ON_NUMPY, "-k", "test_docs or onnx or display or cannot_be_written")


@nox.session(python="3.15")
def newest(session):
    """The tests on the newest Python. `.python-version` waits for onnxruntime and scikit-learn-intelex to have it."""
    session.install(".[test]", "matplotlib")
    session.run(*ON_NUMPY, "-n", "auto")


@nox.session(python="3.11")
def oldest(session):
    """The tests on the lower bound of Python and of every dependency."""
    project = nox.project.load_toml("pyproject.toml")["project"]
    bounds = project["dependencies"] + project["optional-dependencies"]["dask"]
    # scikit-learn 1.6 reads the names of a frame through a protocol that later releases of polars deprecate.
    session.install(".[test]", "polars<1.40", *(bound.replace(">=", "==") for bound in bounds))
    session.run(*ON_NUMPY, "-n", "auto")


@nox.session
def package(session):
    """A wheel, an sdist and the git repository each install and run the quickstart and the command elsewhere."""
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
        Path("data").write_text("1 1:1 2:1\n-1 1:-1\n")
        session.run(python.with_name("svm-xp"), "train", "-q", "data", "model", external=True)
        session.run(python.with_name("svm-xp"), "predict", "data", "model", "predictions", external=True)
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
