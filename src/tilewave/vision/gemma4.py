"""Gemma 4's tower: Gemma's own blocks, on an image that keeps its shape and is scaled to a budget of tokens."""

from dataclasses import dataclass
from math import floor, sqrt
from typing import Self

import torch
from PIL.Image import Image, Resampling
from torch import Tensor
from torch.nn.functional import gelu

from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.linear import Linear
from tilewave.layers.norm import RmsNorm
from tilewave.ops.attention import attention
from tilewave.ops.norm import rms_norm
from tilewave.ops.rope import Rope, rope
from tilewave.runtime.arguments import integer
from tilewave.vision.tower import Patches, Preprocessing, Sizes, Tile, Tower, in_squares

_CAUSAL_WIDTHS = (1536, 2560)  # of E2B and E4B. No key of a GGUF file says that their images are causal
_NORMS = {
    "input": "ln1",
    "post_attention": "attn_post_norm",
    "pre_feedforward": "ln2",
    "post_feedforward": "ffn_post_norm",
}
_NAMES = {
    **{"^vision_tower": "v", "encoder.layers": "blk", "linear.weight": "weight", "self_attn.o_proj": "attn_out"},
    **{f"{name}_layernorm": own for name, own in _NORMS.items()},
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{"patch_embedder.input_proj": "patch_embd", "patch_embedder.position_embedding_table": "position_embd.weight"},
    "^embed_vision.embedding_projection": "mm.input_projection",
}


@dataclass(frozen=True)
class ClippedLinear:
    linear: Linear
    limits: list[Tensor]  # the least and the most of its inputs, and of its outputs; or none

    @classmethod
    def load(cls, weights: WeightLoader, name: str, outputs: int, inputs: int) -> Self:
        limits = [f"{name}.{side}_{end}" for side in ("input", "output") for end in ("min", "max")]
        linear = Linear.load(weights, {name: outputs}, inputs)
        return cls(linear, [weights.tensor(limit, 1) for limit in limits] if weights.has(limits[0]) else [])

    def __call__(self, x: Tensor) -> Tensor:
        return self.linear(x.clamp(*self.limits[:2])).clamp(*self.limits[2:]) if self.limits else self.linear(x)


class Block:
    def __init__(self, weights: WeightLoader, sizes: Sizes, spec: Rope) -> None:
        width, inner, self._heads, self._rope = sizes.width, sizes.inner, sizes.heads, spec
        self._norms = [RmsNorm(weights.vector({f"{name}.weight": width}), sizes.epsilon) for name in _NORMS.values()]
        self._qkv = [ClippedLinear.load(weights, f"attn_{part}", width, width) for part in "qkv"]
        self._head_norms = [weights.vector({f"attn_{part}_norm.weight": width // sizes.heads}) for part in "qk"]
        self._output = ClippedLinear.load(weights, "attn_out", width, width)
        self._gate, self._up = (ClippedLinear.load(weights, f"ffn_{part}", inner, width) for part in ("gate", "up"))
        self._down = ClippedLinear.load(weights, "ffn_down", width, inner)

    def __call__(self, x: Tensor, places: Tensor) -> Tensor:
        """The first half of a head turns by a patch's column, and the second by its row."""
        before, after, before_mlp, after_mlp = self._norms
        normed = before.apply(x)
        q, k, v = (
            rms_norm(linear(normed).unflatten(1, (self._heads, -1)), gains, before.epsilon)
            for linear, gains in zip(self._qkv, [*self._head_norms, None], strict=True)
        )
        for halves in (heads.unflatten(2, (2, -1)).permute(2, 0, 1, 3) for heads in (q, k)):
            rope(halves, places, self._rope, out=halves)
        x = after.apply(self._output(attention(q[None], k[None], v[None], scale=1.0).view(x.shape)), residual=x)
        normed = before_mlp.apply(x)
        return after_mlp.apply(self._down(gelu(self._gate(normed), approximate="tanh") * self._up(normed)), residual=x)


class Gemma4(Tower):
    placeholder = in_template = "<|image|>"
    text_after = "<image|>"

    def __init__(self, weights: WeightLoader, outputs: int, preprocessing: Preprocessing) -> None:
        checkpoint, tower = weights.checkpoint, weights / "v"
        weights.rename(safetensors=_NAMES)
        self.sizes = sizes = Sizes.read(checkpoint)
        width, patch = sizes.width, sizes.patch
        self._merge = checkpoint.size("pooling_kernel_size", "vision.projector.scale_factor", default=3, most=8)
        with checkpoint.reading_settings():
            self._tokens = integer("max_soft_tokens", preprocessing.get("max_soft_tokens", 280), least=1, most=4096)
            spec = Rope(
                width // sizes.heads // 2, base=checkpoint.get("rope_parameters", default={}).get("rope_theta", 100)
            )
            is_two_way = checkpoint.get("text_config", default={}).get("use_bidirectional_attention") == "vision"
        self.most_patches = self._tokens * self._merge**2
        self.two_way = (
            "sliding layers" if is_two_way or (checkpoint.is_gguf and outputs not in _CAUSAL_WIDTHS) else None
        )
        if checkpoint.is_gguf:
            kernel = tower.tensor("patch_embd.weight", width, 3, patch, patch).permute(0, 2, 3, 1)
        else:
            kernel = tower.tensor("patch_embd.weight", width, 3 * patch**2).view(width, patch, patch, 3)
        self._patches = Patches.of(tower, kernel, [0.5] * 3, [0.5] * 3)
        stored = tower.info("position_embd.weight")
        self._table = tower.tensor(
            "position_embd.weight", 2, stored.shape[1] if stored and stored.shape[1:] else 1, width
        )
        self._blocks = [Block(tower / "blk" / index, sizes, spec) for index in range(sizes.layers)]
        names = ("std_bias", "std_scale") if tower.has("std_bias") else ()
        self._standard = [tower.tensor(name, width, dtype=torch.float32) for name in names]
        self._projection = Linear.load(weights, {"mm.input_projection": outputs}, width)

    def tiles(self, image: Image) -> list[Tile]:
        side, lengths = self.sizes.patch * self._merge, (image.height, image.width)
        scale = sqrt(self._tokens * side**2 / (image.width * image.height))
        rows, columns = (floor(scale * length / side) for length in lengths)
        if not rows or not columns:
            rows, columns = (min(length // min(lengths), self._tokens) for length in lengths)
        rows, columns = (min(count, self._table.shape[1] // self._merge) for count in (rows, columns))
        return [Tile(image.resize((columns * side, rows * side), Resampling.BICUBIC), (rows, columns), "<|image>")]

    def __call__(self, pixels: Tensor) -> Tensor:
        x = self._patches(pixels, self._table.dtype)
        rows, columns, width = x.shape
        x = (x + self._table[0, :columns] + self._table[1, :rows, None]).flatten(0, 1)
        numbers = torch.arange(len(x), device=x.device)
        places = torch.stack([numbers % columns, numbers // columns])
        for block in self._blocks:
            x = block(x, places)
        pooled = in_squares(x.view(rows, columns, width), self._merge).float().mean(1) * width**0.5
        if self._standard:
            pooled = (pooled - self._standard[0]) * self._standard[1]
        return self._projection(rms_norm(pooled, None, self.sizes.epsilon).to(x.dtype))[None]
