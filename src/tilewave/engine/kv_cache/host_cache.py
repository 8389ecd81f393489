"""The prefix cache's second tier: blocks that have left the GPU, in a bounded amount of pinned host memory."""

from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tilewave.engine.kv_cache.memory import CacheMemory, Pool
from tilewave.runtime.launch import power_of_two
from tilewave.runtime.memory import unless_it_runs_out
from tilewave.runtime.transfers import download, upload

_BUNDLE_BYTES = 2**25
_PIECE_WORDS = 2**21  # PyTorch rounds pinned memory up to a power of two, so a bundle is cut into such pieces


@dataclass(eq=False)
class _Bundle:
    """Blocks that were copied together. Each copy has launches for every layer, which are too many for one page."""

    pool: Pool
    block_hashes: list[bytes]
    pieces: list[Tensor]

    @property
    def nbytes(self) -> int:
        return sum(power_of_two(piece.nbytes) for piece in self.pieces)


class Saved(NamedTuple):
    """It keeps a block's contents, even if the tier drops them."""

    bundle: _Bundle
    row: int


class HostCache:
    """Copies are queued on the steps' stream, so they are ordered with them, and the host does not wait."""

    def __init__(self, caches: CacheMemory, size: int) -> None:
        self._caches = caches
        self._size = size
        self._bundles: OrderedDict[_Bundle, None] = OrderedDict()  # the least recently used first
        self._saved: dict[tuple[Pool, bytes], Saved] = {}
        self.nbytes = 0

    def bundle_blocks(self, pool: Pool) -> int:
        return max(min(_BUNDLE_BYTES, self._size // 4) // self._caches.block_bytes[pool], 1)

    def find(self, pool: Pool, block_hash: bytes) -> Saved | None:
        return self._saved.get((pool, block_hash))

    def save(self, pool: Pool, blocks: Mapping[bytes, int]) -> None:
        """If there is no memory for the copy, they are not saved, and will be computed again."""
        if self._caches.block_bytes[pool] > self._size:
            return
        hashes, step = list(blocks), self.bundle_blocks(pool)
        for first in range(0, len(hashes), step):
            part = hashes[first : first + step]
            with unless_it_runs_out():
                rows = self._caches.read(pool, [blocks[block_hash] for block_hash in part])
                self._add(_Bundle(pool, part, [download(piece) for piece in rows.flatten().split(_PIECE_WORDS)]))

    def load(self, blocks: Mapping[int, Saved]) -> bool:
        """Returns whether there was memory for the copy."""
        by_bundle = defaultdict[_Bundle, dict[int, int]](dict)
        for block, (bundle, row) in blocks.items():
            by_bundle[bundle][block] = row
        with unless_it_runs_out():
            for bundle, rows in by_bundle.items():
                self._load(bundle, rows)
            return True
        return False

    def clear(self) -> None:
        self._bundles.clear()
        self._saved.clear()
        self.nbytes = 0

    def _add(self, bundle: _Bundle) -> None:
        self._bundles[bundle] = None
        self._saved |= {(bundle.pool, key): Saved(bundle, row) for row, key in enumerate(bundle.block_hashes)}
        self.nbytes += bundle.nbytes
        while self.nbytes > self._size:
            oldest = self._bundles.popitem(last=False)[0]
            self.nbytes -= oldest.nbytes
            for block_hash in oldest.block_hashes:
                del self._saved[oldest.pool, block_hash]

    def _load(self, bundle: _Bundle, rows: Mapping[int, int]) -> None:
        device = self._caches.device
        words = torch.empty(sum(map(len, bundle.pieces)), dtype=torch.int32, device=device)
        for part, piece in zip(words.split(_PIECE_WORDS), bundle.pieces, strict=True):
            part.copy_(piece, non_blocking=words.is_cuda)
        blocks = words.view(len(bundle.block_hashes), -1)
        if len(blocks) > 1:
            blocks = blocks.index_select(0, upload(list(rows.values()), torch.int64, device))
        self._caches.write(bundle.pool, list(rows), blocks)
        if bundle in self._bundles:
            self._bundles.move_to_end(bundle)
