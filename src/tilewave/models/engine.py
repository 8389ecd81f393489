"""Feeds a batch of sequences through the decoder: their pages, chunked prefill, and the captured decode step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tilewave.models.decoder import Decoder, Step
from tilewave.models.kv import Caching
from tilewave.models.memory import allocating
from tilewave.ops.attention import paged_attention
from tilewave.runtime.dispatch import explain
from tilewave.runtime.launch import ceil_div

PAGE_SIZE = 16
CHUNK_TOKENS = 2048  # the most prompt tokens in one pass, which bounds the activations
_HEADROOM = 512  # tokens that a sequence can grow by before the cache must


def _padded(field: list[int]) -> list[int]:
    """An even number of int64s, so that every field starts on 16 bytes. Another alignment would be another binary."""
    return field + [0] * (len(field) % 2)


@dataclass(frozen=True)
class Native:
    """tilewave's own decoder, as a `Model` uses it."""

    decoder: Decoder
    caching: Caching

    @property
    def device(self) -> torch.device:
        return self.decoder.norm.device

    @property
    def dtype(self) -> torch.dtype:
        return self.decoder.norm.dtype

    @property
    def vocabulary(self) -> int:
        return self.decoder.config.vocabulary

    def logits(self, tokens: list[int]) -> Tensor:
        engine = Engine(self.decoder, self.caching, [len(tokens)])
        return torch.cat([self.decoder.logits(hidden) for _, hidden in engine.prefill([tokens])])

    def engine(self, limits: list[int], idle: "Engine | None") -> "Engine":
        """A new engine, or the idle one if it can serve."""
        if idle is None or len(limits) > 1 or idle.rope != self.decoder.config.rope(limits[0]):
            return Engine(self.decoder, self.caching, limits)
        idle.limits = limits
        return idle


