"""A model's rotary embedding."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from tilewave.layers.batch import Batch
from tilewave.ops.attention.problem import MAX_TOKENS
from tilewave.ops.rope import Rope
from tilewave.ops.rope.config import STILL
from tilewave.ops.rope.problem import host_table, table_for
from tilewave.ops.rope.spec import frequency


class Rotary:
    """Dynamic scaling and LongRoPE change the frequencies with a sequence's length.

    As in transformers, a prompt's tokens turn by the prompt's length, and each later token by the length that it makes.
    """

    def __init__(self, at_length: Callable[[int], Rope]) -> None:
        self._at_length = at_length
        self.on_axes = at_length(1) if at_length(1).sections else None
        self.spec = replace(self.on_axes, mode="neox", sections=None) if self.on_axes else at_length(1)  # for text
        self.varies = at_length(MAX_TOKENS) != at_length(1)
        self._tables: dict[torch.device, Tensor] = {}

    def place(self, device: torch.device) -> None:
        """Take the frequencies to a layer's device, which a step under capture could not."""
        if device not in self._tables:
            table = host_table(self.spec).to(device)
            self._tables[table.device] = table

    def of(self, batch: Batch, block: int = 1) -> tuple[Tensor, Rope, Tensor]:
        """The positions, the spec and the table of frequencies. Tokens turn as the first of their `block` does."""
        positions, device = batch.rope_positions, batch.positions.device
        if batch.images and batch.images.axes:
            axes = batch.positions // block * block + batch.images.axes(block).to(device)
            if self.on_axes:
                return axes, self.on_axes, table_for(self.on_axes, axes)
            positions = axes[0]
        elif block > 1:
            if not (step := batch.schedules.setdefault((Rotary, block), {})):
                step["positions"] = positions - batch.positions % block
            positions = step["positions"]
        return (
            positions,
            self.spec,
            batch.rope_table if self.varies and batch.rope_table is not None else self._tables[device],
        )

    def of_token(self, position: int, prompt_length: int) -> Rope:
        return self._at_length(max(prompt_length, position + 1))


def of_last_channels(spec: Rope, size: int) -> Rotary:
    """The frequencies of `spec`, with no gain, for pairs of neighbours at the end of a head of that size."""
    divisors = [STILL] * ((size - spec.dims) // 2) + [1 / frequency(spec, pair) for pair in range(spec.dims // 2)]
    whole = Rope(size, mode="normal", base=1.0, freq_factors=divisors)
    return Rotary(lambda _: whole)
