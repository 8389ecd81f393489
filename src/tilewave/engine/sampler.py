"""Chooses a step's tokens on the device, each by its own request's settings."""

import os
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from tilewave.engine.request import Chunk, Request, Sampling
from tilewave.ops.sample import sample
from tilewave.ops.sample.problem import Row

_LEAST_TEMPERATURE, _MOST_TEMPERATURE = 1e-30, 1e30  # what float32 can divide by


class Sampler:
    def __init__(self, vocabulary: int, device: torch.device, backend: str | None) -> None:
        self._vocabulary = vocabulary
        self._device = device
        self._backend = backend
        # For the penalties, by slot: twice a token's count in the reply, plus 1 if it is in the prompt.
        self._seen = torch.zeros(0, vocabulary, dtype=torch.int32, device=device)
        self._owners: WeakValueDictionary[int, Request] = WeakValueDictionary()

    def settings(self, chunks: Sequence[Chunk]) -> Tensor:
        """A row for each chunk. One that does not sample takes the likeliest token, which nobody reads."""
        return self._upload([self._row(chunk) if chunk.samples else Row() for chunk in chunks], torch.float32)

    def __call__(self, logits: Tensor, chunks: Sequence[Chunk], settings: Tensor, out: Tensor) -> None:
        """Fill `out` [chunks] from `logits` [chunks, vocabulary], which may be changed."""
        penalized = {
            row: (chunk.request, sampling)
            for row, chunk in enumerate(chunks)
            if chunk.samples and (sampling := chunk.request.sampling) and sampling.penalizes
        }
        if not penalized:
            sample(logits, settings, out, backend=self._backend)
            return
        for request, _ in penalized.values():
            self._count_tokens(request)
        rows, slots = self._upload([(row, own.slot) for row, (own, _) in penalized.items()], torch.int64).unbind(1)
        logits[rows] = self._penalize(logits[rows], self._seen[slots], [rules for _, rules in penalized.values()])
        sample(logits, settings, out, backend=self._backend)
        self._seen[slots, out[rows].long()] += 2

    def forbid(self, logits: Tensor, allowed: Mapping[int, np.ndarray]) -> None:
        """In these rows, leave only the tokens whose bit is set."""
        rows, bits = (
            self._upload(list(allowed), torch.int64),
            self._upload(np.stack(list(allowed.values())), torch.uint8),
        )
        each = bits[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=self._device) & 1
        logits[rows] = logits[rows].masked_fill(each.flatten(1)[:, : self._vocabulary] == 0, -torch.inf)

    def _row(self, chunk: Chunk) -> Row:
        """With a seed the key depends on the token's place in the reply, and not on batches or on recomputing."""
        rules = chunk.request.sampling
        if rules is None or rules.temperature == 0:
            return Row()
        place = f"{rules.seed} {rules.repeat} {chunk.end - chunk.request.prompt_length}"
        bits = os.urandom(3) if rules.seed is None else blake2b(place.encode(), digest_size=3).digest()
        temperature = min(max(rules.temperature, _LEAST_TEMPERATURE), _MOST_TEMPERATURE)
        return Row(temperature, min(rules.top_k, self._vocabulary), rules.top_p, rules.min_p, int.from_bytes(bits))

    def _penalize(self, logits: Tensor, seen: Tensor, rules: list[Sampling]) -> Tensor:
        penalties = [(own.repetition_penalty, own.presence_penalty, own.frequency_penalty) for own in rules]
        repetition, presence, frequency = self._upload(penalties, torch.float32).split(1, 1)
        logits = torch.where(seen > 0, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
        return logits - presence * (seen > 1) - frequency * (seen >> 1)

    def _count_tokens(self, request: Request) -> None:
        """Fill a slot's counts when a request first samples there. No token of it is awaited then."""
        if self._owners.get(request.slot) is request:
            return
        for slot in [slot for slot, owner in self._owners.items() if owner is request]:
            del self._owners[slot]
        self._owners[request.slot] = request
        if request.slot >= len(self._seen):
            more = self._seen.new_zeros(2 * request.slot + 1 - len(self._seen), self._vocabulary)
            self._seen = torch.cat([self._seen, more])
        tokens = self._upload(request.tokens, torch.int64)
        seen = self._seen[request.slot].zero_().index_fill_(0, tokens[: request.prompt_length], 1)
        reply = tokens[request.prompt_length :]
        seen.index_add_(0, reply, torch.full_like(reply, 2, dtype=seen.dtype))

    def _upload(self, values: Sequence[object] | np.ndarray, dtype: torch.dtype) -> Tensor:
        """A copy that does not wait for the steps under way."""
        pinned = self._device.type == "cuda"
        host = torch.tensor(values, dtype=dtype, device="cpu")
        return (host.pin_memory() if pinned else host).to(self._device, non_blocking=pinned)
