"""The log probabilities of a step's tokens, as the model gave them: before any penalty, schema or temperature."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tilewave.engine.request import Logprobs
from tilewave.runtime.transfers import download, upload


class StepLogprobs:
    """Made before sampling changes the logits, told the tokens after it, and read once the step has ended."""

    def __init__(self, logits: Tensor, top_counts: Mapping[int, int]) -> None:
        """`top_counts` has, for each row that wants them, how many of the likeliest tokens to report."""
        self._counts = {row: min(count, logits.shape[1]) for row, count in top_counts.items()}
        self._places = {row: place for place, row in enumerate(self._counts)}
        self._rows = upload(list(self._counts), torch.int64, logits.device)
        self._all = logits[self._rows].log_softmax(1)

    def choose(self, tokens: Tensor) -> None:
        chosen = self._all.gather(1, tokens[self._rows, None].long().clamp(min=0))
        self._results = [download(result) for result in (chosen, *self._all.topk(max(self._counts.values())))]
        del self._all

    def of(self, row: int) -> Logprobs | None:
        if row not in self._counts:
            return None
        (chosen,), values, tokens = (result[self._places[row]].tolist() for result in self._results)
        return Logprobs(chosen, list(zip(tokens, values, strict=True))[: self._counts[row]])
