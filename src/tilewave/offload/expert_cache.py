"""Recently used experts, in a GPU's memory. The GPU itself finds the misses and copies them in."""

from collections.abc import Sequence
from contextlib import suppress
from math import ceil, gcd

import torch
from torch import Tensor

from tilewave.engine.kv_cache.buffers import MappedBuffer
from tilewave.layers.experts import Experts
from tilewave.offload.modules import Packing
from tilewave.offload.placement import expert_count
from tilewave.ops.assign import assign
from tilewave.ops.assign.problem import Assignment
from tilewave.ops.fetch import fetch
from tilewave.runtime import virtual_memory
from tilewave.runtime.tensor_spec import VECTOR_BYTES
from tilewave.runtime.transfers import upload


class ExpertCache:
    """One layer's."""

    def __init__(
        self, whole: Packing[Experts], source: Tensor, block: Tensor, start: int, *, keeps: bool, lent: int = 0
    ) -> None:
        """`source` has all the experts, as the GPU sees the host's memory. A slot is a row of `block`, from `start` on.

        Unless it `keeps` them, layers share the slots, and each step finds them empty. A prompt overwrites the first
        `lent` slots.
        """
        count, one, device = expert_count(whole.module), Packing(whole.module, 1), block.device
        self._source, self._block, self._slots, self.keeps = source, block.view(-1), len(block), keeps
        self.experts = one.over(block[:, start:])
        self.counts = torch.zeros(2, dtype=torch.int64, device=device)  # of the hits, and of all choices
        # An empty slot is held by an expert beyond the last, which no token chooses.
        holders = [*[-1] * count, *range(lent if keeps else len(block))]
        self._table = torch.tensor([holders, [0] * len(holders)], dtype=torch.int32, device=device)
        self._every = torch.arange(count, dtype=torch.int32, device=device)
        self._lent = lent
        self._alignment = gcd(VECTOR_BYTES, *whole.row_sizes)

        def planes(*columns: list[int]) -> Tensor:
            return (
                (torch.tensor([*columns, whole.row_sizes], device="cpu").T // self._alignment).contiguous().to(device)
            )

        in_stack = whole.starts, whole.row_sizes
        in_slots = [start + offset for offset in one.starts], [block.shape[1]] * len(one.starts)
        self._inward, self._outward = planes(*in_stack, *in_slots), planes(*in_slots, *in_stack)
        self._past = planes(*in_stack, *in_stack)

    def assign(self, experts: Tensor, share: float) -> Assignment:
        """The bus has that `share` of the rate that it and the CPU have together."""
        most = min(ceil(share * (experts.numel() + 1)), self._slots)
        return assign(experts, self._table if self.keeps else self._table.clone(), self.counts, share, most)

    def fetch(self, experts: Tensor, slots: Tensor) -> None:
        fetch(self._source, self._block, self._inward, experts, slots, self._alignment)

    def fetch_again(self) -> None:
        slots = self._table[0, : len(self._every)]
        self.fetch(torch.where(slots < 0, -1, self._every), slots)

    def vacate(self) -> None:
        """The lent slots are empty from here on, and so are the first that later misses take."""
        if self._lent:
            self._table[0].masked_fill_(self._table[0] < self._lent, -1)
            self._table[0, -self._lent :] = self._every[: self._lent]

    def copy_all(self, target: Tensor) -> None:
        """For a prompt. Only those that it lacks cross the bus."""
        self.vacate()
        slots = self._table[0, : len(self._every)]
        fetch(self._block, target, self._outward, slots, self._every, self._alignment)
        fetch(self._source, target, self._past, torch.where(slots < 0, self._every, -1), self._every, self._alignment)

    def use_slots(self, before: int, count: int) -> None:
        """New slots get the experts that were evicted last."""
        slots, last_used = self._table[:, : len(self._every)]
        if count <= before:
            slots.masked_fill_(slots >= count, -1)
            return
        experts = torch.where(slots < 0, last_used, -1).topk(count - before).indices
        new = upload(range(before, count), torch.int32, slots.device)
        slots[experts] = new
        self.fetch(experts.int(), new)


class ExpertCaches:
    """Every layer's. A row of one tensor has a slot of each, so that all shrink together when its end is unmapped."""

    def __init__(
        self, layers: Sequence[tuple[Packing[Experts], Tensor]], slots: int, lent: int, *, is_elastic: bool
    ) -> None:
        """`layers` has each one's packing and source. The first `lent` rows also serve as a prompt's buffers."""
        sizes, device = [Packing(whole.module, 1).size for whole, _ in layers], layers[0][1].device
        self._slot_bytes, self._slots, self._least = sum(sizes), lent, max(lent, 1)
        self._capacity = min(expert_count(whole.module) for whole, _ in layers) if is_elastic else slots
        empty = torch.empty(0, self._slot_bytes, dtype=torch.uint8, device=device)
        self._mapped = (
            MappedBuffer(empty, self._capacity) if is_elastic and virtual_memory.granularity(device) else None
        )
        block = self._mapped.tensor if self._mapped else empty.new_zeros(self._capacity, self._slot_bytes)
        self.layers = [
            ExpertCache(*layer, block, sum(sizes[:i]), keeps=True, lent=lent) for i, layer in enumerate(layers)
        ]
        self.lent = block[:lent].view(-1)
        if self._mapped and lent:
            self._mapped.resize(lent)
        self._use_slots(min(slots, self._capacity))

    @property
    def nbytes(self) -> int:
        """Beyond the slots that each layer always has."""
        return (self._slots - self._least) * self._slot_bytes

    @property
    def mapped_bytes(self) -> int:
        return self._slots * self._slot_bytes if self._mapped else 0

    def resize(self, nbytes: int) -> None:
        with suppress(MemoryError):  # then it stays smaller
            self._use_slots(min(max(nbytes, 0) // self._slot_bytes + self._least, self._capacity))

    @torch.inference_mode()
    def _use_slots(self, count: int) -> None:
        before = self._slots
        try:
            for slots in range(before + 1, count + 1) if count > before else [count]:  # each can then go back alone
                if self._mapped:
                    self._mapped.resize(slots)
                self._slots = slots
        finally:
            for layer in self.layers if self._slots != before else ():
                layer.use_slots(before, self._slots)
