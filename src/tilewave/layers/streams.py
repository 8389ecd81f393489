"""Several residual streams side by side, as [T, streams x hidden_size], and the gates between them and a layer."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tilewave.checkpoints.weights import WeightLoader
from tilewave.formats.qtensor import QTensor, format_of
from tilewave.layers.config import Config
from tilewave.layers.linear import Linear
from tilewave.layers.norm import RmsNorm
from tilewave.ops.norm import rms_norm, times_sigmoid
from tilewave.ops.streams import read_streams
from tilewave.ops.streams.problem import MAX_RANK, MAX_SIZE, MAX_STREAMS

_FEW_TOKENS = 4  # up to these, launches take longer than reading the gates' weights for each token


def stream_count(weights: WeightLoader) -> int:
    return weights.checkpoint.size("hc_count", "hc_mult", "hyper_connection.count", default=4, most=MAX_STREAMS)


def load_stream_norm(weights: WeightLoader, config: Config, gain: float = 1.0) -> RmsNorm:
    """For [T, streams, hidden_size], with weights of its own for each stream."""
    count = stream_count(weights)
    weight = RmsNorm.load(weights, config, count * config.hidden_size).weight.view(count, -1)
    return RmsNorm(weight if weight.is_meta else weight * gain, config.epsilon)


class Output(NamedTuple):
    """Of a layer, and yet to be added to the streams."""

    values: Tensor
    shares: Tensor  # [T, streams]


@dataclass(frozen=True)
class StreamGates:
    rank: int
    norm: RmsNorm  # which also divides by the count of streams, so that sums over them are means
    down: Linear  # to the low rank, and then to each stream's share of the layer's output
    up: Linear
    twos: Tensor
    is_fusable: bool

    @classmethod
    def load(cls, weights: WeightLoader, config: Config, *, writes: bool = True) -> Self:
        count, size = stream_count(weights), config.hidden_size
        rank = weights.checkpoint.size("hc_lowrank", "hyper_connection.low_rank", default=320)
        parts = {"input_mix_weight_down": rank} | ({"block_inject_weight": count} if writes else {})
        if weights.has("down_inject.weight"):
            parts = {"down_inject": sum(parts.values())}
        norm = load_stream_norm(weights / "hc_norm", config, 1 / count)
        down = Linear.load(weights, parts, count * size)
        up = Linear.load(weights, {"input_mix_weight_up": count * size}, rank)
        is_bare = all(part is None for one in (down, up) for part in (one.bias, one.scales, one.order))
        is_split = any(isinstance(weight, QTensor) and size % format_of(weight).block for weight in down.weights)
        is_fusable = weights.layout != "file" and is_bare and not is_split and size <= MAX_SIZE and rank <= MAX_RANK
        return cls(
            rank, norm, down, up, torch.full([size], 2.0, dtype=weights.dtype, device=weights.device), is_fusable
        )

    def read(self, streams: Tensor, output: Output | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The streams with any `output` added, the next layer's input, and the shares of that layer's output."""
        shape, is_here = self.norm.weight.shape, isinstance(self.down, Linear) and isinstance(self.up, Linear)
        if self.is_fusable and is_here and len(streams) <= _FEW_TOKENS:
            weights = self.norm.weight, self.norm.epsilon, self.down.weights, self.up.weights[0]
            values, shares = output or (None, None)
            written, mixed, shares = read_streams(streams.unflatten(1, shape), *weights, output=values, shares=shares)
            return written.flatten(1), mixed, shares
        streams = self.write(streams, output) if output else streams
        normed = self.norm.apply(streams.unflatten(1, shape))
        low, shares = self.down(normed.flatten(1)).tensor_split([self.rank], 1)
        return streams, times_sigmoid(normed, self.up(times_sigmoid(low, low)).view(normed.shape)).sum(1), shares

    def write(self, streams: Tensor, output: Output) -> Tensor:
        by_stream = streams.unflatten(1, self.norm.weight.shape)
        values, shares = output.values[:, None].expand_as(by_stream), output.shares[:, :, None].expand_as(by_stream)
        return rms_norm(values, self.twos, None, gate=shares, gating="sigmoid", residual=by_stream).flatten(1)
