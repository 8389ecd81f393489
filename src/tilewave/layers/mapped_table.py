"""A table that is too large to load. It stays in its mapped files, and the host reads the rows that a step names."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tilewave.formats.qtensor import QTensor, format_of, over_blocks, planes_of
from tilewave.ops.embed import embed
from tilewave.runtime.crossing import on_host
from tilewave.runtime.preference import Preference, preferring


class MappedTable:
    def __init__(self, shards: Sequence[QTensor], scale: float) -> None:
        """The shards are in ggml's blocks, of one format, and their rows follow one another."""
        self._shards = [planes_of(shard)["raw"] for shard in shards]
        self._starts = np.cumsum([0, *map(len, shards)])
        self._format, self._size, self._scale = format_of(shards[0]), shards[0].shape[1], scale

    def __call__(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        values = on_host(partial(self._gather, dtype), rows, (len(rows), self._size), dtype)
        return values if self._scale == 1 else values * self._scale

    def _gather(self, dtype: torch.dtype, named: Tensor) -> Tensor:
        """PyTorch's threads wait for the disk side by side, as NumPy's indexing would not."""
        rows, places = named.numpy().clip(0, self._starts[-1] - 1), np.arange(len(named))
        if len(self._shards) == 1:
            raw = self._shards[0].index_select(0, torch.from_numpy(rows))
        else:
            order = rows.argsort()
            parts = np.split(rows[order], np.searchsorted(rows, self._starts[1:-1], sorter=order))
            by_shard = zip(self._shards, self._starts, parts, strict=False)
            raw = torch.cat(
                [shard.index_select(0, torch.from_numpy(own - first)) for shard, first, own in by_shard if len(own)]
            )
            places[order] = np.arange(len(order))
        with preferring(Preference()):
            return embed(over_blocks(raw, self._format, (len(rows), self._size)), torch.from_numpy(places), dtype)
