"""Chooses a step's tokens on the device, each by its own request's settings."""

import os
from collections.abc import Collection, Mapping, Sequence
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tilewave.engine.grammar import mask_bytes
from tilewave.engine.penalties import Penalties
from tilewave.engine.request import Chunk
from tilewave.ops.prepare import SequenceTable
from tilewave.ops.sample import sample
from tilewave.ops.sample.problem import Row
from tilewave.runtime.preference import Preference, preferring
from tilewave.runtime.transfers import upload

_LEAST_TEMPERATURE, _MOST_TEMPERATURE = 1e-30, 1e30  # what float32 can divide by
_KEY = Row._fields.index("key")


class LogitRow(NamedTuple):
    chunk: Chunk
    depth: int  # the chunk's drafts that come before the token that this row scores


def logit_rows(chunks: Sequence[Chunk]) -> list[LogitRow]:
    return [LogitRow(chunk, depth) for chunk in chunks for depth in range(1 + chunk.drafts)]


class Sampler:
    def __init__(
        self, vocabulary: int, table: SequenceTable, suppressed: Collection[int], preference: Preference
    ) -> None:
        """`suppressed` are tokens that the model's files say it must never write."""
        self._vocabulary = vocabulary
        self._table = table
        self._device = table.computed.device
        self._preference = preference
        self._suppressed = torch.tensor([token for token in suppressed if token < vocabulary], device=self._device)
        self.penalties = Penalties(vocabulary, table)

    def settings(self, rows: Sequence[LogitRow]) -> Tensor:
        """A row that does not sample takes the likeliest token, which nobody reads."""
        settings = upload([self._settings(row) for row in rows], torch.float32, self._device)
        if unsure := {index: row for index, row in enumerate(rows) if row.chunk.slack and _is_seeded(row.chunk)}:
            self._correct_keys(settings, unsure)
        return settings

    def __call__(self, logits: Tensor, chunks: Sequence[Chunk], settings: Tensor, out: Tensor) -> None:
        """Fill `out` [rows] from `logits` [rows, vocabulary], which may be changed."""
        if len(self._suppressed):
            logits.index_fill_(1, self._suppressed, -torch.inf)
        self.penalties.apply(logits, chunks)
        if any(chunk.request.logit_bias for chunk in chunks):
            self._add_biases(logits, logit_rows(chunks))
        with preferring(self._preference):
            sample(logits, settings, out)

    def forbid(self, logits: Tensor, allowed: Mapping[int, np.ndarray]) -> None:
        """In these rows, leave only the tokens whose bit is set."""
        rows = upload(list(allowed), torch.int64, self._device)
        bits = upload(
            np.stack([mask[: mask_bytes(self._vocabulary)] for mask in allowed.values()]), torch.uint8, self._device
        )
        each = bits[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=self._device) & 1
        logits[rows] = logits[rows].masked_fill(each.flatten(1)[:, : self._vocabulary] == 0, -torch.inf)

    def _add_biases(self, logits: Tensor, rows: Sequence[LogitRow]) -> None:
        biases = [row.chunk.request.logit_bias for row in rows]
        places = upload([(row, token) for row, bias in enumerate(biases) for token in bias], torch.int64, self._device)
        values = upload([value for bias in biases for value in bias.values()], torch.float32, self._device)
        logits.index_put_(places.unbind(1), logits[places.unbind(1)] + values)

    def _settings(self, row: LogitRow) -> Row:
        options = row.chunk.request.sampling
        if not row.chunk.samples or options is None or options.temperature == 0:
            return Row()
        temperature = min(max(options.temperature, _LEAST_TEMPERATURE), _MOST_TEMPERATURE)
        return Row(temperature, min(options.top_k, self._vocabulary), options.top_p, options.min_p, _key(row))

    def _correct_keys(self, settings: Tensor, rows: Mapping[int, LogitRow]) -> None:
        """Only the device knows how many drafts the step before has rejected, so it picks among the possible keys."""
        most = max(row.chunk.slack for row in rows.values())
        keys = [[_key(row, rejected) for rejected in range(most + 1)] for row in rows.values()]
        places = [(index, row.chunk.request.row, row.chunk.start) for index, row in rows.items()]
        indices, table_rows, starts = upload(places, torch.int64, self._device).unbind(1)
        rejected = (starts - self._table.computed[table_rows]).clamp(0, most)
        settings[indices, _KEY] = upload(keys, torch.float32, self._device).gather(1, rejected[:, None])[:, 0]


def _is_seeded(chunk: Chunk) -> bool:
    options = chunk.request.sampling
    return options is not None and options.temperature > 0 and options.seed is not None


def _key(row: LogitRow, rejected: int = 0) -> int:
    """With a seed it depends on the token's place in the reply, and not on batches, drafts or preemption."""
    chunk, request = row.chunk, row.chunk.request
    if request.sampling is None or request.sampling.seed is None:
        return int.from_bytes(os.urandom(3))
    place = chunk.end - chunk.drafts + row.depth - rejected - request.prompt_length
    return int.from_bytes(blake2b(f"{request.sampling.seed} {request.repeat} {place}".encode(), digest_size=3).digest())
