"""An `embed` call, checked."""

from dataclasses import dataclass

import torch

from tilewave.runtime.dispatch import TensorSpecs
from tilewave.runtime.tensor_spec import INDICES, TensorSpec


@dataclass(frozen=True)
class Lookup:
    table: TensorSpec
    tokens: TensorSpec
    out: TensorSpec

    @property
    def results(self) -> list[TensorSpec]:
        return [self.out]


def check(buffers: TensorSpecs, dtype: torch.dtype) -> Lookup:
    table, tokens = buffers["table"], buffers["tokens"].expect(INDICES, "tokens")
    return Lookup(table, tokens, TensorSpec.new("out", (tokens.numel, table.shape[1]), dtype))
