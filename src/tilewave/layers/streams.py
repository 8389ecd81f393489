"""Several residual streams side by side, as [T, streams x hidden_size], and the gates between them and a layer."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import silu

from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.config import Config
from tilewave.layers.linear import Linear
from tilewave.layers.norm import RmsNorm
from tilewave.ops.norm import times_sigmoid


def stream_count(weights: WeightLoader) -> int:
    return weights.checkpoint.size("hc_count", "hyper_connection.count", default=4, most=64)


def load_stream_norm(weights: WeightLoader, config: Config) -> RmsNorm:
    """For [T, streams, hidden_size], with weights of its own for each stream."""
    count = stream_count(weights)
    return RmsNorm(RmsNorm.load(weights, config, count * config.hidden_size).weight.view(count, -1), config.epsilon)


@dataclass(frozen=True)
class StreamGates:
    rank: int
    norm: RmsNorm
    down: Linear  # to the low rank, and then to each stream's share of the layer's output
    up: Linear

    @classmethod
    def load(cls, weights: WeightLoader, config: Config, *, writes: bool = True) -> Self:
        count, rank = (
            stream_count(weights),
            weights.checkpoint.size("hc_lowrank", "hyper_connection.low_rank", default=320),
        )
        parts = {"input_mix_weight_down": rank} | ({"block_inject_weight": count} if writes else {})
        if weights.has("down_inject.weight"):
            parts = {"down_inject": sum(parts.values())}
        norm, width = load_stream_norm(weights / "hc_norm", config), count * config.hidden_size
        return cls(
            rank, norm, Linear.load(weights, parts, width), Linear.load(weights, {"input_mix_weight_up": width}, rank)
        )

    def read(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's input, and the shares for `write`."""
        normed = self.norm.apply(streams.unflatten(1, self.norm.weight.shape))
        low, shares = (self.down(normed.flatten(1)) / normed.shape[1]).tensor_split([self.rank], 1)
        return times_sigmoid(normed, self.up(silu(low)).view(normed.shape)).mean(1), shares

    def write(self, streams: Tensor, output: Tensor, shares: Tensor) -> Tensor:
        by_stream = streams.unflatten(1, self.norm.weight.shape)
        return torch.addcmul(by_stream, shares.sigmoid()[:, :, None], output[:, None], value=2).flatten(1)
