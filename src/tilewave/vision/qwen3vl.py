"""Qwen3-VL's tower, which Qwen3.5 and later share. An image keeps about its own size, and some layers add planes."""

from dataclasses import dataclass
from functools import partial
from math import ceil, floor, isqrt, sqrt
from typing import Self

import torch
from PIL.Image import Image, Resampling
from torch import Tensor
from torch.nn.functional import gelu, interpolate

from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.linear import Linear
from tilewave.ops.rope import Rope, rope
from tilewave.vision.tower import (
    EncoderBlock,
    LayerNorm,
    Patches,
    Preprocessing,
    Sizes,
    Tile,
    Tower,
    colour_statistics,
    in_squares,
)

_LEAST_TOKENS, _MOST_TOKENS = 64, 4096  # of an image
_NAMES = {
    **{
        "^visual": "v",
        "blocks": "blk",
        "norm1": "ln1",
        "norm2": "ln2",
        "attn.qkv": "attn_qkv",
        "attn.proj": "attn_out",
    },
    **{"mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down", "patch_embed.proj": "patch_embd"},
    **{"pos_embed": "position_embd", "merger.norm": "post_ln", "v.merger.linear_fc1": "mm.0"},
    **{"v.merger.linear_fc2": "mm.2", "deepstack_merger_list": "deepstack", "linear_fc1": "fc1", "linear_fc2": "fc2"},
}


@dataclass(frozen=True)
class Merger:
    """Takes each square of patches to one token."""

    norm: LayerNorm  # of each patch, or of the whole square
    up: Linear
    down: Linear

    @classmethod
    def load(cls, weights: WeightLoader, norm: LayerNorm, names: tuple[str, str], inputs: int, outputs: int) -> Self:
        up = Linear.load(weights, {names[0]: inputs}, inputs, bias=True)
        return cls(norm, up, Linear.load(weights, {names[1]: outputs}, inputs, bias=True))

    def __call__(self, x: Tensor, tokens: int) -> Tensor:
        return self.down(gelu(self.up(self.norm(x.view(-1, len(self.norm.weight))).view(tokens, -1))))


class Qwen3Vl(Tower):
    placeholder, in_template = "<|image_pad|>", "<|vision_start|><|image_pad|><|vision_end|>"
    text_after, has_axes = "<|vision_end|>", True

    def __init__(self, weights: WeightLoader, outputs: int, preprocessing: Preprocessing) -> None:
        checkpoint, tower = weights.checkpoint, weights / "v"
        weights.rename(safetensors=_NAMES)
        self.sizes = sizes = Sizes.read(checkpoint)
        self._merge = checkpoint.size("spatial_merge_size", "vision.spatial_merge_size", default=2, most=8)
        width, merged, self._side = sizes.width, sizes.width * self._merge**2, sizes.patch * self._merge
        with checkpoint.reading_settings():
            limits = preprocessing.get("size") or {}
            least = checkpoint.get("vision.image_min_pixels", default=limits.get("shortest_edge"))
            most = checkpoint.get("vision.image_max_pixels", default=limits.get("longest_edge"))
            self._most_pixels = min(int(most or 2**62), _MOST_TOKENS * self._side**2)
            self._least_pixels = min(int(least or _LEAST_TOKENS * self._side**2), self._most_pixels)
            flags = checkpoint.get("vision.is_deepstack_layers", default=[])
            tapped = checkpoint.get(
                "deepstack_visual_indexes", default=[layer for layer, is_on in enumerate(flags) if is_on]
            )
        self.most_patches, self.planes = self._most_pixels // sizes.patch**2, 1 + len(tapped)

        self._patches = Patches.of(tower, _kernel(tower, sizes), *colour_statistics(checkpoint, preprocessing))
        places = (checkpoint.size("vision.image_size", default=sizes.patch) // sizes.patch) ** 2
        places = checkpoint.size("num_position_embeddings", default=places if checkpoint.is_gguf else 2304)
        self._table = tower.tensor("position_embd.weight", isqrt(places) ** 2, width, dtype=torch.float32)
        self._blocks = [
            EncoderBlock.load(tower / "blk" / index, sizes, is_joined=True) for index in range(sizes.layers)
        ]
        self._mergers = {}
        for number, layer in enumerate(tapped):
            own = tower / "deepstack" / (layer if checkpoint.is_gguf else number)
            norm = LayerNorm.load(own / "norm", merged, sizes.epsilon)
            self._mergers[layer] = Merger.load(own, norm, ("fc1", "fc2"), merged, outputs)
        norm = LayerNorm.load(tower / "post_ln", width, sizes.epsilon)
        self._merger, self._dtype = Merger.load(weights, norm, ("mm.0", "mm.2"), merged, outputs), weights.dtype
        with checkpoint.reading_settings():
            pairs, base = (
                width // sizes.heads // 2,
                checkpoint.get("rope_parameters", default={}).get("rope_theta", 1e4),
            )
            self._rope = Rope(pairs, mode="vision", base=base, sections=[pairs // 2] * 2)

    def tiles(self, image: Image) -> list[Tile]:
        side, area, lengths = self._side, image.width * image.height, (image.height, image.width)
        rows, columns = (round(length / side) for length in lengths)
        if rows * columns * side**2 > self._most_pixels:
            rows, columns = (max(floor(length / sqrt(area / self._most_pixels) / side), 1) for length in lengths)
        elif rows * columns * side**2 < self._least_pixels:
            rows, columns = (ceil(length * sqrt(self._least_pixels / area) / side) for length in lengths)
        resized = image.resize((columns * side, rows * side), Resampling.BICUBIC)
        return [Tile(resized, (rows, columns), "<|vision_start|>")]

    def __call__(self, pixels: Tensor) -> Tensor:
        x = self._patches(pixels, self._dtype)
        table = self._table.T.unflatten(1, (isqrt(len(self._table)), -1))[None]
        x = x + interpolate(table, x.shape[:2], mode="bilinear", align_corners=True)[0].permute(1, 2, 0).to(x.dtype)
        places = torch.stack(torch.meshgrid(*(torch.arange(n, device=x.device) for n in x.shape[:2]), indexing="ij"), 2)
        rotate = partial(rope, positions=in_squares(places, self._merge).flatten(0, 1).T, spec=self._rope)
        squares, planes = in_squares(x, self._merge), []
        x = squares.flatten(0, 1)
        for index, block in enumerate(self._blocks):
            x = block(x, rotate)
            if index in self._mergers:
                planes.append(self._mergers[index](x, len(squares)))
        return torch.stack([self._merger(x, len(squares)), *planes])


def _kernel(weights: WeightLoader, sizes: Sizes) -> Tensor:
    """An image counts as two equal frames, so their weights add up."""
    tensor, square = partial(weights.tensor, dtype=torch.float32), (sizes.patch, sizes.patch)
    if weights.checkpoint.is_gguf:
        frames = [tensor(f"patch_embd.weight{ending}", sizes.width, 3, *square) for ending in ("", ".1")]
    else:
        frames = list(tensor("patch_embd.weight", sizes.width, 3, 2, *square).unbind(2))
    return (frames[0] if frames[0].is_meta else frames[0] + frames[1]).permute(0, 2, 3, 1)
