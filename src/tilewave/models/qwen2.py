"""Qwen2 and Qwen2.5: Llama with biases on Q, K and V."""

from tilewave.checkpoints.checkpoint import Checkpoint
from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.attention import Attention
from tilewave.layers.config import NEOX, Config, Heads, sliding_windows
from tilewave.layers.decoder import Block, Decoder


def build(weights: WeightLoader) -> Decoder:
    config, heads = Config.read(weights.checkpoint), Heads.read(weights.checkpoint, NEOX)
    windows = layer_windows(weights.checkpoint, config)

    def block(layer: WeightLoader, index: int) -> Block:
        attention = Attention.load(layer / "self_attn", config, heads, window=windows[index], qkv_bias=True)
        return Block.load(layer, config, attention)

    return Decoder.load(weights, config, block)


def layer_windows(checkpoint: Checkpoint, config: Config, first_sliding: int | None = None) -> list[int | None]:
    if not checkpoint.get("use_sliding_window"):
        return [None] * config.layers
    with checkpoint.reading_settings():
        first = checkpoint.get("max_window_layers", default=28) if first_sliding is None else first_sliding
        return sliding_windows(checkpoint, config, [layer >= first for layer in range(config.layers)])
