"""SmolVLM's tower: SigLIP on each square of an enlarged image, and then on the whole."""

from itertools import product

from PIL.Image import Image, Resampling
from torch import Tensor

from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.linear import Linear
from tilewave.runtime.launch import ceil_div
from tilewave.vision import siglip
from tilewave.vision.tower import Preprocessing, Tile, Tower, in_squares

_MARK = "<fake_token_around_image>"
_MOST_SQUARES = 6  # along a side, since the vocabulary numbers no more


class SmolVlm(Tower):
    placeholder = in_template = "<image>"
    text_after = _MARK

    def __init__(self, weights: WeightLoader, outputs: int, preprocessing: Preprocessing) -> None:
        checkpoint = weights.checkpoint
        weights.rename(safetensors=siglip.NAMES | {"^connector.modality_projection.proj": "mm.model.fc"})
        if not checkpoint.is_gguf:
            checkpoint.assumed = {
                "hidden_size": 1152,
                "intermediate_size": 3072,
                "num_hidden_layers": 12,
                "num_attention_heads": 16,
            }
        self._encoder = encoder = siglip.Siglip(weights / "v", preprocessing)
        self.sizes, self.most_patches = encoder.sizes, encoder.patches**2
        self._merge = checkpoint.size("scale_factor", "vision.projector.scale_factor", default=2)
        self._projection = Linear.load(weights, {"mm.model.fc": outputs}, self.sizes.width * self._merge**2)
        with checkpoint.reading_settings():
            longest = int((preprocessing.get("size") or {}).get("longest_edge", 4 * encoder.pixels))
        self._longest = checkpoint.size(
            "vision.preproc_image_size", default=longest, most=_MOST_SQUARES * encoder.pixels
        )

    def tiles(self, image: Image) -> list[Tile]:
        side, tokens = self._encoder.pixels, self._encoder.patches // self._merge
        width, height = _with_longest_side(image, self._longest)
        image = image.resize((width + width % 2, height + height % 2), Resampling.LANCZOS)
        columns, rows = (
            ceil_div(length, side) for length in _with_longest_side(image, ceil_div(self._longest, side) * side)
        )
        image, tiles = image.resize((columns * side, rows * side), Resampling.LANCZOS), []
        for row, column in product(range(rows), range(columns)) if rows * columns > 1 else ():
            square = image.crop((column * side, row * side, (column + 1) * side, (row + 1) * side))
            line_break = "\n" if row and not column else ""
            tiles.append(Tile(square, (tokens, tokens), f"{line_break}{_MARK}<row_{row + 1}_col_{column + 1}>"))
        whole = image.resize((side, side), Resampling.LANCZOS)
        return [*tiles, Tile(whole, (tokens, tokens), ("\n\n" if tiles else "") + f"{_MARK}<global-img>")]

    def __call__(self, pixels: Tensor) -> Tensor:
        return self._projection(in_squares(self._encoder(pixels), self._merge).flatten(1))[None]


def _with_longest_side(image: Image, longest: int) -> tuple[int, int]:
    ratio = image.width / image.height
    return (longest, max(int(longest / ratio), 1)) if ratio >= 1 else (max(int(longest * ratio), 1), longest)
