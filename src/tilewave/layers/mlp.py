"""The gated feed-forward network."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.config import Config
from tilewave.layers.linear import Linear
from tilewave.layers.norm import Normed
from tilewave.ops.linear.problem import Gate


@dataclass(frozen=True)
class Mlp:
    gate_up: Linear
    gate: Gate
    down: Linear

    @classmethod
    def load(cls, weights: WeightLoader, config: Config, size: int | None = None) -> Self:
        inner, outer = size or weights.checkpoint.size("intermediate_size"), config.hidden_size
        gate_up = Linear.load(weights, {"gate_proj": inner, "up_proj": inner}, outer)
        return cls(gate_up, config.gate, Linear.load(weights, {"down_proj": outer}, inner))

    def __call__(self, x: Tensor | Normed, residual: Tensor | None = None) -> Tensor:
        return self.down(self.gate_up(x, gate=self.gate), residual=residual)
