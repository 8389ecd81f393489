"""Reads text as terminals, CI systems and Windows save it, and writes files whole or not at all."""

import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

from tilewave.errors import InvalidValueError

MAX_LINE = 2**20  # characters; a longer line arrives in pieces

_COLOUR = re.compile(r"(?:\x1b|\^\[|␛)\[[0-9;?]*[A-Za-z]")
_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ")


def _encoding(start: bytes) -> str:
    from requests.utils import guess_json_utf  # which takes a tenth of a second

    return guess_json_utf(start) or "utf-8"


def lines(path: Path) -> Iterator[str]:
    """The lines of a file, or of standard input for "-", without colours or line ends. Memory stays bounded."""
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as stream:
            buffered = io.BufferedReader(stream)  # type: ignore[type-var]
            start = buffered.peek(4)[:4]
            if start.startswith(_ARCHIVES):
                raise InvalidValueError(f"{path} is compressed; unpack it first")
            text = io.TextIOWrapper(buffered, _encoding(start), errors="replace")
            while line := text.readline(MAX_LINE):
                yield _COLOUR.sub("", line).rstrip("\n").lstrip("\ufeff").replace("\xa0", " ")
    except OSError as error:
        raise InvalidValueError(f"{path} cannot be read: {error.strerror}") from None


def read(path: Path, limit: int) -> str:
    """The whole text, if it has no more than `limit` characters."""
    text = io.StringIO()
    for line in lines(path):
        text.write(line + "\n")
        if text.tell() > limit:
            raise InvalidValueError(f"{path} is longer than the limit of {limit} characters")
    return text.getvalue()


def read_exactly(path: Path, limit: int) -> str:
    """For a file whose every character counts, such as one that holds paths. `limit` is in bytes."""
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as stream:
            raw = stream.read(limit + 1)
        if len(raw) > limit:
            raise InvalidValueError(f"{path} is longer than the limit of {limit} bytes")
        return raw.decode(_encoding(raw))
    except OSError as error:
        raise InvalidValueError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InvalidValueError(f"{path} is not Unicode at byte {error.start}; save it as UTF-8") from None


def read_text(path: Path, limit: int) -> str:
    """As `read_exactly`, but the same whatever line ends the file was saved with."""
    return re.sub("\r\n?", "\n", read_exactly(path, limit))


def write(path: Path, text: str) -> None:
    """Replace a file in one step, so that an interruption leaves the old one."""
    home = path.resolve()
    draft = home.with_name(f".{home.name}.{os.getpid()}")
    try:
        if path.exists() and not path.is_file():
            raise InvalidValueError(f"{path} cannot be written: it is not a regular file")
        with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(home)
    except OSError as error:
        raise InvalidValueError(f"{path} cannot be written: {error.strerror}") from None
    finally:
        if draft.exists():
            draft.unlink()
