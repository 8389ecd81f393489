"""What the engine needs of a network that drafts tokens for a decoder, which is its target."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Any

import torch
from torch import Tensor

from tilewave.layers.batch import Batch
from tilewave.layers.cache import CacheSpec
from tilewave.layers.linear import Linear
from tilewave.layers.norm import Normed

Guesses = Generator[Tensor | Normed, Tensor, None]  # it yields each depth's input to `head`, and is sent its tokens


class DraftNetwork(ABC):
    """Its caches are further layers of the target's, so they share its pages, its prefix cache and its rollback."""

    head: Linear
    cache_specs: list[CacheSpec]
    width: int  # of its layers
    carried_size = 0  # of the state that it needs from each sequence's last token
    tapped_layers: tuple[int, ...] = ()  # of the target, whose inputs it reads from `Batch.carried`
    block_tokens: int | None = None  # the most that it drafts, if one pass gives them all

    @abstractmethod
    def follow(self, batch: Batch, hidden: Tensor, carried: Tensor, caches: list[Any]) -> Tensor | None:
        """Fill its caches for a step that the target has run. Returns the state of each token, if it carries one.

        `hidden` is the target's [T, hidden_size], and `carried` [B, carried_size] is from before the step.
        """

    @abstractmethod
    def guesses(self, batch: Batch, carried: Tensor, caches: list[Any]) -> Guesses:
        """For a step that is about to verify them, in which only each sequence's first token is known yet."""


def starts_of(batch: Batch) -> Tensor:
    """[B]: the tokens that each sequence had before this step."""
    assert batch.cu_seqlens is not None
    return batch.seq_lens - batch.cu_seqlens.diff()


def places_by_depth(batch: Batch) -> Tensor:
    """[max_query_len, B]: where each sequence has its token of that depth, or T if it has none."""
    assert batch.cu_seqlens is not None
    places = batch.cu_seqlens[:-1] + torch.arange(batch.max_query_len, device=batch.tokens.device)[:, None]
    return torch.where(places < batch.cu_seqlens[1:], places, len(batch.tokens))


def first_tokens(batch: Batch) -> Tensor:
    """[B]. That of padding may be any."""
    return select_rows(batch.tokens, places_by_depth(batch)[0].clamp(max=len(batch.tokens) - 1))


def first_rope_positions(batch: Batch) -> Tensor:
    """[B]."""
    return select_rows(batch.rope_positions, places_by_depth(batch)[0].clamp(max=len(batch.tokens) - 1))


def with_spare_row(x: Tensor) -> Tensor:
    """For what is put at the place T."""
    return torch.cat([x, x[:1]])


def select_rows(source: Tensor, rows: Tensor) -> Tensor:
    """On the meta device, PyTorch's indexing would spend seconds importing its compiler."""
    return source.new_empty(len(rows), *source.shape[1:]) if source.is_meta else source.index_select(0, rows)


def put_rows(target: Tensor, rows: Tensor, values: Tensor) -> None:
    if not target.is_meta:
        target.index_copy_(0, rows.long(), values)
