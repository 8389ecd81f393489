"""MiniMax-M2: Q and K are each normed across all their heads, and every layer has experts."""

from dataclasses import dataclass

from torch import Tensor

from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.attention import Attention
from tilewave.layers.batch import Batch
from tilewave.layers.cache import Cache
from tilewave.layers.config import NEOX, Config, Heads
from tilewave.layers.decoder import Block, Decoder
from tilewave.layers.experts import Mixture
from tilewave.layers.norm import RmsNorm
from tilewave.models.deepseek2 import grouped_routing

_NAMES = {
    **{"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"},
    "mlp.e_score_correction_bias": "mlp.gate.e_score_correction_bias",
}


@dataclass(frozen=True)
class WideNormAttention(Attention):
    norms: list[RmsNorm]  # of Q and K

    def rotate_and_store(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, cache: Cache) -> Tensor:
        q, k = (norm.apply(x.flatten(1)).view(x.shape) for norm, x in zip(self.norms, (q, k), strict=True))
        return super().rotate_and_store(q, k, v, batch, cache)


def build(weights: WeightLoader) -> Decoder:
    checkpoint = weights.checkpoint
    weights.rename(safetensors=_NAMES)
    checkpoint.expect("scoring_func", "sigmoid")
    head_size = checkpoint.size("head_dim", default=128)
    share = checkpoint.size("rotary_dim", default=head_size) / head_size
    checkpoint.assumed = {
        "head_dim": head_size,
        "partial_rotary_factor": share,
        "rope_theta": 5e6,
        "norm_topk_prob": True,
    }
    config, heads = Config.read(checkpoint), Heads.read(checkpoint, NEOX)
    routing = grouped_routing(checkpoint, sigmoid=True)

    def block(layer: WeightLoader, index: int) -> Block:
        attention, counts = Attention.load(layer / "self_attn", config, heads), {"q": heads.count, "k": heads.kv_count}
        norms = [
            RmsNorm.load(layer / f"self_attn.{name}_norm", config, count * heads.size) for name, count in counts.items()
        ]
        mixer = WideNormAttention(**vars(attention), norms=norms)
        return Block.load(layer, config, mixer, Mixture.load(layer / "mlp", config, routing))

    return Decoder.load(weights, config, block, predicts=False)
