"""The log probabilities of a step's tokens, as the model gave them: before any penalty, schema or temperature."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tilewave.engine.request import Chunk, Logprobs
from tilewave.runtime.transfers import download, upload

_ROWS = 64  # that are scored at a time, so that this takes little memory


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


def prompt_logprobs(chunk: Chunk, logits: Tensor) -> list[Logprobs]:
    """Of the token that follows each of the chunk's, as far as the prompt goes."""
    request, scores = chunk.request, list[Logprobs]()
    following = request.tokens[chunk.start + 1 : min(chunk.end + 1, request.prompt_length)]
    for first in range(0, len(following), _ROWS):
        tokens = torch.tensor(following[first : first + _ROWS], device=logits.device)
        rows = logits[first : first + len(tokens)].log_softmax(1)
        top = rows.topk(min(request.top_logprobs or 0, rows.shape[1]))
        results = rows.gather(1, tokens[:, None])[:, 0].tolist(), top.indices.tolist(), top.values.tolist()
        scores += (Logprobs(chosen, list(zip(*pairs, strict=True))) for chosen, *pairs in zip(*results, strict=True))
    return scores
