"""Perplexity by llama-perplexity's method, and how far a cache format moves the predictions."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tilewave import checkpoints
from tilewave.checkpoints.tokenizer import Tokenizer
from tilewave.engine.core import Engine
from tilewave.engine.native_runner import NativeRunner
from tilewave.engine.runner import Limits
from tilewave.errors import InvalidValueError
from tilewave.formats.table import Format
from tilewave.layers.cache import CacheFormat
from tilewave.loading import Blueprint, activation_type
from tilewave.model import Model

_ROWS_AT_ONCE = 64  # of logits, in float64


class Scores(NamedTuple):
    """In nats, for each scored token of a chunk."""

    surprise: Tensor
    divergence: Tensor | None  # of the predictions from those with a plain cache


class Scorer:
    def __init__(
        self,
        name: str,
        formats: tuple[Format | None, Format | None],
        device: torch.device,
        dtype: str | None,
        backend: str | None,
    ) -> None:
        checkpoint = checkpoints.find(name)
        self._blueprint = Blueprint.of(checkpoint, device, activation_type(dtype, device, checkpoint, formats), backend)
        self._tokenizer: Tokenizer = checkpoint.tokenizer()
        self._formats = formats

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
        limits = Limits(size, sequences=1)
        choices = dict.fromkeys([self._formats, (None, None)])
        formats = [CacheFormat.of(k, v, skeleton.cache_specs, skeleton.dtype) for k, v in choices]
        decoder = self._blueprint.load(formats[0], limits, [])
        runners = [NativeRunner(decoder, format, limits) for format in formats]
        models = [Model(Engine(runner, prefix_cache=False), self._tokenizer) for runner in runners]
        for chunk in chunks:
            own, *plain = (model.logits(chunk)[size // 2 : -1] for model in models)
            following = torch.tensor(chunk[size // 2 + 1 :], device=own.device)
            surprise = torch.nn.functional.cross_entropy(own, following, reduction="none")
            yield Scores(surprise.cpu().double(), _divergence(plain[0], own) if plain else None)


def _divergence(truth: Tensor, logits: Tensor) -> Tensor:
    parts = []
    for rows in zip(truth.split(_ROWS_AT_ONCE), logits.split(_ROWS_AT_ONCE), strict=True):
        p, q = (own.double().log_softmax(-1) for own in rows)
        parts.append((p.exp() * (p - q)).sum(-1).cpu())
    return torch.cat(parts)


def mean_and_error(parts: list[Tensor]) -> tuple[float, float]:
    values = torch.cat(parts)
    return values.mean().item(), values.std().item() / math.sqrt(len(values))
