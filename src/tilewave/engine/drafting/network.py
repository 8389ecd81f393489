"""Drafts with a network, which follows every step of its target."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewave.engine.drafting.drafter import Offer
from tilewave.engine.request import Chunk, Request
from tilewave.layers.batch import Batch
from tilewave.layers.decoder import Decoder
from tilewave.layers.draft import DraftNetwork, put_rows, select_rows
from tilewave.ops.prepare import SequenceTable

COMMON_TOKENS = 2**16  # a vocabulary's first, which are mostly its commonest

_RECENT = 64  # tokens, by which it judges whether a request keeps to those
_MOST_RARE = 6


class NetworkDrafter:
    """Most of a draft's time goes to the output matrix. So it reads only the common tokens' rows, while those will do.

    Padding has the sequence table's spare last row. `run` takes a depth and that choice, and has `draft` queued.
    """

    def __init__(
        self, network: DraftNetwork, target: Decoder, table: SequenceTable, run: Callable[[int, bool], None]
    ) -> None:
        self.network = network
        self._table = table
        self._run = run
        self._vocabulary = target.config.vocab_size
        self._most = min(table.next_tokens.shape[1] - 1, network.block_tokens or 2**31)
        self._carried = torch.zeros(len(table.computed), network.carried_size, dtype=target.dtype, device=target.device)
        self._pass_cost = len(network.cache_specs) / len(target.blocks) * network.width / target.config.hidden_size
        head = network.head
        is_plain = len(head.weights) == 1 and head.bias is None and head.scales is None
        self.has_short_head = is_plain and self._vocabulary > 2 * COMMON_TOKENS
        self._short_head = replace(head, weights=[head.weights[0][:COMMON_TOKENS]]) if self.has_short_head else head

    def offer(self, request: Request) -> Offer:
        return Offer("network", 0.7, self._most)

    def cost(self, tokens: int) -> float:
        return 0.03 * tokens + self._pass_cost * (2 if self.network.block_tokens else tokens)

    def propose(self, chunks: Sequence[Chunk]) -> None:
        recent = (chunk.request.tokens[-_RECENT:] for chunk in chunks)
        rare = sum(token >= COMMON_TOKENS for tokens in recent for token in tokens) if self.has_short_head else 0
        self._run(max(chunk.drafts for chunk in chunks), self.has_short_head and rare <= _MOST_RARE * len(chunks))

    def begin(self, chunks: Sequence[Chunk]) -> None:
        """Before a step: a request that has just taken a row must not find the state of the one before."""
        for chunk in chunks:
            if chunk.is_first and self.network.carried_size:
                self._carried[chunk.request.row].zero_()

    def follow(self, batch: Batch, rows: Tensor, hidden: Tensor, caches: list[Any]) -> None:
        states = self.network.follow(batch, hidden, select_rows(self._carried, rows), caches)
        if states is None:
            return
        if batch.cu_seqlens is None:
            put_rows(self._carried, rows, states)
        elif batch.kept is None:
            self._carry(rows, states, batch.cu_seqlens[1:], kept=None)
        else:
            batch.commits.append(partial(self._carry, rows, states, batch.cu_seqlens[:-1]))

    def draft(self, batch: Batch, rows: Tensor, caches: list[Any], depth: int, is_short: bool) -> None:
        head, drafts = self._short_head if is_short else self.network.head, list[Tensor]()
        guesses = self.network.guesses(batch, select_rows(self._carried, rows), caches)
        for _ in range(depth):
            logits = head(guesses.send(drafts[-1]) if drafts else next(guesses))
            drafts.append(logits[:, : self._vocabulary].argmax(1).int())
        put_rows(self._table.next_tokens[:, 1 : 1 + depth], rows, torch.stack(drafts, 1))

    def _carry(self, rows: Tensor, states: Tensor, offsets: Tensor, *, kept: Tensor | None) -> Tensor:
        last = (offsets if kept is None else offsets + kept).clamp(1, len(states)) - 1
        put_rows(self._carried, rows, select_rows(states, last))
        return self._carried
