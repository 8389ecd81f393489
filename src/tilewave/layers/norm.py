"""RMS normalisation."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.config import Config
from tilewave.ops.norm import rms_norm


class Normed(NamedTuple):
    """A norm that is yet to be applied, by the kernel that takes `x` in."""

    x: Tensor
    weight: Tensor
    epsilon: float


Input = Tensor | Normed  # of a part of a layer


@dataclass(frozen=True)
class RmsNorm:
    weight: Tensor
    epsilon: float

    @classmethod
    def load(cls, weights: WeightLoader, config: Config, size: int | None = None) -> Self:
        size = size or config.hidden_size
        if config.norm_offset:
            weight = (weights.tensor("weight", size, dtype=torch.float32) + config.norm_offset).to(weights.dtype)
        else:
            weight = weights.vector({"weight": size})
        return cls(weight, config.epsilon)

    def __call__(self, x: Tensor) -> Normed:
        return Normed(x, self.weight, self.epsilon)

    def apply(self, x: Tensor, *, residual: Tensor | None = None, scale: Tensor | None = None) -> Tensor:
        """In a kernel of its own, for a result that goes into no single matmul."""
        return rms_norm(x, self.weight, self.epsilon, residual=residual, scale=scale)
