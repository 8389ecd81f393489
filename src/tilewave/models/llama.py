"""Llama."""

from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.attention import Attention
from tilewave.layers.config import NORMAL, Config, Heads
from tilewave.layers.decoder import Block, Decoder
from tilewave.layers.experts import Mixture, read_routing


def build(weights: WeightLoader) -> Decoder:
    heads = Heads.read(weights.checkpoint, NORMAL)  # the converter reorders the rows of Q and K
    config = Config.read(weights.checkpoint)

    def block(layer: WeightLoader, index: int) -> Block:
        attention = Attention.load(layer / "self_attn", config, heads)
        return Block.load(layer, config, attention, mixture(layer, config))

    return Decoder.load(weights, config, block)


def mixture(layer: WeightLoader, config: Config) -> Mixture | None:
    """Mixtral's, if the model has experts."""
    if not layer.checkpoint.get("num_local_experts"):
        return None
    return Mixture.load(layer / "mlp", config, read_routing(layer.checkpoint))
