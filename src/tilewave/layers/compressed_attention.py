"""Attention over a sliding window, and over compressed keys of all that came before. One vector is key and value."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tilewave.checkpoints.weights import WeightLoader
from tilewave.errors import UnsupportedError
from tilewave.formats.qtensor import Stored, each_plane
from tilewave.layers.batch import Batch
from tilewave.layers.cache import PAGE_SIZE, Cache, PagedKV, SideRows
from tilewave.layers.compressor import Compressor
from tilewave.layers.config import Config
from tilewave.layers.draft import select_rows
from tilewave.layers.linear import Linear
from tilewave.layers.norm import Input, Normed, RmsNorm
from tilewave.layers.rotary import Rotary
from tilewave.ops.attention import paged_attention
from tilewave.ops.cache import write_kv
from tilewave.ops.experts import project_experts
from tilewave.ops.merge import merge_attention
from tilewave.ops.norm import rms_norm
from tilewave.ops.rope import rope_by_table
from tilewave.ops.top_keys import top_keys
from tilewave.runtime.preference import preferred


class CompressedHeads(NamedTuple):
    number: int
    size: int
    query_rank: int
    window: int
    groups: int  # of heads, each with its own first half of the output projection
    group_rank: int
    index_heads: int
    index_size: int
    chosen: int  # compressed keys, where an indexer chooses them


@dataclass(frozen=True)
class BlockIndexer:
    """It has compressed keys of its own, and weighs its heads' scores by the token."""

    chosen: int
    compressor: Compressor
    queries: Linear
    weights: Linear
    rotary: Rotary

    def __call__(self, x: Input, low_query: Normed, batch: Batch, cache: Cache, complete: Tensor) -> Tensor:
        """The slots of each query's compressed keys. Scaling the scores would not change that choice."""
        waiting, keys = cache.side_rows[2:]
        self.compressor(x, batch, cache.pages(batch), waiting, keys, self.rotary)
        q = self.queries(low_query).unflatten(1, (-1, keys.shape[3]))
        q = rope_by_table(q, *self.rotary.of(batch)).to(keys.dtype)
        places = batch.pages.block_table, batch.sequence_of_each_token(), complete - 1
        return top_keys(q, keys[:, :, 0], *places, self.chosen, weights=self.weights(x))[:, : self.chosen]


