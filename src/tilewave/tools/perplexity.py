"""Perplexity by llama-perplexity's method, and how far a KV cache format moves the predictions."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tilewave import checkpoints
from tilewave.checkpoints.tokenizer import Tokenizer
from tilewave.engine.core import Engine
from tilewave.engine.native_runner import NativeRunner
from tilewave.errors import InvalidValueError
from tilewave.layers.cache import CacheFormat
from tilewave.loading.blueprint import Blueprint
from tilewave.loading.options import LoadOptions
from tilewave.model import Model

_ROWS_AT_ONCE = 64  # of logits, in float64


class Scores(NamedTuple):
    """In nats, for each scored token of a chunk."""

    surprise: Tensor
    divergence: Tensor | None  # of the predictions from those with a plain KV cache


class Scorer:
    def __init__(self, name: str, options: LoadOptions) -> None:
        checkpoint = checkpoints.find(name)
        self._blueprint = Blueprint.of(checkpoint, options)
        self._tokenizer: Tokenizer = checkpoint.tokenizer()

    def chunks(self, text: str, size: int, most: int | None) -> list[list[int]]:
        """Each begins with the start token, if the model has one, in place of its own first."""
        tokens, start = self._tokenizer.encode(text), self._tokenizer.start
        if len(tokens) < size:
            raise InvalidValueError(f"the text has {len(tokens)} tokens, and one chunk takes {size}; lower -c")
        firsts = range(0, len(tokens) - size + 1, size)[:most]
        return [start + tokens[first + len(start) : first + size] for first in firsts]

    def scores(self, chunks: list[list[int]]) -> Iterator[Scores]:
        """The first half of a chunk is only context."""
        size, skeleton = len(chunks[0]), self._blueprint.skeleton
        runners = [
            replace(self._blueprint, options=replace(self._blueprint.options, context=size, sequences=1)).runner([])
        ]
        if any(self._blueprint.options.cache_formats()):
            plain_format = CacheFormat.of(None, None, skeleton.cache_specs, skeleton.dtype)
            runners.append(NativeRunner(runners[0].decoder, plain_format, runners[0].limits))
        models = [Model(Engine(runner, prefix_cache=False), self._tokenizer) for runner in runners]
        for chunk in chunks:
            logits, *plain = (model.logits(chunk)[size // 2 : -1] for model in models)
            following = torch.tensor(chunk[size // 2 + 1 :], device=logits.device)
            surprise = torch.nn.functional.cross_entropy(logits, following, reduction="none")
            yield Scores(surprise.cpu().double(), _divergence(plain[0], logits) if plain else None)


def _divergence(truth: Tensor, logits: Tensor) -> Tensor:
    parts = []
    for rows in zip(truth.split(_ROWS_AT_ONCE), logits.split(_ROWS_AT_ONCE), strict=True):
        p, q = (part.double().log_softmax(-1) for part in rows)
        parts.append((p.exp() * (p - q)).sum(-1).cpu())
    return torch.cat(parts)


def mean_and_error(parts: list[Tensor]) -> tuple[float, float]:
    values = torch.cat(parts)
    return values.mean().item(), values.std().item() / math.sqrt(len(values))
