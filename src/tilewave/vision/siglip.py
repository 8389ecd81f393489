"""SigLIP, the encoder of Gemma 3 and SmolVLM: a square of one size, with a learned embedding for each place."""

from torch import Tensor

from tilewave.checkpoints.weights import WeightLoader
from tilewave.vision.tower import EncoderBlock, LayerNorm, Patches, Preprocessing, Sizes, colour_statistics

# Each release of transformers has put other words before these.
NAMES = {
    **{"^vision_tower.vision_model": "v", "^vision_tower": "v", "^vision_model": "v"},
    **{f"vision_{part}": part for part in ("embeddings", "encoder", "post_layernorm")},
    **{"embeddings.patch_embedding": "patch_embd", "embeddings.position_embedding": "position_embd"},
    **{"encoder.layers": "blk", "layer_norm1": "ln1", "layer_norm2": "ln2", "post_layernorm": "post_ln"},
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "out")},
    **{"mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down"},
}


class Siglip:
    def __init__(self, weights: WeightLoader, preprocessing: Preprocessing) -> None:
        checkpoint = weights.checkpoint
        self.sizes = sizes = Sizes.read(checkpoint)
        self.pixels = checkpoint.size("image_size", "vision.image_size", most=4096)  # of a side
        self.patches = self.pixels // sizes.patch
        kernel = weights.tensor("patch_embd.weight", sizes.width, 3, sizes.patch, sizes.patch).permute(0, 2, 3, 1)
        self._patches = Patches.of(weights, kernel, *colour_statistics(checkpoint, preprocessing))
        self._table = weights.tensor("position_embd.weight", self.patches**2, sizes.width)
        self._blocks = [
            EncoderBlock.load(weights / "blk" / index, sizes, is_joined=False) for index in range(sizes.layers)
        ]
        self._norm = LayerNorm.load(weights / "post_ln", sizes.width, sizes.epsilon)

    def __call__(self, pixels: Tensor) -> Tensor:
        """[rows, columns, width]."""
        x = self._patches(pixels, self._table.dtype).flatten(0, 1) + self._table
        for block in self._blocks:
            x = block(x)
        return self._norm(x).unflatten(0, (self.patches, -1))
