"""The feed-forward network."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.activations import Activation, activate, first_matrices, fused
from tilewave.layers.config import Config
from tilewave.layers.linear import Linear
from tilewave.layers.norm import Input


@dataclass(frozen=True)
class Mlp:
    gate_up: Linear
    gate: Activation
    down: Linear

    @classmethod
    def load(cls, weights: WeightLoader, config: Config, size: int | None = None) -> Self:
        inner, outer = size or weights.checkpoint.size("intermediate_size"), config.hidden_size
        gate_up = Linear.load(
            weights, first_matrices(config.gate, inner, is_joined=weights.has("gate_up_proj.weight")), outer
        )
        return cls(gate_up, config.gate, Linear.load(weights, {"down_proj": outer}, inner))

    def __call__(self, x: Input, residual: Tensor | None = None) -> Tensor:
        inner = self.gate_up(x, gate=(gate := fused(self.gate)))
        return self.down(inner if gate else activate(inner, self.gate), residual=residual)
