"""Hyper-connections: a layer reads a weighted sum of several residual streams, and mixes them as it writes back."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.config import Config
from tilewave.layers.streams import stream_count
from tilewave.ops.norm import rms_norm
from tilewave.ops.sinkhorn import sinkhorn


class Writing(NamedTuple):
    streams: Tensor  # float32 [T, streams, hidden_size], from before the layer
    shares: Tensor  # [T, streams], of its output
    mixing: Tensor  # [T, old stream, new stream]

    def __call__(self, output: Tensor) -> Tensor:
        mixed = self.mixing.mT @ self.streams + self.shares[:, :, None] * output[:, None]
        return mixed.flatten(1).to(output.dtype)


@dataclass(frozen=True)
class HyperConnection:
    """Its arithmetic is in float32, as it was trained."""

    count: int
    weight: Tensor  # for each stream's share of the input and of the output, and then for the mixing
    bias: Tensor
    norm_epsilon: float
    epsilon: float
    rounds: int

    @classmethod
    def load(cls, weights: WeightLoader, config: Config, *, writes: bool = True) -> Self:
        checkpoint, count = weights.checkpoint, stream_count(weights)
        sizes = [count, count, count * count] if writes else [count]
        weight = weights.tensor("fn", sum(sizes), count * config.hidden_size, dtype=torch.float32)
        scales = weights.tensor("scale", len(sizes), dtype=torch.float32)
        if not weight.is_meta:
            weight = torch.cat([rows * scale for rows, scale in zip(weight.split(sizes), scales, strict=True)])
        epsilon = checkpoint.factor("hc_eps", "hyper_connection.epsilon", default=1e-6)
        rounds = checkpoint.size("hc_sinkhorn_iters", "hyper_connection.sinkhorn_iterations", default=20, most=1000)
        return cls(
            count, weight, weights.tensor("base", sum(sizes), dtype=torch.float32), config.epsilon, epsilon, rounds
        )

    def read(self, streams: Tensor) -> tuple[Tensor, Writing]:
        """A layer's input, and what takes its output to the next streams."""
        mixed, by_stream, logits = self._collapse(streams)
        shares, mixing = logits.tensor_split([self.count], 1)
        mixing = sinkhorn(mixing.unflatten(1, (self.count, -1)), self.rounds, self.epsilon)
        return mixed, Writing(by_stream, 2 * shares.sigmoid(), mixing)

    def collapse(self, streams: Tensor) -> Tensor:
        return self._collapse(streams)[0]

    def _collapse(self, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        wide = streams.float()
        shares, others = (rms_norm(wide, None, self.norm_epsilon) @ self.weight.T + self.bias).tensor_split(
            [self.count], 1
        )
        by_stream = wide.unflatten(1, (self.count, -1))
        return ((shares.sigmoid() + self.epsilon)[:, None] @ by_stream)[:, 0].to(streams.dtype), by_stream, others
