"""A layer's recently used experts, in a GPU's memory. The GPU itself finds the misses and copies them in."""

from math import ceil, gcd

import torch
from torch import Tensor

from tilewave.layers.experts import Experts
from tilewave.offload.modules import Packing
from tilewave.offload.placement import expert_count
from tilewave.ops.assign import assign
from tilewave.ops.assign.problem import Assignment
from tilewave.ops.fetch import fetch
from tilewave.runtime.tensor_spec import VECTOR_BYTES


class ExpertCache:
    def __init__(self, whole: Packing[Experts], source: Tensor, slots: int, block: Tensor, *, keeps: bool) -> None:
        """`source` has all the experts, as the GPU sees the host's memory, and `block` is for the cache.

        Unless it `keeps` them, layers share the block, and each step finds it empty.
        """
        count, packing, device = expert_count(whole.module), Packing(whole.module, slots), block.device
        self._source, self._block, self._slots, self.keeps = source, block, slots, keeps
        self.experts = packing.over(block)
        self.counts = torch.zeros(2, dtype=torch.int64, device=device)  # of the hits, and of all choices
        # At first the slots hold the first experts, or else ones beyond the last, which no token chooses.
        holders = [*range(slots), *[-1] * (count - slots)] if keeps else [*[-1] * count, *range(slots)]
        self._table = torch.tensor([holders, [0] * len(holders)], dtype=torch.int32, device=device)
        self._every = torch.arange(count, dtype=torch.int32, device=device)
        self._alignment = gcd(VECTOR_BYTES, *whole.row_sizes)

        def planes(source: Packing[Experts], target: Packing[Experts]) -> Tensor:
            listed = list(zip(source.starts, target.starts, whole.row_sizes, strict=True))
            return (torch.tensor(listed, device="cpu") // self._alignment).to(device)

        self._inward, self._outward, self._past = planes(whole, packing), planes(packing, whole), planes(whole, whole)
        if keeps:
            packing.fill(block, whole.over(source))

    def assign(self, experts: Tensor, share: float) -> Assignment:
        """That `share` of the misses is to cross the bus."""
        most = max(min(ceil(share * experts.numel()), self._slots), 1)
        return assign(experts, self._table if self.keeps else self._table.clone(), self.counts, share, most)

    def fetch(self, assigned: Assignment) -> None:
        fetch(self._source, self._block, self._inward, assigned.fetched, assigned.fetched_slots, self._alignment)

    def copy_all(self, target: Tensor) -> None:
        """For a prompt. Only those that it lacks cross the bus."""
        slots = self._table[0]
        fetch(self._block, target, self._outward, slots, self._every, self._alignment)
        fetch(self._source, target, self._past, torch.where(slots < 0, self._every, -1), self._every, self._alignment)
