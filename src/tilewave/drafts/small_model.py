"""A smaller model with the target's vocabulary."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from tilewave import models
from tilewave.checkpoints.weights import WeightLoader
from tilewave.errors import ModelError
from tilewave.layers.batch import Batch
from tilewave.layers.cache import PagedKV, SharedKV
from tilewave.layers.decoder import Decoder
from tilewave.layers.draft import DraftNetwork, Guesses, places_by_depth, put_rows, select_rows, with_spare_row

_MOST_PADDING = 1024  # by which the sizes of one vocabulary differ among a family's models


class SmallModel(DraftNetwork):
    def __init__(self, weights: WeightLoader, target: Decoder) -> None:
        checkpoint = weights.checkpoint
        if (architecture := models.architecture(checkpoint)) is None:
            name = checkpoint.settings.get("model_type")
            raise ModelError(f"{checkpoint.description}: tilewave cannot draft with the architecture {name!r:.40}")
        decoder = self._decoder = architecture.build(weights)
        size, wanted = decoder.config.vocab_size, target.config.vocab_size
        if abs(size - wanted) > min(_MOST_PADDING, wanted // 100):
            raise ModelError(f"the draft {checkpoint.description} has {size} tokens, and the model has {wanted}")
        if any(isinstance(spec, PagedKV) and spec.rotary.varies for spec in decoder.cache_specs):
            raise ModelError(f"{checkpoint.description} scales RoPE by the sequence's length, so it cannot draft")
        self.head, self.width, before = decoder.head, decoder.config.hidden_size, len(target.blocks)
        self.cache_specs = [
            SharedKV(spec.layer + before) if isinstance(spec, SharedKV) else spec for spec in decoder.cache_specs
        ]

    def follow(self, batch: Batch, hidden: Tensor, carried: Tensor, caches: list[Any]) -> None:
        blind = batch.images and batch.images._replace(runs=[])
        self._decoder(replace(batch, schedules={}, carried={}, images=blind), caches)

    def guesses(self, batch: Batch, carried: Tensor, caches: list[Any]) -> Guesses:
        """Each pass runs over all the step's places and commits nothing, so recurrent states stay as they are."""
        count, places, tokens = len(batch.tokens), places_by_depth(batch), with_spare_row(batch.tokens)
        for following, read in zip(places[1:], places.clamp(max=count - 1), strict=False):
            hidden = self._decoder(replace(batch, tokens=tokens[:count], carried={}, commits=[]), caches)
            put_rows(tokens, following, (yield self._decoder.norm(select_rows(hidden, read))))
