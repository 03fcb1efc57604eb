"""Nested plain data in one `.npz` file: a JSON header, and the arrays that it refers to."""

import inspect
import io
import json
import math
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from sklearn import model_selection

from svm_xp.storage.files import PathOrFile, replacing

HEADER = "svm_xp"
# `write` does not compress. A file that was compressed afterwards may take this much memory, given its size.
MAX_EXPANSION, SPARE_BYTES = 32, 2**24


class ModelFileError(ValueError):
    """A stored model that cannot be opened."""


def write(target: PathOrFile, state: dict[str, Any]) -> None:
    arrays: dict[str, Any] = {}
    header = json.dumps(_encode(state, "", arrays), allow_nan=False)
    arrays[HEADER] = np.frombuffer(header.encode(), np.uint8)
    if isinstance(target, str | os.PathLike):
        with replacing(target) as file:
            np.savez(file, **arrays)
    else:
        np.savez(copy := io.BytesIO(), **arrays)  # Writing a zip seeks backwards, which many streams cannot.
        _binary(target, "write").write(copy.getvalue())


def name_of(source: PathOrFile) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else str(getattr(source, "name", "The file"))


def _binary(file: Any, method: str) -> IO[bytes]:
    if isinstance(file, io.TextIOBase) or not hasattr(file, method):
        raise TypeError(
            f"path is a {type(file).__name__}. Give a path, or a binary file such as open(name, '{method[0]}b') or "
            "an io.BytesIO."
        )
    return file


def _rest_of(file: Any) -> IO[bytes]:
    """A copy, since a zip is read from its end, and a stream from a pipe or a network cannot seek."""
    if not (content := _binary(file, "read").read()):
        raise ModelFileError(f"{name_of(file)} is empty or at its end. After saving to it, call seek(0) first.")
    return io.BytesIO(content)


@contextmanager
def opened(source: PathOrFile) -> Iterator[tuple[Any, Callable[[str], Any]]]:
    """The header, not yet decoded, and a function that reads an array by its name."""
    path, is_path = name_of(source), isinstance(source, str | os.PathLike)
    with open(path, "rb") if is_path else _rest_of(source) as file:
        members = _Members(file, path) if b"PK\x03\x04".startswith(file.read(4)) else None  # A zip, or its stump.
        if members is None or f"{HEADER}.npy" not in members.zip.namelist():
            raise ModelFileError(
                f"{path} is not an svm_xp model, or is damaged. svm_xp.load reads the files that model.save writes."
            )
        with members.reporting_damage():
            header = json.loads(members.read(HEADER).tobytes())
        yield header, cache(members.read)


class _Members:
    """The arrays of an archive. None is read before it is asked for, or believed before its checksum has passed."""

    def __init__(self, file: IO[bytes], path: str) -> None:
        self.path = path
        self.bytes_left = SPARE_BYTES + MAX_EXPANSION * file.seek(0, os.SEEK_END)
        with self.reporting_damage():
            self.zip = zipfile.ZipFile(file)

    def read(self, name: str) -> Any:
        member = self.zip.getinfo(f"{name}.npy")
        self.bytes_left -= member.file_size
        with self.reporting_damage():
            if self.bytes_left < 0 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"{name} is compressed beyond what can be opened safely")
            with self.zip.open(member) as stream:
                while stream.read(2**20):  # zipfile compares the checksum at the end.
                    pass
                stream.seek(0)
                is_first_version = npy.read_magic(stream) == (1, 0)
                shape, _, dtype = (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(stream)
                if math.prod(shape) * max(1, dtype.itemsize) != member.file_size - stream.tell():
                    raise ValueError(f"{name} does not hold an array of shape {shape}")
                stream.seek(0)
                return npy.read_array(stream, allow_pickle=False)

    @contextmanager
    def reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except (ModelFileError, MemoryError):
            raise
        except Exception as error:  # Parsers raise errors of many kinds on damaged input.
            raise ModelFileError(f"{self.path} is truncated or damaged ({error}). Copy or save it again.") from error


def _encode(value: Any, where: str, arrays: dict[str, Any]) -> Any:
    """JSON for `value`. What JSON lacks becomes an object with one key, which starts with "$"."""

    def each(items: Any) -> list[Any]:
        return [_encode(item, f"{where}.{index}", arrays) for index, item in enumerate(items)]

    if isinstance(value, np.generic):
        return {"$scalar": _encode(np.asarray(value), where, arrays)}
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            return {"$objects" if value.dtype == object else "$strings": each(value.tolist())}
        arrays[where] = value
        return {"$array": where}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list):
        return each(value)
    if isinstance(value, tuple | range):
        return {"$tuple": each(value)}
    if isinstance(value, Mapping):
        if all(type(key) is str and key.isidentifier() for key in value):
            return {key: _encode(item, f"{where}.{key}".lstrip("."), arrays) for key, item in value.items()}
        return {"$dict": each(map(list, value.items()))}
    if isinstance(value, np.random.RandomState):
        return {"$random_state": each(value.get_state())}
    if _splitter_class(type(value).__name__) is type(value):
        settings = vars(value) | vars(value).get("cvargs", {})
        arguments = {name: settings[name] for name in inspect.signature(type(value)).parameters}
        return {"$splitter": each([type(value).__name__, arguments])}
    raise ValueError(
        f"{where.partition('.')[2]} is {value!r}, which cannot be saved: a model file holds only data, so that "
        "loading one never runs code. A callable, such as a kernel or a scorer, is code. Use pickle for this model."
    )


def decode(value: Any, read_array: Callable[[str], Any]) -> Any:
    if isinstance(value, list):
        return [decode(item, read_array) for item in value]
    if not isinstance(value, dict):
        return value
    match {key: decode(item, read_array) for key, item in value.items()}:
        case {"$array": name}:
            return read_array(name)
        case {"$scalar": array}:
            return array[()]
        case {"$objects": items}:
            return np.fromiter(items, object)
        case {"$strings": items}:
            return np.array(items, np.dtypes.StringDType())
        case {"$float": text}:
            return float(text)
        case {"$tuple": items}:
            return tuple(items)
        case {"$dict": items}:
            return dict(items)
        case {"$random_state": state}:
            generator = np.random.RandomState()
            generator.set_state(tuple(state))
            return generator
        case {"$splitter": [name, arguments]}:
            return _splitter_class(name)(**arguments)
        case plain:
            return plain


def _splitter_class(name: str) -> Any:
    found = vars(model_selection).get(name)
    return found if hasattr(found, "get_n_splits") else None
