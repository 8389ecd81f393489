"""The block that Qwen3.5, GLM and DeepSeek ship for predicting several tokens.

Its row at a position takes that token and the target's state at the position before. Where that state is unknown, as at
a sequence's start or after a hit in the prefix cache, it is zero.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewave.checkpoints.checkpoint import Checkpoint
from tilewave.checkpoints.weights import WeightLoader
from tilewave.errors import ModelError
from tilewave.layers.attention import Attention
from tilewave.layers.batch import Batch
from tilewave.layers.decoder import Block, Decoder
from tilewave.layers.draft import DraftNetwork, Guesses, places_by_depth, put_rows, select_rows, with_spare_row
from tilewave.layers.linear import Linear
from tilewave.layers.norm import RmsNorm


class Names(NamedTuple):
    layer: str
    projection: str
    token_norm: str
    state_norm: str
    norm: str


def names_in(checkpoint: Checkpoint, target: Decoder) -> Names | None:
    """None if the checkpoint has no such block, or none that tilewave runs."""
    if target.load_layer is None:
        return None
    layer = f"model.layers.{target.config.layers}"
    parts = [f"{layer}.{name}" for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm")]
    of_gguf = [f"{layer}.nextn.{name}" for name in ("eh_proj", "enorm", "hnorm", "shared_head_norm")]
    of_qwen = [f"mtp.{name}" for name in ("layers.0", "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")]
    for names in (Names(layer, *parts), Names(layer, *of_gguf), Names(*of_qwen)):
        if f"{names.projection}.weight" in checkpoint.tensors or checkpoint.invents_prediction_block:
            return names
    return None


class PredictionBlock(DraftNetwork):
    """It uses the target's embeddings and output matrix. A file's own are copies of those."""

    def __init__(self, weights: WeightLoader, target: Decoder) -> None:
        config, names = target.config, names_in(weights.checkpoint, target)
        if names is None or target.load_layer is None:
            raise ModelError(f"{weights.checkpoint.description} has no prediction block for this model")
        block = target.load_layer(weights / names.layer, config.layers)
        if not isinstance(block, Block) or not isinstance(target.norm, RmsNorm):
            raise ModelError(f"tilewave cannot run the prediction block of {weights.checkpoint.description}")
        self._target, self._target_norm, self._block = target, target.norm, block
        self._token_norm, self._state_norm = (RmsNorm.load(weights / name, config) for name in names[2:4])
        self._projection = Linear.load(weights, {names.projection: config.hidden_size}, 2 * config.hidden_size)
        has_norm = weights.has(f"{names.norm}.weight")
        self._norm = RmsNorm.load(weights / names.norm, config) if has_norm else target.norm
        self.head, self.cache_specs = target.head, [block.cache_spec]
        self.width = self.carried_size = config.hidden_size

    def follow(self, batch: Batch, hidden: Tensor, carried: Tensor, caches: list[Any]) -> Tensor:
        states, before = self._target_norm.apply(hidden), carried
        if batch.cu_seqlens is not None:
            before = torch.cat([states[:1], states])
            put_rows(before, batch.cu_seqlens[:-1], carried)
        x, mixer = self._block.mixer_norm(self._input(batch.tokens, before[: len(states)])), self._block.mixer
        if isinstance(mixer, Attention):
            mixer.store(x, batch, caches[0])
        else:
            mixer(x, batch, caches[0])
        return states

    def guesses(self, batch: Batch, carried: Tensor, caches: list[Any]) -> Guesses:
        """Each pass runs over all the step's places, and gets one more of each sequence's right."""
        count, places = len(batch.tokens), places_by_depth(batch)
        tokens, states = with_spare_row(batch.tokens), carried.new_zeros(count + 1, self.carried_size)
        for (here, following), read in zip(pairwise(places), places.clamp(max=count - 1), strict=False):
            put_rows(states, here, carried)
            x = self._block(self._input(tokens[:count], states[:count]), batch, caches[0])
            carried = self._norm.apply(select_rows(x, read))
            put_rows(tokens, following, (yield carried))

    def _input(self, tokens: Tensor, states: Tensor) -> Tensor:
        embedded = self._token_norm.apply(self._target.embed(tokens))
        return self._projection(torch.cat([embedded, self._state_norm.apply(states)], 1))
