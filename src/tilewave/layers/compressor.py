"""Compresses each block of a layer's tokens into one key, by a softmax for each channel."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.batch import Batch, Pages
from tilewave.layers.cache import PAGE_SIZE, SideRows
from tilewave.layers.config import Config
from tilewave.layers.draft import select_rows
from tilewave.layers.linear import Linear
from tilewave.layers.norm import Input, RmsNorm
from tilewave.layers.rotary import Rotary
from tilewave.ops.cache import write_kv
from tilewave.ops.embed import embed
from tilewave.ops.rope import rope_by_table
from tilewave.runtime.tensor_spec import Tensors


@dataclass(frozen=True)
class Compressor:
    """Each token's value and gate wait in the layer's window until their block ends, so drafts need no rollback.

    If blocks overlap, a token has two of each: the first for the next block, and the second for its own.
    """

    keys: SideRows
    span: int  # the tokens that a key is made of
    projection: Linear
    bias: Tensor  # of the gates, by a token's place in its block
    norm: RmsNorm

    @classmethod
    def load(cls, weights: WeightLoader, config: Config, keys: SideRows, *, overlaps: bool) -> Self:
        width = keys.size * (1 + overlaps)
        projection = Linear.load(weights, {"wkv": width, "wgate": width}, config.hidden_size)
        bias = weights.tensor("ape", keys.block, width, dtype=torch.float32)
        return cls(
            keys, keys.block * (1 + overlaps), projection, bias, RmsNorm.load(weights / "norm", config, keys.size)
        )

    @property
    def side_rows(self) -> tuple[SideRows, SideRows]:
        return SideRows(2 * self.bias.shape[1], 1), self.keys

    def __call__(self, x: Input, batch: Batch, window: Pages, waiting: Tensor, keys: Tensor, rotary: Rotary) -> None:
        """Store the keys of the blocks that end in this step."""
        write_kv(self.projection(x)[:, None], None, waiting, None, window.slots)
        step, (size, block) = self._ending_blocks(batch, window), self.keys
        members = embed(waiting.flatten(0, 2), step["members"].flatten(), torch.float32)
        values, gates = members.view(-1, self.span // block, block, 2, self.bias.shape[1]).unbind(3)
        values, gates = (_own_halves(both, size) for both in (values, gates + self.bias))
        weights = gates.masked_fill(step["members"][:, :, None] < 0, -torch.inf).softmax(1)
        pooled = self.norm.apply((values.masked_fill(weights == 0, 0) * weights).sum(1, keepdim=True))
        pooled = rope_by_table(pooled, step["starts"], *rotary.of(batch)[1:])
        write_kv(pooled, None, keys, None, step["slots"])

    def _ending_blocks(self, batch: Batch, window: Pages) -> Tensors:
        """As many as could end in a step of this shape. Those that do not have slot -1."""
        step, block = batch.schedules.setdefault((Compressor, self.keys.block, self.span), {}), self.keys.block
        if not step:
            is_end = (batch.positions % block == block - 1) & (batch.pages.slots >= 0)
            ends = (~is_end).int().argsort()[: len(is_end) // block + len(batch.seq_lens)]
            last, slots, is_end = (select_rows(values, ends) for values in (batch.positions, batch.pages.slots, is_end))
            step["starts"], step["slots"] = last - (block - 1), torch.where(is_end, slots // min(block, PAGE_SIZE), -1)
            positions = last[:, None] + torch.arange(1 - self.span, 1, device=last.device)
            table = select_rows(window.block_table, select_rows(batch.sequence_of_each_token(), ends))
            pages = table.gather(1, (positions // PAGE_SIZE).clamp(0, table.shape[1] - 1))
            step["members"] = torch.where(positions >= 0, pages * PAGE_SIZE + positions % PAGE_SIZE, -1)
        return step


def _own_halves(both: Tensor, size: int) -> Tensor:
    """[keys, blocks, tokens, blocks x size] -> [keys, blocks x tokens, size]."""
    return torch.cat([tokens[..., part * size :][..., :size] for part, tokens in enumerate(both.unbind(1))], 1)
