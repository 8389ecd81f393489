"""GGUF's names for the tensors and settings that architectures have in common, and transformers' names for them."""

import re
from collections.abc import Mapping

# A name with no ending stands for its weight and its bias.
TENSORS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_sinks.weight": "self_attn.sinks",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
}
for _part in ("gate", "up", "gate_up", "down"):
    TENSORS[f"ffn_{_part}"] = f"mlp.{_part}_proj"
    TENSORS[f"ffn_{_part}_shexp"] = f"mlp.shared_experts.{_part}_proj"
    TENSORS[f"ffn_{_part}_exps.weight"] = f"mlp.experts.{_part}_proj"
    TENSORS[f"ffn_{_part}_exps.bias"] = f"mlp.experts.{_part}_proj_bias"

SETTINGS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}

SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def renamed(name: str, table: Mapping[str, str]) -> str:
    """`blk.0.attn_q.weight` as transformers calls it."""
    layer = re.match(r"blk\.(\d+)\.", name)
    prefix, rest = (f"model.layers.{layer[1]}.", name[layer.end() :]) if layer else ("", name)
    module, dot, ending = rest.partition(".")
    return prefix + table.get(rest, table.get(module, module) + dot + ending)
