"""What the engine needs of a vision tower, and the parts that towers share. Tensors go by GGUF's names."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn.functional import gelu, layer_norm

from tilewave.checkpoints.checkpoint import Checkpoint
from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.batch import TwoWay
from tilewave.layers.config import MAX_LAYERS
from tilewave.layers.linear import Linear
from tilewave.ops.attention import attention

Preprocessing = Mapping[str, Any]  # as in preprocessor_config.json


class Tile(NamedTuple):
    """An image is one of these, or several. Each fills a run of the prompt's tokens."""

    image: Image
    grid: tuple[int, int]  # the rows and columns of its tokens
    text_before: str


class Sizes(NamedTuple):
    width: int
    inner: int
    layers: int
    heads: int
    patch: int
    epsilon: float

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        for key in ("hidden_act", "hidden_activation"):
            checkpoint.expect(key, "gelu_pytorch_tanh")
        checkpoint.expect("use_gelu", True)
        checkpoint.expect("use_silu", False)
        size, epsilons = checkpoint.size, ("layer_norm_eps", "rms_norm_eps", "vision.attention.layer_norm_epsilon")
        return cls(
            size("hidden_size", "vision.embedding_length"),
            size("intermediate_size", "vision.feed_forward_length"),
            size("depth", "num_hidden_layers", "vision.block_count", most=MAX_LAYERS),
            size("num_heads", "num_attention_heads", "vision.attention.head_count"),
            size("patch_size", "vision.patch_size", most=64),
            checkpoint.factor(*epsilons, default=1e-6),
        )


class Tower(ABC):
    """It is built from a `WeightLoader`, the decoder's width, and the `Preprocessing`."""

    placeholder: str  # the token whose embeddings it replaces
    in_template: str  # what a chat template writes for an image
    text_after: str
    two_way: TwoWay = None
    has_axes = False  # whether an image's tokens have their rows and columns as positions
    planes = 1  # of embeddings for each token
    sizes: Sizes
    most_patches: int  # of a tile

    @abstractmethod
    def tiles(self, image: Image) -> list[Tile]: ...

    @abstractmethod
    def __call__(self, pixels: Tensor) -> Tensor:
        """uint8 [height, width, 3] -> [planes, tokens, the decoder's width]. Plane i joins after i of its layers."""


@dataclass(frozen=True)
class Patches:
    """Embeds squares of pixels."""

    size: int
    gains: Tensor  # of each colour, from its byte
    offsets: Tensor
    projection: Linear  # of each patch's rows of pixels

    @classmethod
    def of(cls, weights: WeightLoader, kernel: Tensor, mean: Any, deviation: Any) -> Self:
        """`kernel` is [width, size, size, 3]."""
        with weights.checkpoint.reading_settings():
            gains, offsets = zip(
                *((1 / (255 * unit), -zero / unit) for zero, unit in zip(mean, deviation, strict=True)), strict=True
            )
            colours = torch.tensor([gains, offsets], dtype=torch.float32, device="cpu").view(2, 3).to(weights.device)
        bias = weights.vector({"patch_embd.bias": len(kernel)}) if weights.has("patch_embd.bias") else None
        return cls(kernel.shape[1], colours[0], colours[1], Linear([kernel.flatten(1).to(weights.dtype)], bias))

    def values(self, pixels: Tensor) -> Tensor:
        """[rows, columns, size, size, 3], as the tower was trained on."""
        normed = torch.addcmul(self.offsets, pixels, self.gains)
        return normed.unflatten(1, (-1, self.size)).unflatten(0, (-1, self.size)).transpose(1, 2)

    def __call__(self, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        """[rows, columns, width]."""
        patches = self.values(pixels).to(dtype).flatten(2)
        return self.projection(patches.flatten(0, 1)).unflatten(0, patches.shape[:2])


def colour_statistics(checkpoint: Checkpoint, preprocessing: Preprocessing) -> list[Any]:
    return [
        checkpoint.get(f"vision.{key}", default=preprocessing.get(key, [0.5] * 3))
        for key in ("image_mean", "image_std")
    ]


def in_squares(x: Tensor, side: int) -> Tensor:
    """[rows, columns, ...] -> [squares, side x side, ...]."""
    return x.unflatten(1, (-1, side)).unflatten(0, (-1, side)).transpose(1, 2).flatten(2, 3).flatten(0, 1)


@dataclass(frozen=True)
class LayerNorm:
    weight: Tensor
    bias: Tensor
    epsilon: float

    @classmethod
    def load(cls, weights: WeightLoader, size: int, epsilon: float) -> Self:
        return cls(weights.vector({"weight": size}), weights.vector({"bias": size}), epsilon)

    def __call__(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.weight.shape, self.weight, self.bias, self.epsilon)


@dataclass(frozen=True)
class EncoderBlock:
    heads: int
    attention_norm: LayerNorm
    qkv: Linear
    output: Linear
    mlp_norm: LayerNorm
    up: Linear
    down: Linear

    @classmethod
    def load(cls, weights: WeightLoader, sizes: Sizes, *, is_joined: bool) -> Self:
        """Older GGUF files have the MLP's matrices under each other's names."""
        width, inner, names = sizes.width, sizes.inner, ["ffn_up", "ffn_down"]
        if (stored := weights.info("ffn_up.weight")) and stored.shape == [width, inner] != [inner, width]:
            names.reverse()
        parts = {"attn_qkv": 3 * width} if is_joined else dict.fromkeys(("attn_q", "attn_k", "attn_v"), width)
        return cls(
            sizes.heads,
            LayerNorm.load(weights / "ln1", width, sizes.epsilon),
            Linear.load(weights, parts, width, bias=True),
            Linear.load(weights, {"attn_out": width}, width, bias=True),
            LayerNorm.load(weights / "ln2", width, sizes.epsilon),
            Linear.load(weights, {names[0]: inner}, width, bias=True),
            Linear.load(weights, {names[1]: width}, inner, bias=True),
        )

    def __call__(self, x: Tensor, rotate: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        both, v = self.qkv(self.attention_norm(x)).view(1, len(x), 3 * self.heads, -1).tensor_split([2 * self.heads], 2)
        q, k = (rotate(both) if rotate else both).chunk(2, 2)
        x = self.output(attention(q, k, v).view(len(x), -1), residual=x)
        return self.down(gelu(self.up(self.mlp_norm(x)), approximate="tanh"), residual=x)
