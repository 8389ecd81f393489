"""A bounded folder of files that hold blocks of KV caches. Several models and processes may share it.

A file is one line of JSON, and then the blocks. Its name is a hash of its owner's identity, and the SHA-256 of all its
bytes, so a file that is damaged or belongs to another model never passes for a good one.
"""

import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from tilewave.errors import InvalidValueError

FORMAT = {"format": "tilewave-prompt-cache", "version": 1}
DEFAULT_BYTES = 2**35

_MOST_FILES = 2**14
_MOST_HEADER_BYTES = 2**20
_LEFT_FREE = 2**30  # of the disk, for other programs
_OURS = re.compile(r"[0-9a-f]{32}-(?:[0-9a-f]{64}\.blocks|\w+\.part)")


class BlockFile(NamedTuple):
    name: str
    pool: str
    block_hashes: Sequence[bytes]


def private_folder(parent: str | os.PathLike[str]) -> Path:
    """The files have a folder of their own, so that the one which a user names keeps its mode and its contents."""
    folder = Path(os.path.expanduser(parent), "tilewave-prompts")  # noqa: PTH111 (pathlib raises for no such user)
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if os.name == "posix" and folder.lstat().st_uid != os.getuid():
            raise InvalidValueError(f"{folder} belongs to another user; choose another cache_dir (--cache-dir)")
        folder.chmod(0o700)
    except OSError as error:
        raise InvalidValueError(f"the folder {folder} for prompts cannot be made: {error.strerror}") from None
    return folder


class BlockFiles:
    """One model's files. The least recently used of any model are deleted to make room."""

    def __init__(self, folder: Path, most_bytes: int, identity: str) -> None:
        self.folder = folder
        self.most_bytes = most_bytes
        self._owner = sha256(f"{FORMAT} {identity}".encode()).hexdigest()[:32]
        self._make_room(0)

    def __iter__(self) -> Iterator[BlockFile]:
        """By their headers alone."""
        for path in self.folder.glob(f"{self._owner}-*.blocks"):
            try:
                with path.open("rb") as file:
                    header = json.loads(file.readline(_MOST_HEADER_BYTES))
                yield BlockFile(path.name, str(header["pool"]), tuple(map(bytes.fromhex, header["blocks"])))
            except (OSError, ValueError, LookupError, TypeError, RecursionError):
                self._delete(path.name)

    def read(self, file: BlockFile, size: int) -> bytearray | None:
        """Its blocks, which have `size` bytes. None if it is damaged or gone."""
        header, blocks = self._header(file.pool, file.block_hashes), bytearray(size)
        with suppress(OSError), (self.folder / file.name).open("rb") as stream:
            stream.seek(len(header))
            stream.readinto(blocks)
        if self._name(header, blocks) == file.name:
            return blocks
        self._delete(file.name)
        return None

    def write(self, pool: str, block_hashes: Sequence[bytes], blocks: memoryview) -> BlockFile:
        header = self._header(pool, block_hashes)
        name = self._name(header, blocks)
        self.folder.mkdir(0o700, parents=True, exist_ok=True)  # a user may have deleted it
        if not self._make_room(len(header) + blocks.nbytes):
            raise OSError("the disk or cache_dir_size leaves no room")
        handle, partial = tempfile.mkstemp(".part", f"{self._owner}-", self.folder)  # which only its owner can read
        try:
            with os.fdopen(handle, "wb") as stream:
                stream.writelines([header, blocks])
            Path(partial).replace(self.folder / name)
        finally:
            self._delete(Path(partial).name)
        self.touch(name)
        return BlockFile(name, pool, block_hashes)

    def touch(self, name: str) -> bool:
        """Mark a file as used, and return whether it is still there."""
        with suppress(OSError):
            os.utime(self.folder / name, ns=(time.time_ns(),) * 2)
            return True
        return False

    def _header(self, pool: str, block_hashes: Sequence[bytes]) -> bytes:
        members = FORMAT | {"owner": self._owner, "pool": pool, "blocks": [key.hex() for key in block_hashes]}
        return f"{json.dumps(members)}\n".encode()

    def _name(self, header: bytes, blocks: bytearray | memoryview) -> str:
        digest = sha256(header)
        digest.update(blocks)
        return f"{self._owner}-{digest.hexdigest()}.blocks"

    def _make_room(self, size: int) -> bool:
        """What a killed process has left half written counts too, and ages like the rest."""
        files = []
        for entry in os.scandir(self.folder):
            with suppress(OSError):  # another process has just deleted it
                if _OURS.fullmatch(entry.name):
                    files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.name))
        used = sum(file[1] for file in files)
        most = (
            min(self.most_bytes, used + shutil.disk_usage(self.folder).free - _LEFT_FREE) if size else self.most_bytes
        )
        if size > most:
            return False
        files.sort(reverse=True)
        while used + size > most or len(files) >= _MOST_FILES:
            _, freed, name = files.pop()
            self._delete(name)
            used -= freed
        return True

    def _delete(self, name: str) -> None:
        with suppress(OSError):
            (self.folder / name).unlink()
