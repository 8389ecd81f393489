"""Qwen3: Llama with a norm on each head of Q and K, dense or with experts."""

from tilewave.checkpoints.checkpoint import Checkpoint
from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.attention import Attention
from tilewave.layers.config import NEOX, Config, Heads
from tilewave.layers.decoder import Block, Decoder
from tilewave.layers.experts import Mixture, read_routing
from tilewave.models.qwen2 import layer_windows


def build(weights: WeightLoader) -> Decoder:
    weights.checkpoint.assumed = {"head_dim": 128}
    config, heads = Config.read(weights.checkpoint), Heads.read(weights.checkpoint, NEOX)
    windows = layer_windows(weights.checkpoint, config)

    def block(layer: WeightLoader, index: int) -> Block:
        attention = Attention.load(layer / "self_attn", config, heads, window=windows[index], qk_norm=True)
        return Block.load(layer, config, attention)

    return Decoder.load(weights, config, block)


def build_mixture(weights: WeightLoader) -> Decoder:
    checkpoint = weights.checkpoint
    config, heads = Config.read(checkpoint), Heads.read(checkpoint, NEOX)
    windows = layer_windows(checkpoint, config, first_sliding=0)
    renormalise = checkpoint.get("norm_topk_prob", default=checkpoint.get("model_type") != "qwen3_moe")
    routing = read_routing(checkpoint, renormalise=bool(renormalise))

    def block(layer: WeightLoader, index: int) -> Block:
        attention = Attention.load(layer / "self_attn", config, heads, window=windows[index], qk_norm=True)
        mixture = Mixture.load(layer / "mlp", config, routing) if has_experts(checkpoint, index) else None
        return Block.load(layer, config, attention, mixture)

    return Decoder.load(weights, config, block)


def has_experts(checkpoint: Checkpoint, layer: int) -> bool:
    with checkpoint.reading_settings():
        is_dense = layer in checkpoint.get("mlp_only_layers", default=())
        return not is_dense and (layer + 1) % checkpoint.size("decoder_sparse_step", default=1) == 0
