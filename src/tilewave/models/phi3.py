"""Phi-3 and Phi-4: Llama with joined projections, and often with LongRoPE."""

from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.attention import Attention
from tilewave.layers.config import NEOX, Config, Heads
from tilewave.layers.decoder import Block, Decoder


def build(weights: WeightLoader) -> Decoder:
    checkpoint = weights.checkpoint
    weights.rename(gguf={"ffn_up": "mlp.gate_up_proj"})
    checkpoint.assumed = {"rms_norm_eps": 1e-5}
    config, heads = Config.read(checkpoint), Heads.read(checkpoint, NEOX)
    window = checkpoint.size("sliding_window", "attention.sliding_window", default=0) or None

    def block(layer: WeightLoader, index: int) -> Block:
        return Block.load(layer, config, Attention.load(layer / "self_attn", config, heads, window=window))

    return Decoder.load(weights, config, block)
