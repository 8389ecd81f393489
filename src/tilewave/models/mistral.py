"""Mistral and Mixtral: Llama with a sliding window, and with experts."""

from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.attention import Attention
from tilewave.layers.config import NORMAL, Config, Heads, sliding_windows
from tilewave.layers.decoder import Block, Decoder
from tilewave.models.llama import mixture


def build(weights: WeightLoader) -> Decoder:
    checkpoint = weights.checkpoint
    weights.rename(safetensors={"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"})
    is_mixtral = checkpoint.get("model_type") == "mixtral"
    checkpoint.assumed = {"rms_norm_eps": 1e-5, "num_local_experts": 8, "num_experts_per_tok": 2} if is_mixtral else {}
    config, heads = Config.read(checkpoint), Heads.read(checkpoint, NORMAL)
    slides = not is_mixtral or "sliding_window" in checkpoint.settings
    windows = sliding_windows(checkpoint, config, [slides] * config.layers)

    def block(layer: WeightLoader, index: int) -> Block:
        attention = Attention.load(layer / "self_attn", config, heads, window=windows[index])
        return Block.load(layer, config, attention, mixture(layer, config))

    return Decoder.load(weights, config, block)
