"""Qwen3-Next, Qwen3.5 and Qwen3.6: three gated delta nets to each layer of gated attention, dense or with experts."""

from torch import Tensor

from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.attention import Attention
from tilewave.layers.batch import Batch
from tilewave.layers.cache import Cache
from tilewave.layers.config import NEOX, Config, Heads, layer_types, pattern
from tilewave.layers.decoder import Block, Decoder, Mixer
from tilewave.layers.experts import Mixture, read_routing
from tilewave.layers.gated_delta import DeltaHeads, GatedDelta
from tilewave.layers.norm import Input
from tilewave.models.qwen3 import has_experts
from tilewave.ops.norm import times_sigmoid

GGUF_NAMES = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "attn_qkv_gate": "linear_attn.joined_qkvz",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta_alpha": "linear_attn.joined_ba",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.decay_rate",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}


class GatedAttention(Attention):
    """Each head's query is followed by a gate for its result."""

    def __call__(self, x: Input, batch: Batch, cache: Cache, residual: Tensor | None = None) -> Tensor:
        both, k, v = self.project(x, 2 * self.heads.count, self.heads.kv_count, self.heads.kv_count)
        q = self.rotate_and_store(both[:, 0::2], k, v, batch, cache)
        out = times_sigmoid(self.attend(q, batch, cache), both[:, 1::2])
        return self.output(out.flatten(1), residual=residual)


def build(weights: WeightLoader) -> Decoder:
    checkpoint = weights.checkpoint
    weights.rename(gguf=GGUF_NAMES, safetensors={"shared_expert": "shared_experts"})
    weights.skip("mtp")
    checkpoint.assumed = {"head_dim": 256}
    config, heads = Config.read(checkpoint, norms_from_zero=True), Heads.read(checkpoint, NEOX)
    delta_heads = DeltaHeads.read(checkpoint, cycled=checkpoint.get("model_type") in ("qwen35", "qwen35moe"))
    default = pattern(checkpoint, config, "attention.recurrent_layers", "full_attention_interval", period=4)
    recurrent = layer_types(checkpoint, config, "linear_attention", default)

    def mixer(layer: WeightLoader, index: int) -> Mixer:
        if index < config.layers and recurrent[index]:
            return GatedDelta.load(layer / "linear_attn", config, delta_heads)
        return gated_attention(layer, config, heads)

    def mixture(layer: WeightLoader, index: int) -> Mixture | None:
        if not checkpoint.get("num_experts", "num_local_experts") or not has_experts(checkpoint, index):
            return None
        return gated_mixture(layer, config)

    def block(layer: WeightLoader, index: int) -> Block:
        return Block.load(layer, config, mixer(layer, index), mixture(layer, index))

    return Decoder.load(weights, config, block)


def gated_attention(layer: WeightLoader, config: Config, heads: Heads) -> GatedAttention:
    projected = {"q_proj": 2 * heads.count, "k_proj": heads.kv_count, "v_proj": heads.kv_count}
    return GatedAttention.load(layer / "self_attn", config, heads, qk_norm=True, projected_heads=projected)


def gated_mixture(layer: WeightLoader, config: Config) -> Mixture:
    """Its shared expert has a gate."""
    checkpoint = layer.checkpoint
    routing = read_routing(checkpoint, renormalise=bool(checkpoint.get("norm_topk_prob", default=True)))
    shared_size = checkpoint.size("shared_expert_intermediate_size", "expert_shared_feed_forward_length")
    return Mixture.load(layer / "mlp", config, routing, shared_size=shared_size, shared_gate=True)
