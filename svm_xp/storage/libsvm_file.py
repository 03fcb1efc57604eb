"""LIBSVM's model files: a header of named fields, the line `SV`, then a line for each support vector."""

from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

import numpy as np

from svm_xp.backends import HostArray
from svm_xp.kernels import KernelSpec
from svm_xp.problems.scheme import Scheme
from svm_xp.storage.files import FilePath, Lines, reading_lines
from svm_xp.storage.libsvm_data import format_rows, parse_rows
from svm_xp.storage.libsvm_model import KERNEL_TYPES, SVM_TYPES, LibsvmModel, no_counterpart

FIELD_TYPES: dict[str, Any] = {
    "svm_type": str,
    "kernel_type": str,
    "degree": int,
    "gamma": float,
    "coef0": float,
    "nr_class": int,
    "total_sv": int,
    "rho": float,
    "label": int,
    "probA": float,
    "probB": float,
    "prob_density_marks": float,  # A one-class model's probabilities, from LIBSVM 3.3. They are not used.
    "nr_sv": int,
}
KERNEL_FIELDS = {"polynomial": ("degree", "gamma", "coef0"), "rbf": ("gamma",), "sigmoid": ("gamma", "coef0")}


def is_label(values: HostArray) -> HostArray:
    """LIBSVM's classes are 32-bit integers."""
    if values.dtype == object:
        values = np.array(values.tolist())
    if values.dtype.kind not in "biuf":
        return np.zeros(len(values), bool)
    numbers = values.astype(np.float64)
    return (numbers % 1 == 0) & (numbers >= -(2**31)) & (numbers < 2**31)


def write(file: IO[bytes], model: LibsvmModel, first_index: int) -> None:
    """`first_index` is the file's index for the vectors' first column."""
    if model.labels is not None and not (usable := is_label(model.labels)).all():
        raise no_counterpart(
            "LIBSVM",
            f"its labels are 32-bit integers, and classes_ holds {model.labels[~usable].tolist()[0]!r}. Fit on "
            "class numbers, such as those of LabelEncoder",
        )
    for name, values in _header(model).items():
        if values is not None:
            file.write(f"{name} {' '.join(map(str, np.atleast_1d(values).tolist()))}\n".encode())
    file.write(b"SV\n")
    # A precomputed kernel's vector is its number among the training samples.
    rows = (
        (f"0:{row + 1}" for row in model.support) if model.vectors is None else format_rows(model.vectors, first_index)
    )
    for coefficients, row in zip(model.coefficients.T, rows, strict=True):
        file.write(f"{' '.join(map(str, coefficients.tolist()))} {row} \n".encode())


def _header(model: LibsvmModel) -> dict[str, Any]:
    kernel_type = next(key for key, name in KERNEL_TYPES.items() if name == model.kernel.name)
    return {
        "svm_type": model.svm_type,
        "kernel_type": kernel_type,
        **{name: getattr(model.kernel, name) for name in KERNEL_FIELDS.get(kernel_type, ())},
        "nr_class": max(2, len(model.n_support)),
        "total_sv": len(model.support),
        "rho": model.rho,
        "label": None if model.labels is None else model.labels.astype(np.int64),
        "probA": model.prob_a,
        "probB": model.prob_b,
        "nr_sv": None if model.labels is None else model.n_support,
    }


def read(path: FilePath) -> LibsvmModel:
    """Its vectors are in CSR, whose column `j` is the file's index `j`."""
    with reading_lines(path, "It must be a model file, as svm-train and to_libsvm write them.") as lines:
        header = _read_header(lines)
        scheme = Scheme(header["nr_class"] if "label" in header else 1)
        table: list[HostArray] = []

        def features() -> Iterator[str]:
            """The lines as those of a data file. Their coefficients go to the table."""
            for line in lines:
                words = line.split(maxsplit=scheme.n_slots)
                table.append(np.fromiter(map(float, words), np.float64, scheme.n_slots))
                yield " ".join(["0", *words[scheme.n_slots :]])

        vectors, _ = parse_rows(features())
    if len(table) != header["total_sv"]:
        raise ValueError(
            f"{path} is truncated or damaged: it has {len(table)} support vectors, and total_sv is "
            f"{header['total_sv']}. Copy or save it again."
        )
    coefficients = np.reshape(table, (-1, scheme.n_slots)).T.copy()
    if not (np.isfinite(coefficients).all() and np.isfinite(vectors.data).all()):
        raise ValueError(f"{path} has a support vector that holds nan or inf. Train it again on finite data.")
    name = KERNEL_TYPES[header["kernel_type"]]
    model = LibsvmModel(
        header["svm_type"],
        KernelSpec(name, header.get("gamma", 0.0), header.get("degree", 3), header.get("coef0", 0.0)),
        header.get("label"),
        header.get("nr_sv", np.array([len(table)])),
        np.arange(len(table)),
        vectors,
        coefficients,
        header["rho"],
        header.get("probA"),
        header.get("probB"),
    )
    if name != "precomputed":
        return model
    return replace(model, support=sample_numbers(vectors, path) - 1, vectors=None)


def sample_numbers(rows: Any, path: FilePath) -> HostArray:
    """With a precomputed kernel, index 0 holds each sample's number."""
    numbers = rows[:, :1].toarray()[:, 0]
    if (wrong := ~is_label(numbers) | (numbers < 1)).any():
        raise ValueError(
            f"{path}: with a precomputed kernel, each sample must begin with 0:n, where n is its number from 1 up. "
            f"Sample {wrong.argmax() + 1} does not."
        )
    return numbers.astype(np.int64)


def _read_header(lines: Lines) -> dict[str, Any]:
    """The fields that this type of model has, each as one value or as an array of the right length."""
    found: dict[str, HostArray] = {}
    for line in lines:
        name, *words = line.split()
        if name == "SV":
            break
        if name not in FIELD_TYPES:
            raise ValueError(f"{name!r} is not a field of the header")
        found[name] = np.array([FIELD_TYPES[name](word) for word in words], FIELD_TYPES[name])
    else:
        raise ValueError("the file ends before the line 'SV'")

    def field(name: str, count: int) -> HostArray:
        values = found.get(name, np.empty(0))
        if len(values) != count:
            raise ValueError(f"the header above has {len(values)} values for {name}, and needs {count}")
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise ValueError(f"the header above has nan or inf for {name}")
        return values

    header = {name: field(name, 1).item() for name in ("svm_type", "kernel_type", "nr_class", "total_sv")}
    for name, options in ("svm_type", SVM_TYPES), ("kernel_type", KERNEL_TYPES):
        if header[name] not in options:
            raise ValueError(f"the header above has {name} {header[name]}, which is not one of {', '.join(options)}")
    header |= {name: field(name, 1).item() for name in KERNEL_FIELDS.get(header["kernel_type"], ())}
    if not header["svm_type"].endswith("svc"):
        return header | {name: field(name, 1) for name in ("rho", *found.keys() & {"probA"})}
    if (n_classes := header["nr_class"]) < 2:
        raise ValueError(f"the header above has nr_class {n_classes}, and a classifier needs at least 2")
    per_pair = ("rho", "probA", "probB") if found.keys() & {"probA", "probB"} else ("rho",)
    header |= {name: field(name, Scheme(n_classes).n_machines) for name in per_pair}
    header |= {name: field(name, n_classes) for name in ("label", "nr_sv")}
    if len(set(header["label"])) < n_classes:
        raise ValueError("the header above repeats a label")
    if header["nr_sv"].min() < 0 or header["nr_sv"].sum() != header["total_sv"]:
        raise ValueError("in the header above, nr_sv does not add up to total_sv")
    return header
