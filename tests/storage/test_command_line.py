"""`svm-xp` beside `svm-train` and `svm-predict`."""

import bz2
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from svm_xp.cli import main
from tests.storage.libsvm_tools import libsvm, write_problem

NUMBER = r"-?\d+\.?\d*(?:e[-+]\d+)?"


@pytest.fixture
def ours(capsys):
    def run(*arguments):
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    return run


def assert_same_text(text, expected, **tolerance):
    assert re.sub(NUMBER, "", text).split() == re.sub(NUMBER, "", expected).split()
    assert_allclose(*(np.array(re.findall(NUMBER, own), float) for own in (text, expected)), **tolerance)


def without_progress(report):
    return "\n".join(line for line in report.splitlines() if "=" in line and "#iter" not in line)


@pytest.mark.parametrize(
    "n_classes, flags",
    [
        (2, ""),
        (4, "-c 4 -g 0.5 -h 0 -m 10"),
        (4, "-w7 3 -w-2 0.5 -w7 2"),
        (3, "-s 1 -n 0.6 -t 1 -d 2 -r 1"),
        (2, "-s 2 -n 0.2"),
        (4, "-s 3 -p 2 -c 10"),
        (4, "-s 4 -t 0"),
        (2, "-t 3 -g 0.01 -r -1e-1 -c 10"),
        (4, "-t 4"),
        (2, "-t 4 -s 3"),
    ],
)
def test_training_gives_the_model_and_report_of_libsvm(ours, n_classes, flags):
    write_problem(n_classes, precomputed="-t 4" in flags)
    flags = [*flags.split(), "-e", 1e-7]
    report, expected = ours("train", *flags, "train"), libsvm("train", *flags, "train", "theirs")
    assert_same_text(without_progress(report), without_progress(expected), rtol=1e-4, atol=1e-4)
    assert_same_text(Path("train.model").read_text(), Path("theirs").read_text(), atol=2e-3)


@pytest.mark.parametrize("flags", ["-s 0", "-s 0 -b 1", "-s 1 -t 1", "-s 2", "-s 3 -b 1", "-s 4 -t 0", "-t 4"])
def test_prediction_writes_and_prints_what_libsvm_does(ours, flags):
    write_problem(4, precomputed="-t 4" in flags)
    libsvm("train", *flags.split(), "train", "model")
    assert ours("predict", "test", "model", "ours") == libsvm("predict", "test", "model", "theirs")
    assert_allclose(np.loadtxt("ours"), np.loadtxt("theirs"), atol=1e-9)
    assert ours("predict", "-q", "test", "model", "ours") == ""


@pytest.mark.parametrize("n_classes", [2, 4])
def test_probabilities(ours, n_classes):
    write_problem(n_classes)
    assert ours("train", "-q", "-b", 1, "train", "model") == ""
    ours("predict", "-b", 1, "test", "model", "ours")
    libsvm("predict", "-b", 1, "test", "model", "theirs")
    assert_same_text(Path("ours").read_text(), Path("theirs").read_text(), atol=1e-6)


def test_a_regressor_estimates_its_errors(ours):
    write_problem(4)
    reports = ours("train", "-s", 3, "-b", 1, "train", "model"), libsvm("train", "-s", 3, "-b", 1, "train", "theirs")
    assert_allclose(*(float(report.split("sigma=")[1].split()[0]) for report in reports), rtol=0.1)  # The folds differ.
    assert ours("predict", "-b", 1, "test", "model", "out") == libsvm("predict", "-b", 1, "test", "model", "out")


@pytest.mark.parametrize("flags", ["-s 0", "-s 2", "-s 3", "-t 4"])
def test_cross_validation(ours, flags):
    write_problem(3, precomputed="-t 4" in flags)
    flags = [*flags.split(), "-q", "-e", 1e-6, "-v", 100, "train"]  # With one sample in each, the folds are the same.
    assert_same_text(ours("train", *flags), libsvm("train", *flags), rtol=1e-4)
    assert sorted(os.listdir()) == ["test", "train"]


@pytest.mark.filterwarnings("default")
def test_cross_validation_takes_rare_classes_and_too_many_folds(capsys):
    Path("data").write_text("1 1:1\n1 1:2\n1 1:3\n2 1:9\n")
    assert main(["train", "-v", "9", "-w5", "2", "data"]) == 0
    printed = capsys.readouterr()
    assert printed.out == "Cross Validation Accuracy = 75%\n"
    assert "WARNING: -v 9 is more than the 4 samples" in printed.err and "class label 5 " in printed.err


@pytest.mark.parametrize("kernel", [0, 1, 2])
@pytest.mark.parametrize(
    "rows", ["1 1:0.5\n2 2:-1\n", "1 1:1 5:1 6:2\n2 3:1 2000000000:0.5\n", "1 0:1 2:1\n2\n", "1\n2\n"]
)
def test_samples_may_have_other_features_than_the_model(ours, rows, kernel):
    write_problem(4)
    ours("train", "-s", 3, "-t", kernel, "train", "model")
    Path("test").write_text(rows)
    ours("predict", "test", "model", "ours")
    libsvm("predict", "test", "model", "theirs")
    assert_allclose(np.loadtxt("ours"), np.loadtxt("theirs"), atol=1e-9)


