"""The settings of the models that `random:` offers, as their config.json has them."""

from typing import Any


def _model(
    kind: str, vocabulary: int, width: int, layers: int, heads: tuple[int, int], **others: Any
) -> dict[str, Any]:
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "num_hidden_layers": layers}
    counts = {"num_attention_heads": heads[0], "num_key_value_heads": heads[1]}
    return {"model_type": kind, **sizes, **counts, "tie_word_embeddings": False, **others}


def _experts(count: int, chosen: int, size: int) -> dict[str, Any]:
    return {"num_local_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": size}


# The published sizes are the primes from 20 million up. The multipliers are arbitrary.
_NGRAMS: dict[str, Any] = {
    "ple.layer_multipliers": [23_456_789_012_347, 12_345_678_901_237, 34_567_890_123_461],
    "ple.head_vocab_sizes": [20_000_000 - head for head in range(16)],
    "ple.head_offsets": [20_000_000 * head for head in range(16)],
    "ple.eos_token_id": 248044,
}

# fmt: off
MODELS = {
    "llama-2-7b": _model("llama", 32000, 4096, 32, (32, 32), intermediate_size=11008),
    "llama-3-8b": _model("llama", 128256, 4096, 32, (32, 8), intermediate_size=14336),
    "qwen2-0.5b": _model("qwen2", 151936, 896, 24, (14, 2), intermediate_size=4864, tie_word_embeddings=True),
    "qwen3-30b-a3b": _model(
        "qwen3_moe", 151936, 2048, 48, (32, 4), **_experts(128, 8, 768), head_dim=128, norm_topk_prob=True,
    ),
    "gpt-oss-20b": _model(
        "gpt_oss", 201088, 2880, 24, (64, 8), **_experts(32, 4, 2880), head_dim=64, sliding_window=128,
    ),
    "qwen3.5-35b-a3b": _model(
        "qwen3_5_moe_text", 248320, 2048, 40, (16, 2), **_experts(256, 8, 512), shared_expert_intermediate_size=512,
        head_dim=256, linear_num_key_heads=16, linear_num_value_heads=32, linear_key_head_dim=128,
        linear_value_head_dim=128, num_nextn_predict_layers=1,
    ),
    "qwen3.5-27b": _model(
        "qwen3_5_text", 248320, 5120, 64, (24, 4), intermediate_size=17408, head_dim=256, linear_num_key_heads=16,
        linear_num_value_heads=48, linear_key_head_dim=128, linear_value_head_dim=128, num_nextn_predict_layers=1,
    ),
    "qwen3.8-flash-next": _model(
        "qwen4_exp_text", 248320, 2560, 48, (24, 2), **_experts(512, 10, 640), shared_expert_intermediate_size=640,
        linear_num_key_heads=16, linear_num_value_heads=48, linear_key_head_dim=128, linear_value_head_dim=128,
        partial_rotary_factor=0.25, output_gate_type="sigmoid", indexer_n_heads=4, indexer_head_dim=128,
        indexer_budget=2048, indexer_compress_ratio=4, ple_layer_ids=[2], num_nextn_predict_layers=1, **_NGRAMS,
    ),
    "glm-4.7-flash": _model(
        "glm4_moe_lite", 154880, 2048, 47, (20, 20), **_experts(64, 4, 1536), intermediate_size=10240,
        n_shared_experts=1, first_k_dense_replace=1, routed_scaling_factor=1.8, q_lora_rank=768, kv_lora_rank=512,
        qk_nope_head_dim=192, qk_rope_head_dim=64, v_head_dim=256, num_nextn_predict_layers=1,
    ),
    "nemotron-3-nano-30b-a3b": _model(
        "nemotron_h", 131072, 2688, 52, (32, 2), **_experts(128, 6, 1856), moe_shared_expert_intermediate_size=3712,
        routed_scaling_factor=2.5, head_dim=128, mamba_num_heads=64, mamba_head_dim=64, n_groups=8, ssm_state_size=128,
        hybrid_override_pattern="MEMEM*E" * 5 + "MEMEMEM*E" + "MEMEMEME",
    ),
    "gemma-4-26b-a4b": _model(
        "gemma4_text", 262144, 2816, 30, (16, 8), **_experts(128, 8, 704), enable_moe_block=True,
        intermediate_size=2112, head_dim=256, global_head_dim=512, num_global_key_value_heads=2, attention_k_eq_v=True,
        sliding_window=1024, hidden_size_per_layer_input=0, final_logit_softcapping=30.0, tie_word_embeddings=True,
    ),
}
# fmt: on
