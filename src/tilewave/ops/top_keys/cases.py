"""Cases for `top_keys`. Inputs are small whole numbers, so every score is exact, and many are tied."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tilewave.ops.case import Random, Trial
from tilewave.ops.top_keys import top_keys
from tilewave.runtime.launch import ceil_div
from tilewave.runtime.tensor_spec import type_name

_PAGE_SIZE = 16
_CHECKED_QUERIES = 64


@dataclass(frozen=True)
class TopKeysCase:
    lengths: tuple[tuple[int, int], ...] = ((19, 23), (1, 700), (2, 3))  # each sequence's queries and tokens
    count: int = 4
    block_size: int = 4
    heads: int = 3
    size: int = 32
    dtype: torch.dtype = torch.float16
    is_weighted: bool = False

    op = "top_keys"

    @property
    def name(self) -> str:
        lengths = "+".join(f"{queries} on {tokens}" for queries, tokens in self.lengths)
        heads = f"{self.heads}x{self.size}{',weighted' if self.is_weighted else ''}"
        return f"{type_name(self.dtype)},{lengths},{self.count} blocks of {self.block_size},{heads}"

    @property
    def operations(self) -> int:
        return 2 * sum(queries * tokens for queries, tokens in self.lengths) * self.heads * self.size // self.block_size

    @property
    def bytes_moved(self) -> int:
        return sum(tokens for _, tokens in self.lengths) * self.size * self.dtype.itemsize // self.block_size

    def build(self, device: torch.device) -> Trial:
        random, size = Random(device), self.block_size
        places = [(owner, at) for owner, (new, tokens) in enumerate(self.lengths) for at in range(tokens - new, tokens)]
        pages = len(self.lengths) * ceil_div(max(tokens for _, tokens in self.lengths), _PAGE_SIZE)
        table = torch.randperm(pages, generator=random.host).view(len(self.lengths), -1)
        shapes = (len(places), self.heads, self.size), (pages, _PAGE_SIZE // size, self.size)
        q, index = (random.normal(*shape, dtype=self.dtype).round() for shape in shapes)
        weights = random.normal(*q.shape[:2]).round() if self.is_weighted else None

        def error(out: Tensor) -> float:
            for row in range(0, len(places), max(len(places) // _CHECKED_QUERIES, 1)):
                (owner, at), complete = places[row], (places[row][1] + 1) // size
                keys = index.cpu()[table[owner]].flatten(0, 1)[:complete].double()
                factors = 1 if weights is None else weights[row, :, None].cpu()
                scores = ((q[row].cpu().double() @ keys.T).clamp(min=0) * factors).sum(0).tolist()
                best = sorted(sorted(range(complete), key=lambda block: -scores[block])[: self.count])
                tokens = [token for block in best for token in range(block * size, (block + 1) * size)]
                tokens += range(complete * size, at + 1)
                own = table[owner].tolist()
                want = [own[token // _PAGE_SIZE] * _PAGE_SIZE + token % _PAGE_SIZE for token in tokens]
                if out[row].tolist() != want + [-1] * ((self.count + 1) * size - 1 - len(want)):
                    return torch.inf
            return 0.0

        lists = (random.indices([place[side] for place in places]) for side in (0, 1))
        options = {"block_size": size, "weights": weights}
        return Trial(top_keys, (q, index, random.indices(table), *lists, self.count), options, error, 0.0)


def conformance() -> Iterator[TopKeysCase]:
    base = TopKeysCase()
    yield base
    yield replace(base, lengths=((2, 2100),), count=1500, block_size=1, heads=1, size=8, dtype=torch.float32)
    yield replace(base, lengths=((2, 300), (1, 16)), block_size=16, heads=4, size=128, dtype=torch.bfloat16)
    yield replace(base, lengths=((3, 4500), (2, 40)), count=30, block_size=1, is_weighted=True)
    yield replace(base, lengths=((0, 5),))
