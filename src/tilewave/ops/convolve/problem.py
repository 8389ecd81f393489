"""A `convolve` call, checked."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from tilewave.runtime.dispatch import TensorSpecs
from tilewave.runtime.sequences import SequencesSpec
from tilewave.runtime.tensor_spec import FLOATS, TensorSpec

MAX_WIDTH = 17
UNIT_EPSILON = 1e-6  # added to a head's squared length


class Settings(NamedTuple):
    silu: bool
    unit_heads: int
    head_size: int


@dataclass(frozen=True)
class Convolution:
    x: TensorSpec
    weight: TensorSpec
    bias: TensorSpec | None
    state: TensorSpec
    sequences: SequencesSpec
    settings: Settings
    out: TensorSpec

    @property
    def results(self) -> list[TensorSpec]:
        return [self.out]


def check(buffers: TensorSpecs, settings: Settings) -> Convolution:
    x = buffers["x"].expect(FLOATS, "batch", "tokens", "channels")
    weight = buffers["weight"].expect(FLOATS, "width", x.shape[2])
    state = buffers["state"].expect([torch.float32], "slots", weight.shape[0] - 1, x.shape[2])
    sequences = SequencesSpec.check(x, buffers)
    bias = buffers["bias"].expect(FLOATS, x.shape[2]) if "bias" in buffers else None
    return Convolution(x, weight, bias, state, sequences, settings, TensorSpec.new("out", x.shape, x.dtype))
