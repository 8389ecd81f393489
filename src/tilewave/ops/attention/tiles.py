"""Tile sizes of the portable kernel, for each family of chips.

Hopper's were timed on an H100. The others are the largest that `tilewave audit` finds to fit in shared memory with no
spills under every supported Triton; nothing has timed them.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tilewave.ops.attention.problem import Attention
from tilewave.target import Target


@dataclass(frozen=True)
class Tile:
    rows: int
    keys: int
    warps: int
    stages: int = 1
    chunk: int = 0  # sum Q.K over chunks of the head this wide; 0 keeps Q in registers
    values: int = 512  # the most output channels for one program
    resident: int = 1  # about how many programs a processor runs at once

    def __str__(self) -> str:
        chunk = f", head in chunks of {self.chunk}" if self.chunk else ""
        return f"{self.rows} rows x {self.keys} keys, {self.warps} warps, {self.stages} stages{chunk}"


class Tiles(NamedTuple):
    decode: Tile
    prefill: Tile
    short_decode: Tile | None = None  # for a call so small that its time is mostly latency


def choose(problem: Attention, target: Target) -> Tiles:
    if problem.head_size == 64:
        return Tiles(Tile(16, 128, 4, 2, resident=4), Tile(128, 64, 8, 3), Tile(16, 128, 4, resident=2))
    return Tiles(Tile(16, 64, 2, 2, resident=4), Tile(128, 64, 8, 3), Tile(16, 128, 4, resident=2))