@dataclass(frozen=True)
class CompressedAttention:
    heads: CompressedHeads
    rotary: Rotary
    down: Linear  # to the query's low rank, and the key
    q_norm: RmsNorm
    q_up: Linear
    k_norm: RmsNorm
    sinks: Tensor
    by_group: Stored  # [groups, group_rank, a group's channels]
    numbers: Tensor  # of the groups, which take the place of experts in that matmul
    output: Linear
    compressor: Compressor | None
    indexer: BlockIndexer | None

    @classmethod
    def load(
        cls, weights: WeightLoader, config: Config, heads: CompressedHeads, block: int, rotaries: tuple[Rotary, Rotary]
    ) -> Self:
        """A `block` of 0 means only the window, and one of 4 an indexer. The second rotary embedding is for that."""
        width, rank, ranks = heads.number * heads.size, heads.query_rank, heads.groups * heads.group_rank
        down = Linear.load(weights, {"wq_a": rank, "wkv": heads.size}, config.hidden_size)
        q_norm, q_up = RmsNorm.load(weights / "q_norm", config, rank), Linear.load(weights, {"wq_b": width}, rank)
        k_norm = RmsNorm.load(weights / "kv_norm", config, heads.size)
        sinks = weights.tensor("attn_sink", heads.number, dtype=torch.float32)
        (first,) = weights.matrices({"wo_a.weight": ranks}, width // heads.groups)
        by_group = each_plane(first, lambda plane: plane.unflatten(0, (heads.groups, -1)))
        numbers = torch.arange(heads.groups, dtype=torch.int32, device="cpu").to(weights.device)
        output, compressor, indexer = Linear.load(weights, {"wo_b": config.hidden_size}, ranks), None, None
        if block:
            compressor = Compressor.load(
                weights / "compressor", config, SideRows(heads.size, block), overlaps=block == 4
            )
        if block == 4:
            own, count = weights / "indexer", heads.index_heads
            indexer = BlockIndexer(
                heads.chosen,
                Compressor.load(own / "compressor", config, SideRows(heads.index_size, block), overlaps=True),
                Linear.load(own, {"wq_b": count * heads.index_size}, rank),
                Linear.load(own, {"weights_proj": count}, config.hidden_size),
                rotaries[1],
            )
        for rotary in rotaries:
            rotary.place(weights.device)
        return cls(
            heads, rotaries[0], down, q_norm, q_up, k_norm, sinks, by_group, numbers, output, compressor, indexer
        )

    @property
    def cache_spec(self) -> PagedKV:
        heads, compressors = self.heads, [self.compressor, self.indexer and self.indexer.compressor]
        side_rows = tuple(rows for one in compressors if one for rows in one.side_rows)
        kept = max(heads.window, self.compressor.span if self.compressor else 0)
        return PagedKV(heads.number, 1, heads.size, self.rotary, kept, heads.size, side_rows)

    def __call__(self, x: Input, batch: Batch, cache: Cache, residual: Tensor | None = None) -> Tensor:
        if cache.format.plain_attention:
            raise UnsupportedError("compressed attention has no unfused form; use -fa 1")
        heads, turning = self.heads, self.rotary.of(batch)
        low, k = self.down(x).tensor_split([heads.query_rank], 1)
        q = self.q_up(self.q_norm(low)).unflatten(1, (heads.number, -1))
        q = rope_by_table(rms_norm(q, None, self.q_norm.epsilon), *turning)
        out, lse = self._over_window(q, rope_by_table(self.k_norm.apply(k[:, None]), *turning), batch, cache)
        if self.compressor:
            self.compressor(x, batch, cache.pages(batch), cache.side_rows[0], cache.side_rows[1], self.rotary)
            older, older_lse = self._over_compressed(q, x, self.q_norm(low), batch, cache)
            out = merge_attention([out, older.to(q.dtype)], [lse, older_lse])[0]
        out = rope_by_table(out, *turning, inverse=True).view(len(q), heads.groups, -1)
        grouping, rounds = batch.schedules.setdefault("heads", {}), preferred().rounds_activations
        low = project_experts(out, self.by_group, self.numbers.expand(len(q), -1), grouping=grouping, rounds=rounds)
        return self.output(low.flatten(1), residual=residual)

    def _over_window(self, q: Tensor, k: Tensor, batch: Batch, cache: Cache) -> tuple[Tensor, Tensor]:
        rotated, k = (x if cache.k_hadamard is None else x @ cache.k_hadamard for x in (q, k))
        slots, table = cache.pages(batch)
        write_kv(k, None, cache.k, None, slots)
        out, lse = paged_attention(
            rotated.to(cache.format.dtype), cache.k, cache.v, table, batch.seq_lens, batch.cu_seqlens,
            max_q_len=batch.max_query_len, window=(self.heads.window - 1, 0), sinks=self.sinks, return_lse=True,
        )  # fmt: skip
        return cache.unrotated(out.to(q.dtype)), lse

    def _over_compressed(self, q: Tensor, x: Input, low: Normed, batch: Batch, cache: Cache) -> tuple[Tensor, Tensor]:
        """Each query is a sequence of its own, with pages of one key."""
        assert self.compressor
        block, keys = self.compressor.keys.block, cache.side_rows[1].flatten(0, 1)[:, None]
        counts = (batch.positions + 1) // block
        if self.indexer:
            slots, counts = self.indexer(x, low, batch, cache, counts), counts.clamp(max=self.indexer.chosen)
        else:  # a key lies in the page where its block ends
            table, pages = batch.pages.block_table, block // PAGE_SIZE
            slots = select_rows(table[:, min(pages, table.shape[1]) - 1 :: pages], batch.sequence_of_each_token())
        return paged_attention(q.to(keys.dtype), keys, keys, slots, counts, return_lse=True)
