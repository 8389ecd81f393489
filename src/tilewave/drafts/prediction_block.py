"""The block that Qwen3.5, Flash-Next, GLM and DeepSeek ship for predicting several tokens.

Its row at a position takes that token and the target's state at the position before. Where that state is unknown, as at
a sequence's start or after a hit in the prefix cache, it is zero.
"""

from abc import abstractmethod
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
from tilewave.layers.norm import Input, RmsNorm
from tilewave.layers.streams import StreamGates, load_stream_norm
from tilewave.models.qwen4exp import StreamsBlock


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
    of_streams = [of_qwen[0], "mtp.fc_embedding", *of_qwen[2:4], "mtp.hyper_connection_mixer"]
    for names in (Names(layer, *parts), Names(layer, *of_gguf), Names(*of_qwen), Names(*of_streams)):
        if f"{names.projection}.weight" in checkpoint.tensors or checkpoint.invents_prediction_block:
            return names
    return None


def prediction_block(weights: WeightLoader, target: Decoder) -> "PredictionBlock":
    if (names := names_in(weights.checkpoint, target)) is None or target.load_layer is None:
        raise ModelError(f"{weights.checkpoint.description} has no prediction block for this model")
    block = target.load_layer(weights / names.layer, target.config.layers)
    if isinstance(block, StreamsBlock):
        return OnStreams(weights, target, names, block)
    if not isinstance(block, Block) or not isinstance(target.norm, RmsNorm):
        raise ModelError(f"tilewave cannot run the prediction block of {weights.checkpoint.description}")
    return OnOneStream(weights, target, names, block, target.norm)


class PredictionBlock(DraftNetwork):
    """It uses the target's embeddings and output matrix. A file's own are copies of those."""

    def __init__(self, weights: WeightLoader, target: Decoder, names: Names, block: Block | StreamsBlock) -> None:
        self._target, self._block = target, block
        self._token_norm = RmsNorm.load(weights / names.token_norm, target.config)
        self.head, self.cache_specs = target.head, [block.cache_spec]
        self.width = self.carried_size = target.config.hidden_size

    def follow(self, batch: Batch, hidden: Tensor, carried: Tensor, caches: list[Any]) -> Tensor:
        states, before = self._states_of_target(hidden), carried
        if batch.cu_seqlens is not None:
            before = torch.cat([states[:1], states])
            put_rows(before, batch.cu_seqlens[:-1], carried)
        x, mixer = self._for_mixer(self._input(batch.tokens, before[: len(states)])), self._block.mixer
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
            carried, for_head = self._outputs(select_rows(x, read))
            put_rows(tokens, following, (yield for_head))

    def _embedded(self, tokens: Tensor) -> Tensor:
        return self._token_norm.apply(self._target.embed(tokens))

    @abstractmethod
    def _states_of_target(self, hidden: Tensor) -> Tensor: ...

    @abstractmethod
    def _input(self, tokens: Tensor, states: Tensor) -> Tensor: ...

    @abstractmethod
    def _for_mixer(self, x: Tensor) -> Input: ...

    @abstractmethod
    def _outputs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The next depth's states, and the input of the output matrix."""


class OnOneStream(PredictionBlock):
    """States are handed over after the final norm."""

    def __init__(
        self, weights: WeightLoader, target: Decoder, names: Names, block: Block, target_norm: RmsNorm
    ) -> None:
        super().__init__(weights, target, names, block)
        config, self._target_norm, self._mixer_norm = target.config, target_norm, block.mixer_norm
        self._state_norm = RmsNorm.load(weights / names.state_norm, config)
        self._projection = Linear.load(weights, {names.projection: config.hidden_size}, 2 * config.hidden_size)
        self._norm = RmsNorm.load(weights / names.norm, config) if weights.has(f"{names.norm}.weight") else target_norm

    def _states_of_target(self, hidden: Tensor) -> Tensor:
        return self._target_norm.apply(hidden)

    def _input(self, tokens: Tensor, states: Tensor) -> Tensor:
        return self._projection(torch.cat([self._embedded(tokens), self._state_norm.apply(states)], 1))

    def _for_mixer(self, x: Tensor) -> Input:
        return self._mixer_norm(x)

    def _outputs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._norm.apply(x)
        return normed, normed


class OnStreams(PredictionBlock):
    """All the residual streams are handed over as they are, and each is projected with the same embedding."""

    def __init__(self, weights: WeightLoader, target: Decoder, names: Names, block: StreamsBlock) -> None:
        super().__init__(weights, target, names, block)
        config, size, self._gates = target.config, target.config.hidden_size, block.mixer_gates
        self._state_norm = load_stream_norm(weights / names.state_norm, config)
        if is_apart := names.projection.endswith("fc_embedding"):
            halves = [weights.tensor(f"mtp.fc_{half}.weight", size, size) for half in ("embedding", "hidden")]
            self._projection = Linear([torch.cat(halves, 1)], None)
        else:
            self._projection = Linear.load(weights, {names.projection: size}, 2 * size)
        last = names.norm if is_apart else f"{names.layer}.nextn.hc_head"
        self._last_gates = StreamGates.load(weights / last, config, writes=False)
        self.carried_size = self._state_norm.weight.numel()

    def _states_of_target(self, hidden: Tensor) -> Tensor:
        return hidden

    def _input(self, tokens: Tensor, states: Tensor) -> Tensor:
        normed = self._state_norm.apply(states.unflatten(1, self._state_norm.weight.shape))
        both = torch.cat([self._embedded(tokens)[:, None].expand_as(normed), normed], 2)
        return self._projection(both.flatten(0, 1)).view(states.shape)

    def _for_mixer(self, x: Tensor) -> Input:
        return self._gates.read(x)[1]

    def _outputs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x, self._last_gates.read(x)[1]
