"""The repetition, presence and frequency penalties, from counts of tokens that stay on the device."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tilewave.engine.request import Chunk, Request
from tilewave.ops.prepare import SequenceTable
from tilewave.runtime.transfers import upload

_IN_PROMPT, _IN_REPLY = 1, 2  # what a token's entry gets for being in the prompt, and for each time in the reply
_MOST_PENALTY = 1e20  # a larger one chooses the same tokens, and could overflow float32


class Penalties:
    """A row of logits that follows drafts is penalized as if they had been accepted, which is when it counts."""

    def __init__(self, vocabulary: int, table: SequenceTable) -> None:
        self._table = table
        self._device = table.computed.device
        self._seen = torch.zeros(0, vocabulary, dtype=torch.int32, device=self._device)  # by row of the table
        self._places: Tensor | None = None  # of this step's penalized rows

    def apply(self, logits: Tensor, chunks: Sequence[Chunk]) -> None:
        self._places = None
        if not (rows := list(self._penalized_rows(chunks))):
            return
        self._places = upload([place for place, _ in rows], torch.int64, self._device)
        indices, _, table_rows, depths = self._places.unbind(1)
        seen = self._seen[table_rows]
        if any(chunk.drafts for chunk in chunks):
            drafts = self._table.next_tokens[table_rows, 1:].long().clamp(0, seen.shape[1] - 1)
            is_before = torch.arange(drafts.shape[1], device=self._device) < depths[:, None]
            seen.scatter_add_(1, drafts, _IN_REPLY * is_before.int())
        repetition, presence, frequency = upload([factors for _, factors in rows], torch.float32, self._device).split(
            1, 1
        )
        values = logits[indices]
        values = torch.where(seen > 0, torch.where(values > 0, values / repetition, values * repetition), values)
        logits[indices] = values - presence * (seen >= _IN_REPLY) - frequency * (seen // _IN_REPLY)

    def count(self, sampled: Tensor, counts: Tensor) -> None:
        """Add the step's tokens that stand."""
        if self._places is not None:
            indices, chunks, table_rows, depths = self._places.unbind(1)
            entries = table_rows * self._seen.shape[1] + sampled[indices].clamp(min=0)
            self._seen.view(-1).index_add_(0, entries, _IN_REPLY * (depths < counts[chunks]).int())

    def _penalized_rows(self, chunks: Sequence[Chunk]) -> Iterator[tuple[tuple[int, ...], tuple[float, ...]]]:
        """Each one's index, chunk, row of the table and depth in the draft; and its three penalties."""
        first = 0
        for number, chunk in enumerate(chunks):
            options = chunk.request.sampling
            if chunk.samples and options and options.penalizes:
                if not chunk.in_table:
                    self._recount(chunk.request)
                repetition = min(max(options.repetition_penalty, 1 / _MOST_PENALTY), _MOST_PENALTY)
                added = options.presence_penalty, options.frequency_penalty
                factors = repetition, *(min(max(value, -_MOST_PENALTY), _MOST_PENALTY) for value in added)
                yield from (
                    ((first + depth, number, chunk.request.row, depth), factors) for depth in range(1 + chunk.drafts)
                )
            first += 1 + chunk.drafts

    def _recount(self, request: Request) -> None:
        """When a request first samples in its row. The host knows all its tokens then."""
        if request.row >= len(self._seen):
            rows = min(2 * request.row + 1, len(self._table.computed))
            self._seen = torch.cat([self._seen, self._seen.new_zeros(rows - len(self._seen), self._seen.shape[1])])
        tokens = upload(request.tokens, torch.int64, self._device)
        seen = self._seen[request.row].zero_().index_fill_(0, tokens[: request.prompt_length], _IN_PROMPT)
        reply = tokens[request.prompt_length :]
        seen.index_add_(0, reply, torch.full_like(reply, _IN_REPLY, dtype=seen.dtype))
