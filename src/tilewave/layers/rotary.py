"""A model's rotary embedding."""

from collections.abc import Callable

import torch
from torch import Tensor

from tilewave.layers.batch import Batch
from tilewave.ops.attention.problem import MAX_TOKENS
from tilewave.ops.rope import Rope
from tilewave.ops.rope.config import STILL
from tilewave.ops.rope.problem import host_table
from tilewave.ops.rope.spec import frequency


class Rotary:
    """Dynamic scaling and LongRoPE change the frequencies with a sequence's length.

    As in transformers, a prompt's tokens turn by the prompt's length, and each later token by the length that it makes.
    """

    def __init__(self, at_length: Callable[[int], Rope]) -> None:
        self._at_length = at_length
        self.spec = at_length(1)
        self.varies = at_length(MAX_TOKENS) != self.spec
        self._tables: dict[torch.device, Tensor] = {}

    def place(self, device: torch.device) -> None:
        """Take the frequencies to a layer's device, which a step under capture could not."""
        if device not in self._tables:
            table = host_table(self.spec).to(device)
            self._tables[table.device] = table

    def table(self, batch: Batch) -> Tensor:
        if self.varies and batch.rope_table is not None:
            return batch.rope_table
        return self._tables[batch.positions.device]

    def of_token(self, position: int, prompt_length: int) -> Rope:
        return self._at_length(max(prompt_length, position + 1))


def of_last_channels(spec: Rope, size: int) -> Rotary:
    """The frequencies of `spec`, with no gain, for pairs of neighbours at the end of a head of that size."""
    divisors = [STILL] * ((size - spec.dims) // 2) + [1 / frequency(spec, pair) for pair in range(spec.dims // 2)]
    whole = Rope(size, mode="normal", base=1.0, freq_factors=divisors)
    return Rotary(lambda _: whole)
