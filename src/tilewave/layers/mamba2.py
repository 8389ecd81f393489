"""Mamba-2: a mixer that keeps a state of fixed size in place of keys and values."""

from dataclasses import dataclass
from functools import partial
from math import inf
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tilewave.checkpoints.checkpoint import Checkpoint
from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.batch import Batch
from tilewave.layers.cache import RecurrentState
from tilewave.layers.config import Config
from tilewave.layers.gated_delta import load_decay_rate, load_taps
from tilewave.layers.linear import Linear
from tilewave.layers.norm import Input
from tilewave.ops.convolve import convolve
from tilewave.ops.convolve.problem import MAX_WIDTH
from tilewave.ops.norm import rms_norm
from tilewave.ops.recurrent import layer_recurrence
from tilewave.ops.recurrent.problem import MAMBA2, MAX_HEAD_SIZE

GGUF_NAMES = {
    "ssm_in": "mamba.in_proj",
    "ssm_conv1d": "mamba.conv1d",
    "ssm_dt.bias": "mamba.dt_bias",
    "ssm_a": "mamba.decay_rate",
    "ssm_d": "mamba.D",
    "ssm_norm": "mamba.norm",
    "ssm_out": "mamba.out_proj",
}


class MambaHeads(NamedTuple):
    number: int
    size: int
    groups: int  # of heads that share B and C, and are normed together
    state_size: int
    width: int  # of the convolution

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        checkpoint.expect("mamba_hidden_act", "silu")
        checkpoint.expect("time_step_limit", [0, inf], [0, {"__float__": "Infinity"}])
        size = checkpoint.size
        number = size("mamba_num_heads", "mamba_n_heads", "ssm.time_step_rank")
        head = size("ssm.inner_size") // number if checkpoint.is_gguf else size("mamba_head_dim", "mamba_d_head")
        state_size = size("ssm_state_size", "mamba_d_state", "ssm.state_size", most=MAX_HEAD_SIZE)
        width = size("conv_kernel", "mamba_d_conv", "ssm.conv_kernel", default=4, most=MAX_WIDTH)
        return cls(number, head, size("n_groups", "mamba_n_groups", "ssm.group_count", default=1), state_size, width)

    @property
    def values(self) -> int:
        return self.number * self.size

    @property
    def convolved(self) -> int:
        """The channels of x, B and C."""
        return self.values + 2 * self.groups * self.state_size


@dataclass(frozen=True)
class Mamba2:
    heads: MambaHeads
    projection: Linear  # for the output's gate, x, B, C and dt
    taps: Tensor
    tap_bias: Tensor | None
    vectors: dict[str, Tensor]  # with a value for each head
    norm: Tensor  # [groups, channels]
    epsilon: float
    output: Linear

    @classmethod
    def load(cls, weights: WeightLoader, config: Config, heads: MambaHeads) -> Self:
        floats, count, groups = partial(weights.tensor, dtype=torch.float32), heads.number, heads.groups
        projection = Linear.load(weights, {"in_proj": heads.values + heads.convolved + count}, config.hidden_size)
        taps = load_taps(weights, "conv1d.weight", heads.convolved, heads.width)
        tap_bias = floats("conv1d.bias", heads.convolved) if weights.has("conv1d.bias") else None
        vectors = {"a": load_decay_rate(weights, count), "d": floats("D", count), "dt_bias": floats("dt_bias", count)}
        shape = (groups, heads.values // groups) if weights.checkpoint.is_gguf else (heads.values,)
        norm = weights.tensor("norm.weight", *shape).view(groups, -1)
        output = Linear.load(weights, {"out_proj": config.hidden_size}, heads.values)
        return cls(heads, projection, taps, tap_bias, vectors, norm, config.epsilon, output)

    @property
    def cache_spec(self) -> RecurrentState:
        heads = self.heads
        return RecurrentState(((heads.width - 1, heads.convolved), (heads.number, heads.state_size, heads.size)))

    def __call__(self, x: Input, batch: Batch, cache: list[Tensor], residual: Tensor | None = None) -> Tensor:
        heads, (last_tokens, state) = self.heads, cache
        gate, xbc, dt = batch.by_sequence(self.projection(x)).tensor_split([heads.values, -heads.number], 2)
        xbc = batch.recur(partial(convolve, xbc, self.taps, last_tokens, bias=self.tap_bias, silu=True))
        b, c = xbc[..., heads.values :].unflatten(2, (2, heads.groups, -1)).unbind(2)
        inputs = {"x": xbc[..., : heads.values].unflatten(2, (heads.number, -1)), "b": b, "c": c, "dt": dt}
        out = batch.recur(partial(layer_recurrence, MAMBA2, inputs | self.vectors, state, scale=1.0))
        out, gate = (tensor.view(-1, *self.norm.shape) for tensor in (out, gate))
        return self.output(
            rms_norm(out, self.norm, self.epsilon, gate=gate, gates_first=True).flatten(1), residual=residual
        )
