"""How the loops are compiled and cached, and access to a float's bits."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.extending import intrinsic

from svm_xp.backends.numba.disk_cache import DiskCache
from svm_xp.backends.portable import smo_rules

# Fused multiply-add is the only liberty taken here, so infinities and NaN keep their meaning.
OPTIONS: dict[str, Any] = {"nogil": True, "fastmath": {"contract"}, "error_model": "numpy"}

# Numba's cache notices a change to a loop's own file only.
_FILES = Path(smo_rules.__file__), *sorted(Path(__file__).parent.glob("*.py"))
_SHARED_SOURCE = zlib.crc32(b"".join(file.read_bytes() for file in _FILES))


def loop(function: Callable[..., Any]) -> Any:
    """Compile an entry point on first use, and keep the result on disk."""
    function.__qualname__ += f"_{_SHARED_SOURCE:x}"
    compiled = numba.njit(**OPTIONS)(function)
    with suppress(RuntimeError):  # No folder is writable, so each process compiles for itself.
        compiled._cache = DiskCache(function)
    return compiled


def helper(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function that loops call. It may not allocate, so arrays pass uncounted."""
    return numba.njit(**OPTIONS | options, _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)


def summing_helper(function: Callable[..., Any]) -> Any:
    """A helper that may add in any order, without which LLVM does not vectorise a sum."""
    return helper(function, fastmath={"contract", "reassoc"})


rules = smo_rules.bind(helper, min, max, helper(smo_rules.choose))


def _reinterpret(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))


@intrinsic
def bits_of(_: Any, value: Any) -> Any:
    """A float's bits as an integer of its width. Non-negative floats keep their order."""
    return types.Integer.from_bitwidth(value.bitwidth)(value), _reinterpret


@intrinsic
def float_of(_: Any, bits: Any) -> Any:
    return (types.float32 if bits.bitwidth == 32 else types.float64)(bits), _reinterpret


@intrinsic
def like(_: Any, value: Any, model: Any) -> Any:
    """`value` in the type of `model`. Numba widens arithmetic to 64 bits, which halves its speed."""

    def cast(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.cast(builder, arguments[0], value, signature.return_type)

    return model(value, model), cast
