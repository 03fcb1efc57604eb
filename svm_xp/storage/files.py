"""Write files whole or not at all, and read text as editors save it."""

import bz2
import gzip
import lzma
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

FilePath = str | os.PathLike[str]
PathOrFile = FilePath | IO[bytes]
DECOMPRESSORS: dict[str, Any] = {".bz2": bz2.open, ".gz": gzip.open, ".xz": lzma.open}


@contextmanager
def replacing(path: FilePath) -> Iterator[IO[bytes]]:
    """Write beside `path`, then rename: whatever goes wrong, the old file or the new one is whole."""
    if os.path.exists(path) and not os.path.isfile(path):  # Renaming would destroy a pipe, or /dev/null.
        with open(path, "wb") as file:
            yield file
        return
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.touch(exist_ok=False)
    except OSError as error:  # The caller has never heard of the draft.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


class Lines:
    """The lines of a text file that are not blank. It remembers the last, for a message about it."""

    def __init__(self, file: IO[str]) -> None:
        self._numbered, self.number, self.text = enumerate(file, 1), 0, ""

    def __iter__(self) -> Iterator[str]:
        for number, text in self._numbered:
            if not text.isspace():
                self.number, self.text = number, text
                yield text


@contextmanager
def reading_lines(path: FilePath, expected: str) -> Iterator[Lines]:
    """An error in parsing is reported with its line, and with what was `expected` there."""
    with DECOMPRESSORS.get(Path(path).suffix, open)(path, "rt", encoding="utf-8-sig") as file:
        lines = Lines(file)
        try:
            yield lines
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not ASCII or UTF-8 text ({error}). Save it again as UTF-8.") from error
        except (ValueError, OverflowError) as error:
            shown, reason = lines.text.strip()[:60], str(error)[:200].rstrip(".")
            place = f", line {lines.number} ({shown!r})" if lines.number else " is empty"
            raise ValueError(f"{path}{place}: {reason}. {expected}") from error
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise ValueError(f"{path} is truncated or damaged ({error}). Copy it again.") from error
