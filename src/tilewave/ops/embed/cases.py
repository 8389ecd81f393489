"""Cases for `embed`."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tilewave.formats.qtensor import values_of
from tilewave.formats.random import random_blocks
from tilewave.ops.case import Random, Trial, nmse
from tilewave.ops.embed import embed


@dataclass(frozen=True)
class EmbedCase:
    format: str  # "f16" for a plain table
    size: int = 1280

    op = "embed"

    @property
    def name(self) -> str:
        return f"{self.format},size={self.size}"

    def build(self, device: torch.device) -> Trial:
        random, shape = Random(device), (9, self.size)
        plain = self.format == "f16"
        table = random.normal(*shape, dtype=torch.float16) if plain else random_blocks(shape, self.format, device)

        def error(out: Tensor) -> float:
            return nmse(out, values_of(table.to("cpu"), torch.float64)[[8, 0, 3, 3, 8]])

        return Trial(embed, (table, random.indices([8, -1, 3, 3, 20]), torch.float16), {}, error, 1e-7)


def conformance() -> Iterator[EmbedCase]:
    yield from map(EmbedCase, ("f16", "q4_K", "q6_K"))
