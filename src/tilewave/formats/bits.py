"""Fields of a few bits within blocks of bytes. Each can be read and written, so one description serves both ways."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Bits:
    """Numbers of `width` bits from byte `start` on. Each `run` bytes hold that many in their low bits, and so on up."""

    start: int
    width: int
    run: int = 1

    def read(self, blocks: Tensor, count: int) -> Tensor:
        """uint8 [blocks, bytes] -> uint8 [blocks, count]"""
        runs = self._bytes(blocks, count).unflatten(1, (count * self.width // 8 // self.run, 1, self.run))
        return ((runs >> self._shifts(blocks)) & (2**self.width - 1)).flatten(1)

    def write(self, blocks: Tensor, numbers: Tensor) -> None:
        count, layers = numbers.shape[1], 8 // self.width
        layered = (numbers & (2**self.width - 1)).unflatten(1, (count // layers // self.run, layers, self.run))
        self._bytes(blocks, count).copy_((layered << self._shifts(blocks)).sum(2, dtype=torch.uint8).flatten(1))

    def places(self, index: int) -> list[int]:
        """Where a number's bits lie in its block, lowest first."""
        runs, within = divmod(index, self.run * 8 // self.width)
        first = 8 * (self.start + runs * self.run + within % self.run) + within // self.run * self.width
        return list(range(first, first + self.width))

    def _bytes(self, blocks: Tensor, count: int) -> Tensor:
        return blocks[:, self.start : self.start + count * self.width // 8]

    def _shifts(self, like: Tensor) -> Tensor:
        return torch.arange(0, 8, self.width, dtype=torch.uint8, device=like.device)[:, None]


@dataclass(frozen=True)
class Joined:
    """Numbers whose low and high bits are stored apart, with `bias` added."""

    low: Bits
    high: Bits
    bias: int

    def read(self, blocks: Tensor, count: int) -> Tensor:
        return (self.low.read(blocks, count) | self.high.read(blocks, count) << self.low.width) - self.bias

    def write(self, blocks: Tensor, numbers: Tensor) -> None:
        self.low.write(blocks, numbers + self.bias)
        self.high.write(blocks, (numbers + self.bias) >> self.low.width)

    def places(self, index: int) -> list[int]:
        return self.low.places(index) + self.high.places(index)


@dataclass(frozen=True)
class SixBitPairs:
    """The eight (scale, offset) pairs of q4_K and q5_K in 12 bytes. The last four borrow the first four's top bits."""

    start: int

    def read(self, blocks: Tensor, count: int) -> Tensor:
        first, nibbles = blocks[:, self.start : self.start + 8], Bits(self.start + 8, 4, 4).read(blocks, 8)
        by_half = torch.stack([first & 63, nibbles | first >> 6 << 4], 1).unflatten(2, (2, 4))
        return by_half.transpose(2, 3).flatten(1)

    def write(self, blocks: Tensor, numbers: Tensor) -> None:
        first, last = numbers.unflatten(1, (2, 4, 2)).transpose(2, 3).flatten(2).unbind(1)
        blocks[:, self.start : self.start + 8] = first | last >> 4 << 6
        Bits(self.start + 8, 4, 4).write(blocks, last)

    def places(self, index: int) -> list[int]:
        group, side = divmod(index, 2)
        byte = Bits(self.start, 8).places(4 * side + group % 4)
        return byte[:6] if group < 4 else Bits(self.start + 8, 4, 4).places(4 * side + group % 4) + byte[6:]
