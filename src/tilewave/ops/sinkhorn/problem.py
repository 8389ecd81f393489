"""A `sinkhorn` call, checked."""

from dataclasses import dataclass

import torch

from tilewave.runtime.dispatch import TensorSpecs
from tilewave.runtime.tensor_spec import TensorSpec


@dataclass(frozen=True)
class Balancing:
    logits: TensorSpec
    rounds: int
    epsilon: float
    out: TensorSpec

    @property
    def results(self) -> list[TensorSpec]:
        return [self.out]


def check(buffers: TensorSpecs, settings: tuple[int, float]) -> Balancing:
    logits = buffers["logits"].expect([torch.float32], "tokens", "size", buffers["logits"].shape[1])
    return Balancing(logits, settings[0], float(settings[1]), TensorSpec.new("out", logits.shape, torch.float32))
