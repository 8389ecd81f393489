"""DeepSeek-V2 and V3, and GLM-4.7-Flash: latent attention, and experts in groups beside a shared one."""

import math
from dataclasses import replace

from tilewave.checkpoints.checkpoint import Checkpoint, GgufRope
from tilewave.checkpoints.weights import WeightLoader
from tilewave.layers.config import Config, read_rotary, rope_settings
from tilewave.layers.decoder import Block, Decoder
from tilewave.layers.experts import Mixture, read_routing
from tilewave.layers.latent_attention import LatentAttention, LatentHeads
from tilewave.ops.route import Routing

GGUF_NAMES = {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "attn_k_b": "self_attn.k_b_proj",
    "attn_v_b": "self_attn.v_b_proj",
}
_SOFTMAX, _SIGMOID = 1, 2  # GGUF's `expert_gating_func`


def build(weights: WeightLoader) -> Decoder:
    checkpoint = weights.checkpoint
    weights.rename(gguf=GGUF_NAMES)
    is_v3 = checkpoint.get("model_type") in ("deepseek_v3", "glm4_moe_lite")
    checkpoint.assumed = {"norm_topk_prob": is_v3}
    config, heads = Config.read(checkpoint), latent_heads(checkpoint)
    is_glm_flash = config.layers in (47, 48) and config.vocab_size == 154880  # whose first GGUF files name no function

    def block(layer: WeightLoader, index: int) -> Block:
        attention = LatentAttention.load(layer / "self_attn", config, heads)
        return Block.load(layer, config, attention, mixture(layer, config, index, sigmoid=is_v3 or is_glm_flash))

    return Decoder.load(weights, config, block)


def latent_heads(checkpoint: Checkpoint) -> LatentHeads:
    size = checkpoint.size
    rotated = size("qk_rope_head_dim", "rope.dimension_count")
    if checkpoint.is_gguf:
        plain = size("attention.key_length_mla", "attention.key_length") - rotated
        weight = 10 * checkpoint.factor("rope.scaling.yarn_log_multiplier", default=0.0)
    else:
        plain = size("qk_nope_head_dim")
        weight = rope_settings(checkpoint).get("mscale_all_dim") or 0.0
    rotary = read_rotary(checkpoint, rotated, GgufRope("normal", {"mscale": weight, "mscale_all_dim": weight}))
    sharpening = 1 + 0.1 * weight * max(-math.log(rotary.spec.freq_scale), 0)  # YaRN's, for the whole head
    return LatentHeads(
        count=size("num_attention_heads"),
        query_rank=size("q_lora_rank", "attention.q_lora_rank", default=0),
        latent_size=size("kv_lora_rank", "attention.kv_lora_rank"),
        plain_size=plain,
        rotated_size=rotated,
        value_size=size("v_head_dim", "attention.value_length_mla", "attention.value_length"),
        rotary=rotary,
        scale=sharpening**2 / (plain + rotated) ** 0.5,
    )


def mixture(layer: WeightLoader, config: Config, index: int, *, sigmoid: bool) -> Mixture | None:
    """None for a dense layer."""
    checkpoint = layer.checkpoint
    size, routing = checkpoint.size, grouped_routing(checkpoint, sigmoid=sigmoid)
    with checkpoint.reading_settings():
        is_dense = index < size("first_k_dense_replace", "leading_dense_block_count", default=0)
        if kinds := checkpoint.get("mlp_layer_types"):
            is_dense = index < config.layers and kinds[index] == "dense"
    shared_size = size("n_shared_experts", "expert_shared_count", default=0) * size("moe_intermediate_size")
    return None if is_dense else Mixture.load(layer / "mlp", config, routing, shared_size=shared_size)


def grouped_routing(checkpoint: Checkpoint, *, sigmoid: bool) -> Routing:
    """`sigmoid` is the scoring function, unless a GGUF file names one."""
    size = checkpoint.size
    with checkpoint.reading_settings():
        checkpoint.expect("expert_gating_func", _SOFTMAX, _SIGMOID)
        sigmoid = checkpoint.get("expert_gating_func", default=_SIGMOID if sigmoid else _SOFTMAX) == _SIGMOID
        in_groups = sigmoid or checkpoint.is_gguf or checkpoint.get("topk_method") == "group_limited_greedy"
        return replace(
            read_routing(checkpoint, renormalise=bool(checkpoint.get("norm_topk_prob", "expert_weights_norm"))),
            scoring="sigmoid" if sigmoid else "softmax",
            scale=checkpoint.factor("routed_scaling_factor", "expert_weights_scale", default=1.0),
            groups=size("n_group", "expert_group_count", default=1) if in_groups else 1,
            chosen_groups=size("topk_group", "expert_group_used_count", default=1) if in_groups else 1,
            group_top=2 if sigmoid else 1,
        )