@pytest.mark.parametrize("case", ["indices from 0", "-1 first", "precomputed subset"])
def test_files_that_libsvm_reads_in_its_own_way(ours, case):
    write_problem(2, zero_based=case == "indices from 0", precomputed=case == "precomputed subset")
    lines = Path("train").read_text().splitlines(keepends=True)
    if case == "-1 first":
        lines = sorted(re.sub("^7", "+1", re.sub("^-2", "-1", line)) for line in lines)
    Path("train").write_text("".join(lines[:30:-1]))
    flags = ["-e", 1e-7, "-t", 4 if case == "precomputed subset" else 2, "train"]
    ours("train", *flags, "ours")
    libsvm("train", *flags, "theirs")
    assert_same_text(Path("ours").read_text(), Path("theirs").read_text(), atol=2e-3)


@pytest.mark.parametrize(
    "name, resave",
    [
        ("data", lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n")),
        ("data", lambda text: text.replace(b"\n", b"\r")),
        ("data", lambda text: b"# A title\n\n" + text.replace(b" ", b" \t").replace(b"\n", b" \n\n").rstrip()),
        ("data.bz2", bz2.compress),
    ],
)
def test_data_saved_again_gives_the_same_model(ours, name, resave):
    write_problem(3)
    Path(name).write_bytes(resave(Path("train").read_bytes()))
    assert ours("train", name, "model") == ours("train", "train", "clean")
    assert Path("model").read_text() == Path("clean").read_text()


@pytest.mark.parametrize(
    "command, content, message",
    [
        ("train bad model", b"1 1:1\n\n2 1:0,5\n", r"bad, line 3 \('2 1:0,5'\).*index:value"),
        ("train bad model", b"label,width\n1,2\n", r"line 1 \('label,width'\)"),
        ("train bad model", b"1 2:1 1:1\n", "line 1 .*sorted"),
        ("train bad model", b"1 9999999999:1\n", "line 1 .*too large"),
        ("train bad model", "1 1:1\n".encode("utf-16"), "not ASCII or UTF-8"),
        ("train bad model", b"\n", "no samples"),
        ("train bad model", b"1 1:1\n2\n2 1:nan\n", "sample 3 holds nan"),
        ("train bad model", b"1 1:1\n1.5 1:2\n", "label 1.5.*-s 3"),
        ("train bad model", b"4 1:1\n4 1:2\n", "only the label 4.*-s 2"),
        ("train -t 4 bad model", b"1 1:1\n2 1:2\n", "must begin with 0:n"),
        ("train -t 4 bad model", b"1 0:1 1:1\n2 0:2 1:2\n", "0:2, but kernel values only up to 1"),
        ("train -c 0 train model", b"", "-c must be a number above 0. Got '0'"),
        ("train -g big train model", b"", "-g must be .* Got 'big'"),
        ("train -s 5 train model", b"", r"-s must be one of \[0, 1, 2, 3, 4\]"),
        ("train -v 1 train", b"", "-v must be at least 2"),
        ("train -s 1 -n 1 train model", b"", "nu is infeasible"),
        ("train -s 2 -b 1 train model", b"", "no probability estimates"),
        ("train -x 1 train model", b"", "-x is not an option.\n\nUsage"),
        ("train train model -c", b"", "-c needs a value"),
        ("train missing model", b"", "No such file.*'missing'"),
        ("train train missing/model", b"", "No such file.*'missing/model'"),
        ("train train train", b"", "both read and written"),
        ("train", b"", "takes 1 or 2 files"),
        ("predict test model model", b"", "both read and written"),
        ("predict model test out", b"", "must be a model file"),
        ("predict -b 1 test model out", b"", "no probability estimates. Train it with -b 1"),
        (
            "predict test bad out",
            b"svm_type one_class\nkernel_type precomputed\nnr_class 2\ntotal_sv 1\nrho 0\nSV\n1 0:9",
            "needs them up to 9",
        ),
        ("scale", b"", "not a command"),
    ],
)
def test_bad_input_names_its_cause_and_changes_no_file(ours, capsys, command, content, message):
    write_problem(3)
    ours("train", "train", "model")
    Path("bad").write_bytes(content)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(command.split()) == 1
    assert re.search(message, capsys.readouterr().err)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("flags, bar", [([], "SVC: 100%"), (["-v", "3"], "Cross-validation: 100%"), (["-q"], None)])
def test_only_a_terminal_gets_a_progress_bar(capsys, monkeypatch, flags, bar):
    write_problem(2)
    assert main(["train", *flags, "train"]) == 0 and not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["train", *flags, "train"]) == 0
    shown = capsys.readouterr().err
    assert bar in shown if bar else not shown


@pytest.mark.skipif(sys.platform == "win32", reason="it has no /dev/stdin")
def test_the_module_runs_as_a_command_between_pipes(ours):
    write_problem(2)
    ours("train", "train", "model")
    ours("predict", "test", "model", "out")
    command = [sys.executable, "-m", "svm_xp", "predict", "-q", "/dev/stdin", "model", "/dev/stdout"]
    done = subprocess.run(command, input=Path("test").read_bytes(), capture_output=True, check=True)
    assert done.stdout == Path("out").read_bytes()


def test_help_and_version(ours):
    assert "-wi x" in ours("train", "--help") and "svm-xp predict" in ours("--help")
    assert re.fullmatch(r"svm-xp \d.*\n", ours("--version"))
