"""Chooses the blocks of earlier tokens that each query of a sparse attention layer reads."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.batch import Batch
from tilewave.layers.cache import PAGE_SIZE, Cache, SideRows
from tilewave.layers.config import Config
from tilewave.layers.linear import Linear
from tilewave.layers.norm import Input, RmsNorm
from tilewave.layers.rotary import Rotary
from tilewave.ops.cache import write_kv
from tilewave.ops.embed import embed
from tilewave.ops.rope import rope_by_table
from tilewave.ops.top_keys import top_keys
from tilewave.ops.top_keys.problem import MAX_COUNT, MAX_HEAD_SIZE
from tilewave.runtime.tensor_spec import Tensors


@dataclass(frozen=True)
class Indexer:
    """A block's key is the mean of its tokens' keys, normed, and turned as at the block's first position."""

    keys: SideRows
    budget: int  # the tokens that are chosen
    projection: Linear  # for the queries, and one key
    q_norm: RmsNorm
    k_norm: RmsNorm

    @classmethod
    def load(cls, weights: WeightLoader, config: Config, layer: int) -> Self:
        checkpoint = weights.checkpoint
        checkpoint.expect("indexer_kv_heads", 1)
        heads = checkpoint.size("indexer_n_heads", "attention.indexer.head_count")
        size = checkpoint.size("indexer_head_dim", "attention.indexer.key_length", most=MAX_HEAD_SIZE)
        budget = checkpoint.size("indexer_budget", "attention.indexer.top_k", most=MAX_COUNT)
        block = checkpoint.size("indexer_compress_ratio", "attention.compress_ratios", layer=layer)
        with checkpoint.reading_settings():
            if PAGE_SIZE % block or budget % block:
                raise ValueError(f"the indexer's blocks have {block} tokens; that must divide {PAGE_SIZE} and {budget}")
        parts = (
            {"q_proj": heads * size, "k_proj": size} if checkpoint.is_gguf else {"index_qk_proj": (heads + 1) * size}
        )
        projection = Linear.load(weights, parts, config.hidden_size)
        q_norm, k_norm = (RmsNorm.load(weights / f"{name}_layernorm", config, size) for name in "qk")
        return cls(SideRows(size, block), budget, projection, q_norm, k_norm)

    @property
    def side_rows(self) -> tuple[SideRows, SideRows]:
        return self.keys._replace(block=1), self.keys

    def store(self, x: Input, batch: Batch, cache: Cache, rotary: Rotary) -> Tensor:
        """Store the step's keys, and return its queries."""
        (size, block), (token_keys, block_keys), step = self.keys, cache.side_rows, self._of_step(batch)
        q, k = self.projection(x).unflatten(1, (-1, size)).tensor_split([-1], 1)
        write_kv(k, None, token_keys, None, batch.pages.slots)
        members = embed(token_keys.view(-1, block * size), step["blocks"], k.dtype).view(-1, block, size)
        pooled = self.k_norm.apply(members.mean(1, keepdim=True))
        pooled = rope_by_table(pooled, *rotary.of(batch, block))
        write_kv(pooled, None, block_keys, None, step["blocks"])
        return q

    def __call__(self, x: Input, batch: Batch, cache: Cache, rotary: Rotary) -> Tensor | None:
        """Store the step's keys, and give each query's slots. None if no sequence is long enough to leave any out."""
        q, table = self.store(x, batch, cache, rotary), batch.pages.block_table
        block, block_keys = self.keys.block, cache.side_rows[1]
        if table.shape[1] * PAGE_SIZE <= self.budget:
            return None
        q = rope_by_table(self.q_norm.apply(q), *rotary.of(batch)).to(block_keys.dtype)
        chosen, sequences = self.budget // block, batch.sequence_of_each_token()
        return top_keys(q, block_keys[:, :, 0], table, sequences, batch.positions, chosen, block_size=block)

    def _of_step(self, batch: Batch) -> Tensors:
        """What all such layers need of each token. Only a block's last token has a place among the blocks."""
        step, block = batch.schedules.setdefault(self.keys, {}), self.keys.block
        if not step:
            slots = batch.pages.slots
            step["blocks"] = torch.where(slots % block == block - 1, slots // block, -1)
        return step
