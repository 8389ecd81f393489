"""The decoder of Llama, Mistral, Qwen2 and Qwen3, over packed tokens and a paged cache."""

from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear, rms_norm, silu

from tilewave.models.config import Config
from tilewave.ops.attention import paged_attention
from tilewave.ops.cache import rope_and_write_kv
from tilewave.ops.rope import Rope


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        parts = gcd(len(self.weight), 64) if x.is_cpu and len(x) == 1 else 1
        if parts == 1:
            return linear(x, self.weight, self.bias)
        # BLAS keeps a matrix-vector product on one thread, and shares out a batch of them.
        out = torch.bmm(x.expand(parts, 1, -1), self.weight.unflatten(0, (parts, -1)).mT).view(1, -1)
        return out if self.bias is None else out + self.bias


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    q_norm: Tensor | None
    k_norm: Tensor | None
    output: Linear
    feed_forward_norm: Tensor
    gate_up: Linear
    down: Linear


class Step(NamedTuple):
    """T new tokens of B sequences, and where they belong."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    slots: Tensor  # [T]
    seq_lens: Tensor  # [B]
    cu_seqlens: Tensor | None  # [B + 1]; None if each sequence has one token
    block_table: Tensor  # [B, pages]
    max_q_len: int
    rope: Rope


@dataclass(frozen=True)
class Decoder:
    config: Config
    embeddings: Tensor
    layers: list[Layer]
    norm: Tensor
    head: Linear
    backend: str | None

    def hidden_states(self, step: Step, cache: list[list[Tensor]]) -> Tensor:
        """Run the layers and fill `cache`, which holds each layer's K and V pages. Returns [T, width]."""
        config, rope_backend = self.config, "triton" if self.backend == "hopper" else self.backend
        x = embedding(step.tokens, self.embeddings)
        for layer, window, (k_cache, v_cache) in zip(self.layers, config.windows, cache, strict=True):
            qkv = layer.qkv(self._norm(x, layer.attention_norm)).view(len(x), -1, config.head_size)
            q, k, v = qkv.split_with_sizes([config.heads, config.kv_heads, config.kv_heads], 1)  # [T, heads, D]
            if layer.q_norm is not None and layer.k_norm is not None:
                q, k = self._norm(q, layer.q_norm), self._norm(k, layer.k_norm)
            q = rope_and_write_kv(
                q, k, v, step.positions, step.rope, k_cache, v_cache, step.slots, backend=rope_backend
            )
            places = (step.block_table, step.seq_lens, step.cu_seqlens)
            seen = (window - 1 if window else -1, 0)
            heads = paged_attention(
                q, k_cache, v_cache, *places, max_q_len=step.max_q_len, window=seen, backend=self.backend
            )
            x += layer.output(heads.flatten(1))

            gate, up = layer.gate_up(self._norm(x, layer.feed_forward_norm)).chunk(2, -1)
            x += layer.down(silu(gate) * up)
        return x

    def logits(self, x: Tensor) -> Tensor:
        return self.head(self._norm(x, self.norm)).to(torch.float32)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(x, weight.shape, weight, self.config.epsilon)
