"""Causal self-attention over the paged KV cache."""

from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from tilewave.checkpoints.weights import WeightLoader
from tilewave.formats.qtensor import values_of
from tilewave.layers.batch import Batch
from tilewave.layers.cache import Cache, CacheSpec, PagedKV
from tilewave.layers.config import Config, Heads
from tilewave.layers.linear import Linear
from tilewave.layers.norm import Input, RmsNorm
from tilewave.ops.attention import layer_attention, paged_attention, plain
from tilewave.ops.cache import layer_rope_and_write_kv, write_kv
from tilewave.ops.norm import times_sigmoid
from tilewave.ops.rope import rope_by_table
from tilewave.runtime.transfers import upload


@dataclass(frozen=True)
class Attention:
    heads: Heads
    qkv: Linear
    q_norm: RmsNorm | None  # of each head
    k_norm: RmsNorm | None
    output: Linear
    window: int | None  # the keys that a query sees, if that is limited
    scale: float | None
    sinks: Tensor | None
    v_norm: RmsNorm | None = field(default=None, kw_only=True)

    @classmethod
    def load(
        cls,
        weights: WeightLoader,
        config: Config,
        heads: Heads,
        *,
        window: int | None = None,
        scale: float | None = None,
        qkv_bias: bool = False,
        qk_norm: bool = False,
        sinks: bool = False,
        projected_heads: dict[str, int] | None = None,
    ) -> Self:
        """`projected_heads` is for a subclass whose projections are not just Q, K and V."""
        counts = projected_heads or {"q_proj": heads.count, "k_proj": heads.kv_count, "v_proj": heads.kv_count}
        parts = {name: count * heads.size for name, count in counts.items()}
        if weights.has("qkv_proj.weight"):
            parts = {"qkv_proj": sum(parts.values())}
        qkv = Linear.load(weights, parts, config.hidden_size, bias=qkv_bias)
        q_norm = RmsNorm.load(weights / "q_norm", config, heads.size) if qk_norm else None
        k_norm = RmsNorm.load(weights / "k_norm", config, heads.size) if qk_norm and "k_proj" in counts else None
        output = Linear.load(weights, {"o_proj": config.hidden_size}, heads.count * heads.size)
        logits = weights.tensor("sinks", heads.count, dtype=torch.float32) if sinks else None
        heads.rotary.place(weights.device)
        return cls(heads, qkv, q_norm, k_norm, output, window, scale, logits)

    def with_gate(self, weights: WeightLoader, config: Config, name: str, size: int) -> "OutputGatedAttention":
        return OutputGatedAttention(**vars(self), gate=Linear.load(weights, {name: size}, config.hidden_size))

    @property
    def cache_spec(self) -> CacheSpec:
        return PagedKV(self.heads.count, self.heads.kv_count, self.heads.size, self.heads.rotary, self.window)

    def __call__(self, x: Input, batch: Batch, cache: Cache, residual: Tensor | None = None) -> Tensor:
        q, k, v = self.project(x, self.heads.count, self.heads.kv_count, self.heads.kv_count)
        q = self.rotate_and_store(q, k, v, batch, cache)
        return self.output(self.attend(q, batch, cache).flatten(1), residual=residual)

    def store(self, x: Input, batch: Batch, cache: Cache) -> None:
        """Only fill the KV cache."""
        heads, projected = self.heads, self.qkv(x).unflatten(1, (-1, self.heads.size))
        k, v = projected[:, -2 * heads.kv_count :].chunk(2, 1)
        self.rotate_and_store(projected[:, : heads.count], k, v, batch, cache)

    def project(self, x: Input, *counts: int) -> tuple[Tensor, ...]:
        """[T, heads, D] for each count of heads."""
        return self.qkv(x).unflatten(1, (-1, self.heads.size)).split_with_sizes(counts, 1)

    def rotate_and_store(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, cache: Cache) -> Tensor:
        """Write K and V to the KV cache, and return Q as `attend` takes it."""
        slots, v_norm = cache.pages(batch).slots, self.v_norm
        if v_norm and (cache.k_hadamard is not None or cache.v_hadamard is not None):
            v, v_norm = v_norm.apply(v), None
        if cache.v_hadamard is not None:
            v = v @ cache.v_hadamard
        if cache.k_hadamard is not None:
            write_kv(self.rotate(k, self.k_norm, batch, cache), v, cache.k, cache.v, slots)
            return self.rotate(q, self.q_norm, batch, cache)
        norms = [norm.weight if norm else None for norm in (self.q_norm, self.k_norm, v_norm)]
        epsilon = self.q_norm.epsilon if self.q_norm else 0.0
        positions, spec, table = self.heads.rotary.of(batch)
        return layer_rope_and_write_kv(
            q, k, v, positions, spec, cache.k, cache.v, slots, table=table, norms=norms, epsilon=epsilon
        )

    def rotate(self, x: Tensor, norm: RmsNorm | None, batch: Batch, cache: Cache) -> Tensor:
        """Q or K by itself."""
        x = rope_by_table(norm.apply(x) if norm else x, *self.heads.rotary.of(batch))
        return x if cache.k_hadamard is None else x @ cache.k_hadamard

    def attend(self, q: Tensor, batch: Batch, cache: Cache) -> Tensor:
        return attend(q, batch, cache, window=self.window, scale=self.scale, sinks=self.sinks)


@dataclass(frozen=True)
class OutputGatedAttention(Attention):
    gate: Linear  # for each head, or for each of its channels

    def __call__(self, x: Input, batch: Batch, cache: Cache, residual: Tensor | None = None) -> Tensor:
        q, k, v = self.project(x, self.heads.count, self.heads.kv_count, self.heads.kv_count)
        out = self.attend(self.rotate_and_store(q, k, v, batch, cache), batch, cache)
        gates = self.gate(x).unflatten(1, (self.heads.count, -1)).expand(out.shape)
        return self.output(times_sigmoid(out, gates).flatten(1), residual=residual)


def attend(
    q: Tensor,
    batch: Batch,
    cache: Cache,
    *,
    window: int | None = None,
    scale: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """[T, heads, D] -> [T, heads, Dv], once the step's keys are in the KV cache."""
    queries, table = q.to(cache.format.dtype), cache.pages(batch).block_table
    if cache.format.plain_attention:
        pages = table[0].clamp(0, len(cache.k) - 1)  # past the sequence's end they may be anything
        keys, values = (values_of(stored[pages], queries.dtype).flatten(0, 1)[None] for stored in (cache.k, cache.v))
        out = plain.attend(queries[None], keys, values, batch.positions, window, scale, sinks)[0]
    else:
        out = layer_attention(
            queries, cache.k, cache.v, table, batch.seq_lens, batch.cu_seqlens,
            max_q_len=batch.max_query_len,
            window=(window - 1 if window else -1, 0),
            scale=scale,
            sinks=sinks,
            schedule=batch.schedules.setdefault((window, q.shape, cache.v.shape[2:]), {}),
        )  # fmt: skip
    if batch.images and (batch.images.two_way == "all layers" or (batch.images.two_way and window)):
        for rows, sequence, end, _ in batch.images.runs:
            lengths = upload([end, 0, rows.stop - rows.start], torch.int32, q.device)
            paged_attention(
                queries[rows], cache.k, cache.v, table[sequence, None], lengths[:1], lengths[1:],
                causal=False, window=(window - 1 if window else -1, -1), scale=scale, sinks=sinks, out=out[rows],
            )  # fmt: skip
    return cache.unrotated(out.to(q.dtype))
