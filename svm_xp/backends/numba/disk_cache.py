"""Numba's cache of compiled loops, made harmless: if it cannot be read or written, the loop is compiled."""

import pickle
import zlib
from contextlib import suppress
from typing import Any

from numba.core import caching, serialize


class _ChecksummedCode(caching.CompileResultCacheImpl):
    """Damaged machine code would crash the process, or compute something else."""

    def reduce(self, compiled: Any) -> tuple[int, bytes]:
        payload = serialize.dumps(super().reduce(compiled))
        return zlib.crc32(payload), payload

    def rebuild(self, context: Any, stored: tuple[int, bytes]) -> Any:
        checksum, payload = stored
        return super().rebuild(context, pickle.loads(payload)) if zlib.crc32(payload) == checksum else None


class DiskCache(caching.FunctionCache):
    _impl_class = _ChecksummedCode

    def load_overload(self, argument_types: Any, context: Any) -> Any:
        try:
            compiled = super().load_overload(argument_types, context)
        except Exception:  # Unpickling a damaged file can raise anything.
            with suppress(OSError):
                self.flush()
            return None
        # The index is written before the code. If the disk filled up in between, it points at another version.
        return compiled if compiled is not None and compiled.signature.args == tuple(argument_types) else None

    def save_overload(self, argument_types: Any, compiled: Any) -> None:
        with suppress(Exception):  # A full disk, or a damaged index that could not be replaced.
            super().save_overload(argument_types, compiled)
