"""Tile sizes of the portable kernel, for each family of chips.

Hopper's were timed on an H100. The others are the largest that `tilewave audit` finds to fit in shared memory with no
spills under every supported Triton; nothing has timed them.
"""

from dataclasses import dataclass, replace

from tilewave.ops.attention.problem import Attention
from tilewave.runtime.buffer import FP8
from tilewave.target import Family, Target


@dataclass(frozen=True)
class Tile:
    rows: int
    keys: int
    warps: int
    stages: int = 1
    chunk: int = 0  # sum Q.K over chunks of the head this wide; 0 keeps Q in registers
    values: int = 512  # the most output channels for one program
    resident: int = 2  # about how many programs a processor runs at once

    def __str__(self) -> str:
        chunk = f", head in chunks of {self.chunk}" if self.chunk else ""
        return f"{self.rows} rows x {self.keys} keys, {self.warps} warps, {self.stages} stages{chunk}"


HOPPER = {
    64: (Tile(16, 128, 4, 2, resident=4), Tile(128, 64, 4, 3)),
    128: (Tile(16, 64, 2, 2, resident=4), Tile(128, 64, 8, 3, resident=1)),
    256: (Tile(16, 32, 4, 2, resident=3), Tile(128, 32, 8, 2, resident=1)),
    576: (Tile(16, 32, 4, 2), Tile(64, 32, 8, 2, resident=1)),
}
SMALL = (Tile(16, 32, 4, chunk=32, values=128), Tile(64, 32, 8, chunk=32, values=128))


def choose(problem: Attention, target: Target) -> tuple[Tile, Tile]:
    """The tiles for decode and for prefill."""
    if problem.q.dtype.itemsize == 4:
        return SMALL
    size = max(problem.head_size, problem.value_size)
    return next(tiles for limit, tiles in HOPPER.items() if size <= limit)
