"""Reads a GGUF file's metadata and its list of tensors.

The gguf package's reader builds an array for each token of the vocabulary, which takes many seconds, and trusts the
file's counts. Here every count is held against the bytes that remain.
"""

import struct
from collections import Counter
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tilewave.errors import ModelError
from tilewave.formats.table import FORMATS, Format

MAX_HEADER_BYTES = 2**27
MAX_ENTRIES = 2**16  # of metadata, and of tensors
MAX_STRINGS = 2**22
INTEGERS = Format("i32", 26, 1, 4)

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_BY_ID = {format.ggml_id: format for format in (*FORMATS.values(), INTEGERS)}


@dataclass(frozen=True)
class Entry:
    """Where a tensor lies."""

    path: Path
    start: int
    shape: list[int]  # slowest axis first
    format: Format

    @property
    def size(self) -> int:
        return self.format.nbytes(prod(self.shape))


def read(path: Path) -> tuple[dict[str, Any], dict[str, Entry]]:
    try:
        with path.open("rb") as file:
            return _Reader(path, file).header()
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from None


class _Reader:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file, self._size = path, file, path.stat().st_size
        self._at, self._strings = 0, 0

    def header(self) -> tuple[dict[str, Any], dict[str, Entry]]:
        if self._size < 4 or self._take(4) != b"GGUF":
            raise ModelError(f"{self._path} is not a GGUF file; for safetensors, give the folder with config.json")
        if (version := self._number("I")) not in (2, 3):
            found = "is big-endian" if version % 2**24 == 0 and version else f"has GGUF version {version}"
            raise ModelError(f"{self._path} {found}; tilewave reads little-endian versions 2 and 3")
        tensors, keys = (self._count(what, MAX_ENTRIES) for what in ("tensors", "metadata entries"))
        pairs = [(self._string(), self._value(self._number("I"))) for _ in range(keys)]
        listed = [self._tensor() for _ in range(tensors)]
        for what, names in (("key", [key for key, _ in pairs]), ("tensor", [name for name, *_ in listed])):
            if repeated := [name for name, count in Counter(names).items() if count > 1]:
                raise self._damaged(f"it has the {what} {repeated[0]!r:.80} twice")
        metadata = dict(pairs)
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise self._damaged(f"its alignment is {alignment!r:.40}")
        data = self._at + -self._at % alignment
        entries = {name: Entry(self._path, data + start, shape, format) for name, start, shape, format in listed}
        if (end := max((entry.start + entry.size for entry in entries.values()), default=0)) > self._size:
            raise ModelError(f"{self._path} is cut short: it has {self._size} bytes, and its tensors need {end}")
        end = data
        for name, entry in sorted(entries.items(), key=lambda item: item[1].start):
            if entry.start % alignment or entry.start < end:
                raise self._damaged(f"the tensor {name!r:.80} is misaligned, or overlaps another")
            end = entry.start + entry.size
        return metadata, entries

    def _tensor(self) -> tuple[str, int, list[int], Format]:
        name, axes = self._string(), self._number("I")
        if not 1 <= axes <= 4:
            raise self._damaged(f"the tensor {name!r:.80} claims {axes} axes")
        shape, kind, start = [self._number("Q") for _ in range(axes)][::-1], self._number("I"), self._number("Q")
        if kind not in _BY_ID:
            raise ModelError(
                f"the tensor {name!r:.80} in {self._path} has ggml type {kind}, which tilewave cannot read"
            )
        if not all(shape) or shape[-1] % _BY_ID[kind].block:
            raise self._damaged(f"the tensor {name!r:.80} has shape {shape}, which is no whole blocks")
        return name, start, shape, _BY_ID[kind]

    def _value(self, kind: int) -> Any:
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind == _STRING:
            return self._string()
        if kind == _ARRAY and (kind := self._number("I")) in _NUMBERS:
            dtype = np.dtype("<" + _NUMBERS[kind])
            return np.frombuffer(self._take(self._count("numbers", MAX_HEADER_BYTES) * dtype.itemsize), dtype)
        if kind != _STRING:
            raise self._damaged(f"a metadata value has type {kind}")
        self._strings += (count := self._count("strings", MAX_STRINGS - self._strings))
        return [self._string() for _ in range(count)]

    def _count(self, what: str, limit: int) -> int:
        if (count := self._number("Q")) > limit:
            raise self._damaged(f"it claims {count} {what}, and the limit is {limit}")
        return count

    def _string(self) -> str:
        return self._take(self._count("bytes of text", MAX_HEADER_BYTES)).decode(errors="replace")

    def _number(self, code: str) -> Any:
        return struct.unpack("<" + code, self._take(struct.calcsize(code)))[0]

    def _take(self, count: int) -> bytes:
        self._at += count
        if self._at > self._size:
            raise ModelError(f"{self._path} is cut short: it ends within its header, at {self._size} bytes")
        if self._at > MAX_HEADER_BYTES:
            raise self._damaged(f"its header is longer than the limit of {MAX_HEADER_BYTES} bytes")
        return self._file.read(count)

    def _damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self._path} is damaged: {cause}")
