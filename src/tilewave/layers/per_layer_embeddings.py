"""Embeddings for each layer: a token has a short vector for every block, which joins in after it."""

from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor
from torch.nn.functional import gelu

from tilewave.checkpoints.weights import WeightLoader
from tilewave.formats.qtensor import Stored
from tilewave.layers.batch import Batch
from tilewave.layers.cache import CacheSpec
from tilewave.layers.config import Config
from tilewave.layers.decoder import Layer
from tilewave.layers.linear import Linear
from tilewave.layers.norm import RmsNorm
from tilewave.ops.embed import embed

_INPUTS = "layer inputs"  # [T, layers, size], in `Batch.carried`


@dataclass(frozen=True)
class PerLayerEmbeddings:
    size: int
    table: Stored
    projection: Linear  # of the main embeddings
    norm: RmsNorm

    @classmethod
    def load(cls, weights: WeightLoader, config: Config) -> Self | None:
        checkpoint, model = weights.checkpoint, weights / "model"
        size = checkpoint.size("hidden_size_per_layer_input", "embedding_length_per_layer_input", default=0)
        if not size:
            return None
        tokens = checkpoint.size("vocab_size_per_layer_input", default=config.vocab_size)
        (table,) = model.matrices({"embed_tokens_per_layer.weight": tokens}, config.layers * size)
        projection = Linear.load(model, {"per_layer_model_projection": config.layers * size}, config.hidden_size)
        return cls(size, table, projection, RmsNorm.load(model / "per_layer_projection_norm", config, size))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """Leave the inputs for the blocks, and return x."""
        tokens = batch.tokens.clone() if batch.images else batch.tokens
        for run in batch.images.runs if batch.images else ():
            tokens[run.rows] = 0  # the padding token
        embedded = embed(self.table, tokens, x.dtype) * self.size**0.5
        projected = (self.projection(x) / x.shape[1] ** 0.5).unflatten(1, (-1, self.size))
        batch.carried[_INPUTS] = self.norm.apply(projected, residual=embedded.view(projected.shape)) / 2**0.5
        return x


@dataclass(frozen=True)
class WithLayerInput:
    block: Layer
    index: int
    gate: Linear
    projection: Linear
    norm: RmsNorm
    scale: Tensor | None  # of the result

    @classmethod
    def load(
        cls, weights: WeightLoader, config: Config, block: Layer, index: int, size: int, scale: Tensor | None
    ) -> Self:
        gate = Linear.load(weights, {"per_layer_input_gate": size}, config.hidden_size)
        projection = Linear.load(weights, {"per_layer_projection": config.hidden_size}, size)
        return cls(block, index, gate, projection, RmsNorm.load(weights / "post_per_layer_input_norm", config), scale)

    @property
    def cache_spec(self) -> CacheSpec:
        return self.block.cache_spec

    def __call__(self, x: Tensor, batch: Batch, cache: Any) -> Tensor:
        x = self.block(x, batch, cache)
        gated = gelu(self.gate(x), approximate="tanh") * batch.carried[_INPUTS][:, self.index]
        return self.norm.apply(self.projection(gated), residual=x, scale=self.scale)
