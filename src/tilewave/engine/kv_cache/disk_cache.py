"""The prefix cache's last tier: blocks in files, which outlive the process."""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import torch

from tilewave.engine.kv_cache.block_files import BlockFile, BlockFiles
from tilewave.engine.kv_cache.memory import CacheMemory, Pool
from tilewave.errors import FallbackWarning
from tilewave.runtime.memory import unless_it_runs_out
from tilewave.runtime.transfers import upload

_FILE_BYTES = 2**25
_FILE_BLOCKS = 2**12
_READERS = 8  # since one thread checks about a gigabyte a second


class DiskCache:
    def __init__(self, caches: CacheMemory, files: BlockFiles) -> None:
        self._caches = caches
        self._files = files
        self._file_of = {(file.pool, key): file for file in files for key in file.block_hashes}
        self._has_failed = False

    def file_blocks(self, pool: Pool) -> int:
        size = min(_FILE_BYTES, self._files.most_bytes // 8)
        return min(max(size // max(self._caches.block_bytes[pool], 1), 1), _FILE_BLOCKS)

    def has(self, pool: Pool, block_hash: bytes) -> bool:
        return (pool, block_hash) in self._file_of

    def save(self, pool: Pool, blocks: Mapping[bytes, int]) -> None:
        """Write those that no file has yet, and mark the files of the others as used."""
        for file in {id(file): file for key in blocks if (file := self._file_of.get((pool, key)))}.values():
            if not self._files.touch(file.name):
                self._forget(file)
        if new := {key: block for key, block in blocks.items() if not self.has(pool, key)}:
            with unless_it_runs_out():
                self._write(pool, new)

    def load(self, pool: Pool, blocks: Mapping[bytes, int]) -> bool:
        """Returns whether all have arrived. A file that is damaged or gone is forgotten."""
        by_name = defaultdict[str, dict[bytes, int]](dict)
        for block_hash, block in blocks.items():
            by_name[self._file_of[pool, block_hash].name][block_hash] = block
        wanted = [(self._file_of[pool, next(iter(part))], part) for part in by_name.values()]
        size, arrived = self._caches.block_bytes[pool], 0
        with unless_it_runs_out(), ThreadPoolExecutor(_READERS, "tilewave-cache") as readers:
            for first in range(0, len(wanted), _READERS):
                group = wanted[first : first + _READERS]
                contents = [readers.submit(self._files.read, file, size * len(file.block_hashes)) for file, _ in group]
                for (file, part), content in zip(group, contents, strict=True):
                    if (raw := content.result()) is None:
                        self._forget(file)
                        continue
                    if raw:
                        self._copy_in(pool, file, raw, part)
                    arrived += 1
        return arrived == len(wanted)

    def _write(self, pool: Pool, blocks: Mapping[bytes, int]) -> None:
        has_bytes = self._caches.block_bytes[pool] > 0
        raw = self._caches.read(pool, list(blocks.values())).cpu().numpy().data if has_bytes else memoryview(b"")
        try:
            file = self._files.write(pool, tuple(blocks), raw)
        except OSError as error:
            if not self._has_failed:
                message = f"prompts are not saved in {self._files.folder}: {error.strerror or error}"
                warnings.warn(message, FallbackWarning, stacklevel=1)
            self._has_failed = True
        else:
            self._file_of |= {(pool, block_hash): file for block_hash in blocks}

    def _copy_in(self, pool: Pool, file: BlockFile, raw: bytearray, blocks: Mapping[bytes, int]) -> None:
        device, row_of = self._caches.device, {key: row for row, key in enumerate(file.block_hashes)}
        rows = torch.frombuffer(raw, dtype=torch.int32).view(len(file.block_hashes), -1).to(device)
        rows = rows.index_select(0, upload([row_of[key] for key in blocks], torch.int64, device))
        self._caches.write(pool, list(blocks.values()), rows)

    def _forget(self, file: BlockFile) -> None:
        for key in ((file.pool, block_hash) for block_hash in file.block_hashes):
            if self._file_of.get(key) is file:
                del self._file_of[key]
