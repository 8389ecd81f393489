"""Latent attention, whose cache holds one short vector a token in place of every head's key and value."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from tilewave.checkpoints.weights import WeightLoader
from tilewave.formats.qtensor import Stored
from tilewave.layers.attention import attend
from tilewave.layers.batch import Batch
from tilewave.layers.cache import Cache, PagedKV
from tilewave.layers.config import Config
from tilewave.layers.linear import Linear
from tilewave.layers.norm import Input, RmsNorm
from tilewave.layers.rotary import Rotary
from tilewave.ops.cache import layer_rope_and_write_kv, write_kv
from tilewave.ops.experts import project_experts
from tilewave.ops.rope import rope_by_table
from tilewave.runtime.preference import preferred

_EPSILON = 1e-6  # of the two inner norms, whatever the model's is


@dataclass(frozen=True)
class LatentHeads:
    count: int
    query_rank: int  # 0 if Q is projected in one step
    latent_size: int
    plain_size: int  # of the part of a query or key that RoPE leaves alone
    rotated_size: int
    value_size: int
    rotary: Rotary
    scale: float


@dataclass(frozen=True)
class LatentAttention:
    """Keys and values are never made. Each head's query is taken into the latent space, and its result out of it."""

    heads: LatentHeads
    down: Linear  # to Q or its low rank, the latent, and the rotated part of the key
    q_norm: RmsNorm | None
    q_up: Linear | None
    latent_norm: RmsNorm
    k_up: Stored  # [heads, latent_size, plain_size]
    v_up: Stored  # [heads, value_size, latent_size]
    numbers: Tensor  # of the heads, which take the place of experts in those two matmuls
    output: Linear

    @classmethod
    def load(cls, weights: WeightLoader, config: Config, heads: LatentHeads) -> Self:
        count, rank, latent = heads.count, heads.query_rank, heads.latent_size
        inner, q_size = replace(config, epsilon=_EPSILON), count * (heads.plain_size + heads.rotated_size)
        parts = {"q_a_proj": rank} if rank else {"q_proj": q_size}
        down = Linear.load(weights, parts | {"kv_a_proj_with_mqa": latent + heads.rotated_size}, config.hidden_size)
        q_norm = RmsNorm.load(weights / "q_a_layernorm", inner, rank) if rank else None
        q_up = Linear.load(weights, {"q_b_proj": q_size}, rank) if rank else None
        latent_norm = RmsNorm.load(weights / "kv_a_layernorm", inner, latent)
        k_up: Stored
        v_up: Stored
        if weights.has("kv_b_proj.weight"):
            both = weights.tensor("kv_b_proj.weight", count * (heads.plain_size + heads.value_size), latent)
            keys, values = both.unflatten(0, (count, -1)).split([heads.plain_size, heads.value_size], 1)
            k_up, v_up = keys.mT.contiguous(), values.contiguous()
        else:
            (k_up,) = weights.matrices({"k_b_proj.weight": latent}, heads.plain_size, stacked=count)
            (v_up,) = weights.matrices({"v_b_proj.weight": heads.value_size}, latent, stacked=count)
        output = Linear.load(weights, {"o_proj": config.hidden_size}, count * heads.value_size)
        heads.rotary.place(weights.device)
        numbers = torch.arange(count, dtype=torch.int32, device="cpu").to(weights.device)
        return cls(heads, down, q_norm, q_up, latent_norm, k_up, v_up, numbers, output)

    @property
    def cache_spec(self) -> PagedKV:
        heads = self.heads
        return PagedKV(
            heads.count, 1, heads.latent_size + heads.rotated_size, heads.rotary, latent_size=heads.latent_size
        )

    def __call__(self, x: Input, batch: Batch, cache: Cache, residual: Tensor | None = None) -> Tensor:
        heads = self.heads
        q, latent, k_rotated = self.down(x).tensor_split(
            [-heads.latent_size - heads.rotated_size, -heads.rotated_size], 1
        )
        if self.q_norm and self.q_up:
            q = self.q_up(self.q_norm(q))
        q_plain, q_rotated = q.unflatten(1, (heads.count, -1)).tensor_split([heads.plain_size], 2)
        q_latent = self._by_head(q_plain, self.k_up, batch)
        q = self._rotate_and_store(q_latent, q_rotated, latent[:, None], k_rotated[:, None], batch, cache)
        out = self.attend(q, batch, cache)
        return self.output(self._by_head(out, self.v_up, batch).flatten(1), residual=residual)

    def attend(self, q: Tensor, batch: Batch, cache: Cache) -> Tensor:
        return attend(q, batch, cache, scale=self.heads.scale)

    def _rotate_and_store(
        self, q_latent: Tensor, q: Tensor, latent: Tensor, k: Tensor, batch: Batch, cache: Cache
    ) -> Tensor:
        """In the result and in the KV cache, a head is its latent part and then its rotated one."""
        (positions, spec, table), norm, slots = self.heads.rotary.of(batch), self.latent_norm, batch.pages.slots
        if cache.k_hadamard is not None:
            q, k = (
                torch.cat([first, rope_by_table(second, positions, spec, table)], 2) @ cache.k_hadamard
                for first, second in ((q_latent, q), (norm.apply(latent), k))
            )
            write_kv(k, None, cache.k, None, slots)
            return q
        return layer_rope_and_write_kv(
            q, k, latent, positions, spec, cache.k[..., self.heads.latent_size :], cache.v, slots,
            table=table, norms=(None, None, norm.weight), epsilon=norm.epsilon, q_latent=q_latent,
        )  # fmt: skip

    def _by_head(self, x: Tensor, stack: Stored, batch: Batch) -> Tensor:
        grouping = batch.schedules.setdefault("heads", {})
        rounds = preferred().rounds_activations
        numbers = self.numbers.expand(len(x), -1)
        return project_experts(x, stack, numbers, grouping=grouping, rounds=rounds, is_routed_early=True)
