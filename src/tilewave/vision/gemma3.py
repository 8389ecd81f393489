"""Gemma 3's tower: SigLIP on the image, stretched to a square, and the mean of each square of patches."""

from math import isqrt

import torch
from PIL.Image import Image, Resampling
from torch import Tensor

from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.linear import Linear
from tilewave.layers.norm import RmsNorm
from tilewave.vision import siglip
from tilewave.vision.tower import Preprocessing, Tile, Tower, in_squares

_NAMES = siglip.NAMES | {
    "^multi_modal_projector.mm_input_projection_weight": "mm.input_projection.weight",
    "^multi_modal_projector.mm_soft_emb_norm": "mm.soft_emb_norm",
}


class Gemma3(Tower):
    placeholder, in_template, text_after = "<image_soft_token>", "<start_of_image>", "<end_of_image>\n\n"
    two_way = "all layers"

    def __init__(self, weights: WeightLoader, outputs: int, preprocessing: Preprocessing) -> None:
        checkpoint = weights.checkpoint
        weights.rename(safetensors=_NAMES)
        self._encoder = encoder = siglip.Siglip(weights / "v", preprocessing)
        self.sizes, self.most_patches, width = encoder.sizes, encoder.patches**2, encoder.sizes.width
        side = encoder.patches // isqrt(checkpoint.size("mm_tokens_per_image", default=256))
        self._merge = checkpoint.size("vision.projector.scale_factor", default=side)
        gains = weights.tensor("mm.soft_emb_norm.weight", width, dtype=torch.float32)
        self._norm = RmsNorm(gains if checkpoint.is_gguf or gains.is_meta else gains + 1, self.sizes.epsilon)
        self._projection = Linear([weights.tensor("mm.input_projection.weight", width, outputs).T.contiguous()], None)

    def tiles(self, image: Image) -> list[Tile]:
        side, tokens = self._encoder.pixels, self._encoder.patches // self._merge
        return [Tile(image.resize((side, side), Resampling.BILINEAR), (tokens, tokens), "\n\n<start_of_image>")]

    def __call__(self, pixels: Tensor) -> Tensor:
        return self._projection(self._norm.apply(in_squares(self._encoder(pixels), self._merge).mean(1)))[None]
