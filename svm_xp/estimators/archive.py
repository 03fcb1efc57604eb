"""Nested plain data in one `.npz` file: a JSON header, and the arrays that it refers to."""

import inspect
import json
import math
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import model_selection

HEADER = "svm_xp"


class ModelFileError(ValueError):
    """A stored model that cannot be opened."""


def write(path: str | os.PathLike[str], state: dict[str, Any]) -> None:
    """Write beside `path`, then rename: whatever goes wrong, the old file or the new one is whole."""
    arrays: dict[str, Any] = {}
    header = json.dumps(_encode(state, "", arrays), allow_nan=False)
    arrays[HEADER] = np.frombuffer(header.encode(), np.uint8)
    path = Path(path).resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            np.savez(file, allow_pickle=False, **arrays)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> tuple[Any, dict[str, Any]]:
    """The header, not yet decoded, and the arrays."""
    with open(path, "rb") as file:
        if b"PK\x03\x04".startswith(file.read(4)):  # Like a zip file, as far as it goes.
            file.seek(0)
            try:
                with np.load(file, allow_pickle=False) as stored:
                    if HEADER in stored:
                        return json.loads(stored[HEADER].tobytes()), dict(stored)
            except (
                zipfile.BadZipFile,
                zlib.error,
                EOFError,
                ValueError,
                OSError,
                RuntimeError,
                SyntaxError,
            ) as error:
                raise ModelFileError(f"{path} is truncated or damaged ({error}). Copy or save it again.") from error
    raise ModelFileError(f"{path} is not an svm_xp model. svm_xp.load reads the files that model.save writes.")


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


def decode(value: Any, arrays: dict[str, Any]) -> Any:
    if isinstance(value, list):
        return [decode(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    match {key: decode(item, arrays) for key, item in value.items()}:
        case {"$array": name}:
            return arrays[name]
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
