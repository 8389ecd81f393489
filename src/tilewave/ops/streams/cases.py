"""Cases for `read_streams`."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tilewave.formats.qtensor import Stored, values_of
from tilewave.formats.random import random_blocks
from tilewave.ops.case import Random, Trial, nmse
from tilewave.ops.linear.cases import EPSILON, LIMITS
from tilewave.ops.streams import read_streams
from tilewave.runtime.tensor_spec import type_name


@dataclass(frozen=True)
class StreamsCase:
    down: tuple[tuple[str, int], ...]  # each weight's format and rows. No format is the activations' type
    up: str
    rank: int = 32
    streams: int = 4
    size: int = 256
    tokens: int = 2
    adds: bool = True
    dtype: torch.dtype = torch.bfloat16

    op = "read_streams"

    @property
    def name(self) -> str:
        formats = "+".join(format or "plain" for format, _ in self.down)
        shape = f"{self.tokens}x{self.streams}x{self.size},rank {self.rank}"
        return f"{type_name(self.dtype)},{shape},{formats},{self.up or 'plain'}{',adding' if self.adds else ''}"

    def build(self, device: torch.device) -> Trial:
        random, shape = Random(device), (self.tokens, self.streams, self.size)

        def weight(format: str, rows: int, columns: int) -> Stored:
            if format:
                return random_blocks((rows, columns), format, device)
            values = random.normal(rows, columns, dtype=self.dtype)
            return values if values.is_meta else values / columns**0.5

        streams, norm = random.normal(*shape, dtype=self.dtype), random.normal(*shape[1:], dtype=self.dtype)
        down = [weight(format, rows, self.streams * self.size) for format, rows in self.down]
        up = weight(self.up, self.streams * self.size, self.rank)
        added = {"output": random.normal(self.tokens, self.size, dtype=self.dtype), "shares": random.normal(*shape[:2])}

        def error(results: tuple[Tensor, Tensor, Tensor]) -> float:
            written, gains, second, *first = (
                values_of(one.to("cpu"), torch.float64) for one in (streams, norm, up, *down)
            )
            if self.adds:
                factors = 2 / (1 + (-added["shares"].cpu().double()).exp())
                written = written + factors[:, :, None] * added["output"].cpu()[:, None]
            normed = written * gains / (written.square().mean(2, keepdim=True) + EPSILON).sqrt()
            sums = normed.flatten(1) @ torch.cat(first).T
            low = sums[:, : self.rank] / (1 + (-sums[:, : self.rank]).exp())
            mixed = (normed / (1 + (-low @ second.T).exp().view(shape))).sum(1)
            return max(map(nmse, results, (written, mixed, sums[:, self.rank :])))

        arguments = streams, norm, EPSILON, down, up
        return Trial(read_streams, arguments, added if self.adds else {}, error, LIMITS[self.dtype])


def conformance() -> Iterator[StreamsCase]:
    yield StreamsCase((("q4_K", 36),), "q5_0")
    yield StreamsCase((("q8_0", 96), ("", 4)), "q4_0", rank=96, size=96, tokens=1, dtype=torch.float16)
    yield StreamsCase((("", 10),), "", rank=10, streams=3, size=20, adds=False, dtype=torch.float32)
