"""GLM-4.5 to 4.7: attention that turns half of each head, and DeepSeek-V3's experts."""

from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.attention import Attention
from tilewave.layers.config import NEOX, Config, Heads
from tilewave.layers.decoder import Block, Decoder
from tilewave.models.deepseek2 import mixture


def build(weights: WeightLoader) -> Decoder:
    checkpoint = weights.checkpoint
    checkpoint.assumed = {"rms_norm_eps": 1e-5, "first_k_dense_replace": 1, "norm_topk_prob": not checkpoint.is_gguf}
    config, heads = Config.read(checkpoint), Heads.read(checkpoint, NEOX)

    def block(layer: WeightLoader, index: int) -> Block:
        qk_norm = bool(checkpoint.get("use_qk_norm", default=layer.has("self_attn.q_norm.weight")))
        attention = Attention.load(layer / "self_attn", config, heads, qk_norm=qk_norm)
        return Block.load(layer, config, attention, mixture(layer, config, index, sigmoid=True))

    return Decoder.load(weights, config, block)
