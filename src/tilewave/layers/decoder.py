"""The stack of blocks between the embeddings and the logits."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from tilewave.checkpoints.weights import Layout, WeightLoader
from tilewave.formats.qtensor import Stored
from tilewave.layers.attention import Attention
from tilewave.layers.batch import Batch
from tilewave.layers.cache import CacheSpec
from tilewave.layers.config import Config
from tilewave.layers.draft import DraftNetwork
from tilewave.layers.linear import Linear
from tilewave.layers.mlp import Mlp
from tilewave.layers.norm import Input, Normed, RmsNorm
from tilewave.layers.stages import Stage, device_of, enter
from tilewave.ops.embed import embed
from tilewave.ops.norm import rms_norm
from tilewave.runtime.memory import Elastic
from tilewave.runtime.preference import Preference


class Mixer(Protocol):
    """The part of a block that looks at other tokens. It returns its output plus `residual`, which it fuses.

    Its `cache` is what its `cache_spec` asks for.
    """

    @property
    def cache_spec(self) -> CacheSpec: ...

    def __call__(self, x: Input, batch: Batch, cache: Any, residual: Tensor | None = None) -> Tensor: ...


class FeedForward(Protocol):
    def __call__(self, x: Input, residual: Tensor | None = None) -> Tensor: ...


class Layer(Protocol):
    """A `Block`, or an architecture's own kind of one."""

    @property
    def cache_spec(self) -> CacheSpec: ...

    def __call__(self, x: Tensor, batch: Batch, cache: Any) -> Tensor: ...


class WeightsOnHost(Protocol):
    """What a model needs around its steps, if some of its weights lie in host memory."""

    @property
    def elastic(self) -> Elastic | None: ...

    def step(self) -> AbstractContextManager[None]:
        """Around all that is queued for a step, replays of CUDA graphs too."""

    def one_pass(self) -> AbstractContextManager[None]:
        """Around the layers' calls."""


@dataclass(frozen=True)
class Block:
    mixer_norm: RmsNorm
    mixer: Mixer
    mlp_norm: RmsNorm
    mlp: FeedForward

    @classmethod
    def load(cls, weights: WeightLoader, config: Config, mixer: Mixer, mlp: FeedForward | None = None) -> Self:
        return cls(
            RmsNorm.load(weights / "input_layernorm", config),
            mixer,
            RmsNorm.load(weights / "post_attention_layernorm", config),
            mlp or Mlp.load(weights / "mlp", config),
        )

    @property
    def cache_spec(self) -> CacheSpec:
        return self.mixer.cache_spec

    def __call__(self, x: Tensor, batch: Batch, cache: Any) -> Tensor:
        x = self.mixer(self.mixer_norm(x), batch, cache, residual=x)
        return self.mlp(self.mlp_norm(x), residual=x)


@dataclass(frozen=True)
class Decoder:
    config: Config
    embeddings: Stored
    prologue: Callable[[Tensor, Batch], Tensor] | None  # between the embeddings and the first block
    blocks: list[Layer]
    norm: Callable[[Tensor], Tensor | Normed]
    head: Linear
    epilogue: Callable[[Tensor], Tensor] | None  # of the logits
    device: torch.device
    dtype: torch.dtype
    layout: Layout
    preference: Preference
    load_layer: Callable[[WeightLoader, int], Layer] | None  # if a prediction block is one more of its layers
    draft: DraftNetwork | None = None
    host_weights: WeightsOnHost | None = None
    stages: tuple[Stage, ...] = ()  # if it is split over devices. The last is on `device`, with all but the layers

    @classmethod
    def load(
        cls,
        weights: WeightLoader,
        config: Config,
        load_block: Callable[[WeightLoader, int], Layer],
        *,
        prologue: Callable[[Tensor, Batch], Tensor] | None = None,
        norm: Callable[[Tensor], Tensor | Normed] | None = None,
        epilogue: Callable[[Tensor], Tensor] | None = None,
        predicts: bool = True,
    ) -> Self:
        """Unless it `predicts`, a prediction block in its files is passed over."""
        weights.checkpoint.expect("is_causal", True)
        (embeddings,) = weights.matrices({"model.embed_tokens.weight": config.vocab_size}, config.hidden_size)
        blocks = [
            weights.place(index, load_block(weights / "model.layers" / index, index)) for index in range(config.layers)
        ]
        weights.skip(*(f"model.layers.{config.layers + index}" for index in range(config.prediction_layers)))
        last_norm = norm or RmsNorm.load(weights / "model.norm", config)
        head = Linear([embeddings], None)
        # A stored head wins, as in transformers.
        if weights.has("lm_head.weight") or not (config.tied_embeddings or weights.checkpoint.lacks_head):
            head = Linear.load(weights, {"lm_head": config.vocab_size}, config.hidden_size)
        if config.tied_embeddings and _same_values(head.weights[0], embeddings):
            head.weights[0] = embeddings
        place = weights.device, weights.dtype, weights.layout, weights.preference
        return cls(
            config, embeddings, prologue, blocks, last_norm, head, epilogue, *place, load_block if predicts else None
        )

    @property
    def cache_specs(self) -> list[CacheSpec]:
        """Its draft's come last."""
        return [block.cache_spec for block in self.blocks] + (self.draft.cache_specs if self.draft else [])

    @property
    def cache_devices(self) -> list[torch.device]:
        stages = self.stages or [Stage(0, self.device)]
        return [device_of(stages, layer) for layer in range(len(self.cache_specs))]

    @property
    def elastic(self) -> Elastic | None:
        return self.host_weights.elastic if self.host_weights else None

    @property
    def is_dense(self) -> bool:
        """Whether it is all attention and plain feed-forward layers."""
        blocks = self.blocks
        return not self.draft and all(
            isinstance(block, Block) and isinstance(block.mixer, Attention) and isinstance(block.mlp, Mlp)
            for block in blocks
        )

    def __call__(self, batch: Batch, caches: list[Any]) -> Tensor:
        """Fill each block's cache, and return the hidden states [T, hidden_size]."""
        x, tapped = batch.with_images(self.embed(batch.tokens)), self.draft.tapped_layers if self.draft else ()
        if self.prologue:
            x = self.prologue(x, batch)
        batch.carried.update({f"input of layer {layer}": x for layer in tapped})  # a rehearsal skips most layers
        entries, here = {stage.first_layer: stage for stage in self.stages}, batch
        with self.host_weights.one_pass() if self.host_weights else nullcontext():
            for index, (block, cache) in enumerate(zip(self.blocks, caches, strict=False)):
                if stage := entries.get(index):
                    x, here = enter(stage, x, here, batch, is_last=stage is self.stages[-1])
                x = batch.with_images(block(x, here, cache), index + 1)
                if index + 1 in tapped:
                    here.carried[f"input of layer {index + 1}"] = x
        return x

    def embed(self, tokens: Tensor) -> Tensor:
        return embed(self.embeddings, tokens, self.dtype)

    def final_states(self, hidden: Tensor) -> Tensor:
        """After the last norm."""
        normed = self.norm(hidden)
        return rms_norm(*normed) if isinstance(normed, Normed) else normed

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.head(self.norm(hidden))
        return self.epilogue(logits) if self.epilogue else logits


def _same_values(a: Stored, b: Stored) -> bool:
    return isinstance(a, Tensor) and isinstance(b, Tensor) and not a.is_meta and (a is b or torch.equal(a, b))
