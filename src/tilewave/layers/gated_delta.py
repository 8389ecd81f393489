"""The gated delta net: a mixer that keeps a state of fixed size in place of keys and values."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from tilewave.checkpoints.checkpoint import Checkpoint
from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.batch import Batch
from tilewave.layers.cache import RecurrentState
from tilewave.layers.config import Config
from tilewave.layers.linear import Linear
from tilewave.layers.norm import Input, RmsNorm
from tilewave.ops.convolve import convolve
from tilewave.ops.convolve.problem import MAX_WIDTH
from tilewave.ops.norm import rms_norm
from tilewave.ops.norm.problem import Gating
from tilewave.ops.recurrent import layer_recurrence
from tilewave.ops.recurrent.problem import DELTA, MAX_HEAD_SIZE


class DeltaHeads(NamedTuple):
    key_count: int
    key_size: int
    value_count: int
    value_size: int
    width: int  # of the convolution
    cycled: bool  # value head h reads key head h % key_count

    @classmethod
    def read(cls, checkpoint: Checkpoint, *, cycled: bool) -> Self:
        size = checkpoint.size
        value_count = size("linear_num_value_heads", "ssm.time_step_rank")
        value_size = size("ssm.inner_size") // value_count if checkpoint.is_gguf else size("linear_value_head_dim")
        key_size = size("linear_key_head_dim", "ssm.state_size", most=MAX_HEAD_SIZE)
        width = size("linear_conv_kernel_dim", "ssm.conv_kernel", default=4, most=MAX_WIDTH)
        return cls(size("linear_num_key_heads", "ssm.group_count"), key_size, value_count, value_size, width, cycled)

    @property
    def keys(self) -> int:
        return self.key_count * self.key_size

    @property
    def values(self) -> int:
        return self.value_count * self.value_size


@dataclass(frozen=True)
class GatedDelta:
    heads: DeltaHeads
    projections: list[Linear]  # for Q, K, V and z, which gates the output; and then for beta and the decay
    taps: Tensor  # [width, channels of Q, K and V]
    decay_rate: Tensor
    decay_bias: Tensor
    norm: RmsNorm
    output: Linear
    gating: Gating = "silu"  # of the output

    @classmethod
    def load(cls, weights: WeightLoader, config: Config, heads: DeltaHeads) -> Self:
        channels, count = 2 * heads.keys + heads.values, heads.value_count
        ratio = count // heads.key_count
        qkvz = _projection(
            weights, config, "qkvz", {"qkv": channels, "z": heads.values},
            by_key_head=[heads.key_size] * 2 + [ratio * heads.value_size] * 2,
        )  # fmt: skip
        gates = _projection(weights, config, "ba", {"b": count, "a": count}, by_key_head=[ratio, ratio])
        taps = load_taps(weights, "conv1d.weight", channels, heads.width)
        rate = load_decay_rate(weights, count)
        bias = weights.tensor("dt_bias", count, dtype=torch.float32)
        norm = RmsNorm(weights.vector({"norm.weight": heads.value_size}), config.epsilon)
        output = Linear.load(weights, {"out_proj": config.hidden_size}, heads.values)
        return cls(heads, qkvz.joined(gates), taps, rate, bias, norm, output)

    @property
    def cache_spec(self) -> RecurrentState:
        heads = self.heads
        return RecurrentState(
            ((heads.width - 1, self.taps.shape[1]), (heads.value_count, heads.key_size, heads.value_size))
        )

    def __call__(self, x: Input, batch: Batch, cache: list[Tensor], residual: Tensor | None = None) -> Tensor:
        heads, (last_tokens, state) = self.heads, cache
        projected, channels = [projection(x) for projection in self.projections], self.taps.shape[1]
        qkv, z, _ = projected[0].tensor_split([channels, channels + heads.values], 1)
        beta, decay = batch.by_sequence(projected[-1][:, -2 * heads.value_count :]).chunk(2, 2)
        options: dict[str, Any] = {"silu": True, "unit_heads": (2 * heads.key_count, heads.key_size)}
        qkv = batch.recur(partial(convolve, batch.by_sequence(qkv), self.taps, last_tokens, **options))
        q, k = qkv[..., : 2 * heads.keys].unflatten(2, (2, heads.key_count, -1)).unbind(2)
        v = qkv[..., 2 * heads.keys :].unflatten(2, (heads.value_count, -1))
        inputs = {"q": q, "k": k, "v": v, "log_decay": decay, "beta": beta}
        inputs |= {"decay_rate": self.decay_rate, "decay_bias": self.decay_bias}
        rule = partial(layer_recurrence, DELTA, inputs, state, cycles_heads=heads.cycled)
        out = batch.recur(rule).flatten(0, 1)
        out = rms_norm(out, self.norm.weight, self.norm.epsilon, gate=z.view(out.shape), gating=self.gating)
        return self.output(out.flatten(1), residual=residual)


def load_taps(weights: WeightLoader, name: str, channels: int, width: int) -> Tensor:
    """As `convolve` takes them."""
    return weights.tensor(name, channels, width, dtype=torch.float32).T.contiguous()


def load_decay_rate(weights: WeightLoader, heads: int) -> Tensor:
    """A GGUF file holds it, and safetensors the logarithm of its size."""
    if weights.has("decay_rate"):
        return weights.tensor("decay_rate", heads, dtype=torch.float32)
    return -weights.tensor("A_log", heads, dtype=torch.float32).exp()


def _projection(
    weights: WeightLoader, config: Config, name: str, parts: dict[str, int], by_key_head: list[int]
) -> Linear:
    """A file holds the parts apart, or end to end, or with the rows of each key head together, in those counts."""
    total = sum(parts.values())
    if weights.has(f"in_proj_{name}.weight"):
        (weight,) = weights.matrices({f"in_proj_{name}.weight": total}, config.hidden_size)
        rows = torch.arange(total, device="cpu").view(-1, sum(by_key_head)).split(by_key_head, 1)
        return Linear([weight[torch.cat([part_rows.flatten() for part_rows in rows])]], None)
    if weights.has(f"joined_{name}.weight"):
        return Linear.load(weights, {f"joined_{name}": total}, config.hidden_size)
    return Linear.load(weights, {f"in_proj_{part}": size for part, size in parts.items()}, config.hidden_size)