class Engine:
    """The cache of up to `limits[b]` tokens for each sequence b. It grows as they do."""

    def __init__(self, decoder: Decoder, caching: Caching, limits: Sequence[int], chunk: int | None = None) -> None:
        self._decoder, self._caching, self._device = decoder, caching, decoder.norm.device
        self._chunk = chunk or CHUNK_TOKENS
        self.limits = list(limits)
        self.tokens: list[list[int]] = [[] for _ in limits]  # what the cache holds
        self.rope = decoder.config.rope(max(limits))
        self._pages: list[list[int]] = [[] for _ in limits]
        self._cache: list[list[Any]] = [[] for _ in decoder.layers]
        self._table = torch.empty(0)
        self._graph: tuple[torch.cuda.CUDAGraph, Tensor, Tensor] | None = None

    def prefill(self, prompts: Sequence[Sequence[int]]) -> Iterator[tuple[list[int], Tensor]]:
        """Append tokens in chunks. Yields each sequence's count of tokens in a chunk, and the chunk's hidden states."""
        self.reserve([len(prompt) for prompt in prompts])
        rests = [list(prompt) for prompt in prompts]
        while any(rests):
            chunks, room = [], self._chunk
            for rest in rests:
                chunks.append(rest[:room])
                del rest[:room]
                room -= len(chunks[-1])
            counts = [len(chunk) for chunk in chunks]
            *fields, cu_seqlens = self._upload([*self._append(chunks), [0, *accumulate(counts)]])
            yield counts, self._decoder.hidden_states(self._step(fields, cu_seqlens, max(counts)), self._cache)

    def last_logits(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """Append one or more tokens to each sequence, and return the logits [B, vocabulary] after the last."""
        last: dict[int, Tensor] = {}
        for counts, hidden in self.prefill(prompts):
            last |= {b: hidden[end - 1].clone() for b, end in enumerate(accumulate(counts)) if counts[b]}
        return self._decoder.logits(torch.stack([last[b] for b in range(len(prompts))]))

    def decode(self, tokens: Sequence[int | None]) -> Tensor:
        """Append one token to each sequence that has not ended (None), and return the logits [B, vocabulary]."""
        self.reserve([token is not None for token in tokens])
        fields = self._append([None if token is None else [token] for token in tokens])
        if self._device.type != "cuda":
            return self._decode(self._upload(fields))
        graph, inputs, logits = self._graph or self._capture()
        inputs.copy_(torch.tensor([_padded(field) for field in fields]), non_blocking=True)
        graph.replay()
        return logits

    def warm_up(self, prompts: Sequence[Sequence[int]]) -> None:
        """Do the work that is no part of a prompt's own time: allocate, compile and capture."""
        self.reserve([len(prompt) for prompt in prompts])
        if self._device.type == "cuda" and self._graph is None:
            self._capture()
            batch = len(self.limits)
            # Which kernel multiplies quantized weights depends on the count of tokens. These write to no slot.
            count = max(batch, min(sum(map(len, prompts)), self._chunk))
            nowhere = [[0] * count, [0] * count, [-1] * count, [0] * batch]
            *fields, cu_seqlens = self._upload([*nowhere, [0] * batch + [count]])
            self._decoder.hidden_states(self._step(fields, cu_seqlens, count), self._cache)
            torch.cuda.synchronize(self._device)

    def backend(self) -> str:
        """The back end of this engine's attention."""
        config, batch = self._decoder.config, len(self.limits)
        q = torch.empty(batch, config.heads, config.head_size, dtype=self._caching.dtype, device=self._device)
        places = (self._table, self._table.new_empty(batch))
        return explain(paged_attention, q, *self._cache[0], *places, backend=self._decoder.backend).backend

    def _append(self, chunks: Sequence[Sequence[int] | None]) -> list[list[int]]:
        """Record new tokens. Returns their ids, positions and slots, and the lengths. None is a padding token."""
        rows, lengths = [], []
        for chunk, held, pages in zip(chunks, self.tokens, self._pages, strict=True):
            if chunk is None:
                rows.append((0, 0, -1))
            for position, token in enumerate(chunk or (), len(held)):
                rows.append((token, position, pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE))
            held += chunk or ()
            lengths.append(len(held) if chunk else 0)
        return [*map(list, zip(*rows, strict=True)), lengths]

    def _upload(self, fields: list[list[int]]) -> list[Tensor]:
        """The fields on the device, in one copy."""
        padded = [_padded(field) for field in fields]
        parts = torch.tensor([n for field in padded for n in field], device=self._device).split(list(map(len, padded)))
        return [part[: len(field)] for part, field in zip(parts, fields, strict=True)]

    def _step(self, fields: Sequence[Any], cu_seqlens: Tensor | None, max_q_len: int) -> Step:
        tokens, positions, slots, seq_lens = fields
        return Step(tokens, positions, slots, seq_lens, cu_seqlens, self._table, max_q_len, self.rope, self._caching)

    def _decode(self, fields: Sequence[Tensor]) -> Tensor:
        return self._decoder.logits(self._decoder.hidden_states(self._step(fields, None, 1), self._cache))

    def _capture(self) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
        inputs = torch.tensor(
            [_padded(field) for field in self._append([None] * len(self.limits))], device=self._device
        )
        fields = inputs[:, : len(self.limits)].unbind()
        self._decode(fields)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            logits = self._decode(fields)
        self._graph = graph, inputs, logits
        return self._graph

    def reserve(self, counts: Sequence[int]) -> None:
        """Make room for `counts[b]` more tokens. Growing keeps every page where it is."""
        needs = [len(held) + count for held, count in zip(self.tokens, counts, strict=True)]
        if all(need <= len(pages) * PAGE_SIZE for need, pages in zip(needs, self._pages, strict=True)):
            return
        owned, total = [], sum(map(len, self._pages))
        for need, limit, pages in zip(needs, self.limits, self._pages, strict=True):
            extra = max(0, ceil_div(min(need + max(need // 4, _HEADROOM), limit), PAGE_SIZE) - len(pages))
            owned.append([*pages, *range(total, total + extra)])
            total += extra

        config = self._decoder.config
        page = (PAGE_SIZE, config.kv_heads, config.head_size)
        page_bytes = len(self._cache) * self._caching.bytes_for(torch.Size(page).numel())
        size, self._graph = (total - sum(map(len, self._pages))) * page_bytes, None
        advice = "use fewer or shorter prompts, or a q8_0 cache"
        with allocating(f"a cache of {total * PAGE_SIZE} tokens", size, self._device, advice):
            for layer in self._cache:
                grown = self._caching.new((total, *page), self._device)
                for new, old in zip(grown, layer, strict=False):
                    new[: len(old)] = old[:total]
                layer[:] = grown
        width = max(map(len, owned))
        self._pages = owned
        self._table = torch.tensor([[*own, *[0] * (width - len(own))] for own in owned], device=self._device).int()
