"""The log probabilities of a step's tokens, as the model gave them: before any penalty, schema or temperature."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewave.engine.request import Chunk, Logprobs


class StepLogprobs:
    """Made before sampling changes the logits, told the tokens after it, and read once the step has ended."""

    def __init__(self, logits: Tensor, chunks: Sequence[Chunk]) -> None:
        asking = ((row, chunk.request.top_logprobs) for row, chunk in enumerate(chunks) if chunk.samples)
        self._counts = {row: min(count, logits.shape[1]) for row, count in asking if count is not None}
        self._places = {row: place for place, row in enumerate(self._counts)}
        if self._counts:
            rows = torch.tensor(list(self._counts), device="cpu", pin_memory=logits.is_cuda)
            self._rows = rows.to(logits.device, non_blocking=logits.is_cuda)
            self._all = logits[self._rows].log_softmax(1)

    def choose(self, tokens: Tensor) -> None:
        if self._counts:
            chosen = self._all.gather(1, tokens[self._rows, None].long().clamp(min=0))
            results = (chosen, *self._all.topk(max(self._counts.values())))
            self._results = [own.to("cpu", non_blocking=own.is_cuda) for own in results]
            del self._all

    def of(self, row: int) -> Logprobs | None:
        if row not in self._counts:
            return None
        (chosen,), values, tokens = (own[self._places[row]].tolist() for own in self._results)
        return Logprobs(chosen, list(zip(tokens, values, strict=True))[: self._counts[row]])
