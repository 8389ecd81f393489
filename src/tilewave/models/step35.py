"""Step 3.5 Flash: a gate for each head, more heads in the sliding layers, and limits on some layers' activations."""

from dataclasses import replace

from tilewave.checkpoints.checkpoint import Checkpoint
from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.activations import Limited
from tilewave.layers.attention import Attention
from tilewave.layers.config import NEOX, Config, Heads, read_rotary
from tilewave.layers.decoder import Block, Decoder, FeedForward
from tilewave.layers.experts import Experts, Mixture, Router
from tilewave.layers.mlp import Mlp
from tilewave.models.deepseek2 import grouped_routing

_NAMES = {
    **{f"moe.{part}_proj.weight": f"mlp.experts.{part}_proj" for part in ("gate", "up", "down")},
    **{"moe.router_bias": "mlp.gate.e_score_correction_bias", "moe": "mlp", "share_expert": "mlp.shared_experts"},
}
_SETTINGS = {
    "moe_num_experts": "num_local_experts",
    "moe_top_k": "num_experts_per_tok",
    "num_attention_groups": "num_key_value_heads",
    "moe_router_scaling_factor": "routed_scaling_factor",
}


def build(weights: WeightLoader) -> Decoder:
    checkpoint = weights.checkpoint
    weights.rename(gguf={"attn_gate": "self_attn.g_proj"}, safetensors=_NAMES)
    checkpoint.expect("moe_router_activation", "sigmoid")
    checkpoint.assumed = {usual: checkpoint.get(own) for own, usual in _SETTINGS.items()} | {
        **{"rms_norm_eps": 1e-5, "head_dim": 128},
        "norm_topk_prob": checkpoint.get("norm_expert_weight", default=not checkpoint.is_gguf),
    }
    config, routing = Config.read(checkpoint, norms_from_zero=True), grouped_routing(checkpoint, sigmoid=True)
    shared_size = checkpoint.size("share_expert_dim", "share_expert_dims", "expert_shared_feed_forward_length")
    checkpoint.get("leading_dense_block_count", "moe_every_n_layers")  # the tensors show which layers have experts

    def limited(index: int, *keys: str) -> Config:
        with checkpoint.reading_settings():
            limit = checkpoint.get(*keys, default=[0] * config.layers)[index]
            return replace(config, gate=Limited(float(limit))) if limit else config

    def mlp(weights: WeightLoader, index: int) -> FeedForward:
        shared = limited(index, "swiglu_limits_shared", "swiglu_clamp_shexp")
        if not weights.has("gate.weight"):
            return Mlp.load(weights, shared)
        router = Router.load(weights, config, routing)
        experts = Experts.load(
            weights / "experts", limited(index, "swiglu_limits", "swiglu_clamp_exp"), routing.experts
        )
        return Mixture(router, experts, Mlp.load(weights / "shared_experts", shared, shared_size))

    def block(layer: WeightLoader, index: int) -> Block:
        heads, window = _heads(checkpoint, index)
        attention = Attention.load(layer / "self_attn", config, heads, window=window, qk_norm=True)
        gated = attention.with_gate(layer / "self_attn", config, "g_proj", heads.count)
        return Block.load(layer, config, gated, mlp(layer / "mlp", index))

    return Decoder.load(weights, config, block, predicts=False)


def _heads(checkpoint: Checkpoint, index: int) -> tuple[Heads, int | None]:
    """And the layer's window. The lists may go on, for the layers that predict further tokens."""
    with checkpoint.reading_settings():
        slides = checkpoint.get("layer_types", "attention.sliding_window_pattern")[index] in ("sliding_attention", True)
        count = checkpoint.get("attention_other_setting", default={}).get("num_attention_heads")
    heads = Heads.read(checkpoint, NEOX, "sliding_attention" if slides else "full_attention", layer=index)
    if slides:
        count = checkpoint.size("num_sliding_attention_heads", default=count or heads.count)
        return replace(heads, count=count), checkpoint.size("sliding_window", "attention.sliding_window")
    if checkpoint.is_gguf:  # no key says that these layers turn half of each head
        return replace(heads, rotary=read_rotary(checkpoint, heads.size // 2, NEOX)), None
    return heads, None
