"""The decoder of Llama, Mistral, Qwen2 and Qwen3, over packed tokens and a paged cache."""

from dataclasses import dataclass
from math import gcd
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm

from tilewave.formats.qtensor import QTensor, Stored, values_of
from tilewave.models.config import Config
from tilewave.models.kv import Caching
from tilewave.ops.attention import paged_attention, plain
from tilewave.ops.cache import rope_and_write_kv, write_kv
from tilewave.ops.linear import project
from tilewave.ops.linear.eager import prepared
from tilewave.ops.rope import Rope, rope


@dataclass(frozen=True)
class Linear:
    """One matrix, or quantized ones of different formats whose rows follow one another."""

    weights: list[Any]
    bias: Tensor | None = None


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
    caching: Caching


@dataclass(frozen=True)
class Decoder:
    config: Config
    embeddings: Stored
    layers: list[Layer]
    norm: Tensor
    head: Linear
    backend: str | None

    def hidden_states(self, step: Step, cache: list[list[Any]]) -> Tensor:
        """Run the layers and fill `cache`, which holds each layer's K and V pages. Returns [T, width]."""
        config, x = self.config, values_of(self.embeddings[step.tokens], self.norm.dtype)
        for layer, window, pages in zip(self.layers, config.windows, cache, strict=True):
            qkv = self._project(layer.qkv, x, norm=layer.attention_norm).view(len(x), -1, config.head_size)
            q, k, v = qkv.split_with_sizes([config.heads, config.kv_heads, config.kv_heads], 1)  # [T, heads, D]
            if layer.q_norm is not None and layer.k_norm is not None:
                q = rms_norm(q, layer.q_norm.shape, layer.q_norm, config.epsilon)
                k = rms_norm(k, layer.k_norm.shape, layer.k_norm, config.epsilon)
            self._project(layer.output, self._attend(q, k, v, step, pages, window).flatten(1), add_to=x)

            gate_up = self._project(layer.gate_up, x, norm=layer.feed_forward_norm)
            self._project(layer.down, gate_up, gated=True, add_to=x)
        return x

    def logits(self, x: Tensor) -> Tensor:
        return self._project(self.head, x, norm=self.norm).to(torch.float32)

    @property
    def _portable_backend(self) -> str | None:
        return "triton" if self.backend == "hopper" else self.backend

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, step: Step, pages: list[Any], window: int | None) -> Tensor:
        caching, backend, (k_cache, v_cache) = step.caching, self._portable_backend, pages
        if caching.v_mixer is not None:
            v = v @ caching.v_mixer
        if caching.k_mixer is None:
            q = rope_and_write_kv(q, k, v, step.positions, step.rope, k_cache, v_cache, step.slots, backend=backend)
        else:
            both = rope(torch.cat([q, k], 1), step.positions, step.rope, backend=backend) @ caching.k_mixer
            q, k = both.split_with_sizes([q.shape[1], k.shape[1]], 1)
            write_kv(k, v, k_cache, v_cache, step.slots, backend=backend)

        q = q.to(caching.dtype)
        if caching.fused:
            places, seen = (step.block_table, step.seq_lens, step.cu_seqlens), (window - 1 if window else -1, 0)
            out = paged_attention(
                q, k_cache, v_cache, *places, max_q_len=step.max_q_len, window=seen, backend=self.backend
            )
        else:
            keys, values = (values_of(cache[step.block_table[0]], q.dtype).flatten(0, 1) for cache in pages)
            out = plain.attend(q[None], keys[None], values[None], step.positions, window)[0]
        return out.to(v.dtype) if caching.v_mixer is None else out.to(v.dtype) @ caching.v_mixer

    def _project(
        self, layer: Linear, x: Tensor, *, norm: Tensor | None = None, gated: bool = False, add_to: Tensor | None = None
    ) -> Tensor:
        """A product, after the norm or the gated activation, and with the residual."""
        weight, epsilon = layer.weights[0], self.config.epsilon
        if isinstance(weight, QTensor):
            around = {"norm": norm, "epsilon": epsilon, "gated": gated, "add_to": add_to}
            return project(x, layer.weights, layer.bias, **around, backend=self._portable_backend)  # type: ignore[arg-type]
        x = prepared(x, norm, epsilon, gated)
        parts = gcd(len(weight), 64) if x.is_cpu and len(x) == 1 else 1
        if parts == 1:
            out = linear(x, weight, layer.bias)
        else:  # BLAS keeps a matrix-vector product on one thread, and shares out a batch of them
            out = torch.bmm(x.expand(parts, 1, -1), weight.unflatten(0, (parts, -1)).mT).view(1, -1)
            out = out if layer.bias is None else out + layer.bias
        return out if add_to is None else add_to.add_(out)
