"""Chooses the next token, on the device."""

from typing import Any

import torch
from torch import Tensor

from tilewave.runtime.arguments import integer, number


class Sampler:
    """Applies the temperature, then top-k, top-p and min-p, as transformers does."""

    def __init__(self, temperature: Any, top_k: Any, top_p: Any, min_p: Any, seed: Any) -> None:
        self.temperature = number("temperature", temperature, least=0)
        self.top_k = integer("top_k", top_k, least=0)
        self.top_p = number("top_p", top_p, least=0, most=1)
        self.min_p = number("min_p", min_p, least=0, most=1)
        self._random = torch.Generator()
        if seed is None:
            self._random.seed()
        else:
            self._random.manual_seed(integer("seed", seed, least=0, most=2**63))

    def weights(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """For logits [B, vocabulary]: the candidates' unnormalised weights, largest first, and their tokens."""
        logits, tokens = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
        weights = ((logits - logits[:, :1]) / max(self.temperature, 1e-30)).softmax(-1)
        dropped = weights < self.min_p * weights[:, :1]
        if self.top_p < 1:
            dropped[:, 1:] |= weights.cumsum(-1)[:, :-1] >= self.top_p
        return weights.masked_fill(dropped, 0.0), tokens

    def __call__(self, logits: Tensor) -> Tensor:
        if self.temperature == 0:
            return logits.argmax(-1)
        weights, tokens = self.weights(logits)
        # The draws come from the CPU, so that a seed means the same on every device.
        draws = torch.rand(len(logits), 1, generator=self._random).to(logits.device, non_blocking=True)
        totals = weights.cumsum(-1)
        return tokens.gather(1, (totals < draws * totals[:, -1:]).sum(-1, keepdim=True))[:, 0]
