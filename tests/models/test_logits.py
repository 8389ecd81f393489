"""The decoder against transformers."""

import json

import pytest
import torch
import transformers
from support import DEVICE
from tiny import DELTA_NET, SMALL, engine_of, fed, random_model

import tilewave as tw
from tilewave.errors import FallbackWarning
from tilewave.ops.case import nmse

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8, "factor": 4.0}
LONGROPE |= {"original_max_position_embeddings": 20}
MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}}),
    "mistral": ("mistral", {"sliding_window": 7, "head_dim": 32}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32}),
}
LATENT = {"kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16, "num_key_value_heads": 4}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
GEMMA4 = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 7, "vocab_size_per_layer_input": 97}
# Variants that the reference models of test_architectures.py lack.
MODELS |= {
    "deepseek_v2": (
        "deepseek_v2",
        LATENT | EXPERTS | GROUPS | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    ),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"num_experts": 4, "mlp_only_layers": [0]}),
    "granite": ("granite", {"attention_multiplier": 0.3, "residual_multiplier": 0.5, "logits_scaling": 4.0}),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64}),
}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16, "head_dim": 16}
GRANITE4 = {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_state": 16, "mamba_d_head": 32}
MODELS |= {
    "nemotron_h": ("nemotron_h", MAMBA | {"hybrid_override_pattern": "M-*-"}),
    "nemotron_3": (
        "nemotron_h",
        MAMBA | EXPERTS | {"hybrid_override_pattern": "ME*", "moe_shared_expert_intermediate_size": 32},
    ),
    "granite_4": ("granitemoehybrid", GRANITE4 | {"num_local_experts": 0, "position_embedding_type": "rope"}),
    "lfm2": ("lfm2", {"full_attn_idxs": [1], "conv_bias": True, "block_multiple_of": 32}),
    "minimax_m2": ("minimax_m2", {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "phi3": ("phi3", {"sliding_window": 7}),
}
VISION = {"depth": 1, "num_hidden_layers": 1, "hidden_size": 32, "embed_dim": 32, "intermediate_size": 32}
VISION |= {
    "num_heads": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "out_hidden_size": 64,
    "deepstack_visual_indexes": [0],
}
SECTIONS = {"head_dim": 16, "rope_parameters": {"rope_type": "default", "rope_theta": 90.0, "mrope_section": [2, 3, 3]}}
MULTIMODAL = {
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen3_vl"], SECTIONS),
    "qwen3_vl_moe": SECTIONS | EXPERTS | {"num_experts": 4},
    "qwen3_5": DELTA_NET,
    "qwen3_5_moe": DELTA_NET | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    "gemma3": {"head_dim": 16, "sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma4": GEMMA4 | {"hidden_size_per_layer_input": 8, "pad_token_id": 0},
    "muse_glimmer": {"head_dim": 16, "sliding_window": 7},
    "mistral3": {"model_type": "mistral", "sliding_window": None},
}
FOREIGN = {"gemma2": ("gemma2", {"head_dim": 16, "sliding_window": 7, "attn_logit_softcapping": None})}
TOKENS = torch.randint(97, (45,), generator=torch.Generator().manual_seed(0)).tolist()


def save_random(name, folder):
    kind, settings = (MODELS | FOREIGN)[name]
    return random_model(folder, transformers.AutoConfig.for_model(kind, **SMALL | settings))


@pytest.mark.parametrize("name", MODELS)
def test_random_models(name, backend, tmp_path):
    want = save_random(name, tmp_path)(torch.tensor([TOKENS])).logits[0]
    assert nmse(tw.load(tmp_path, dtype="float32", backend=backend).logits(TOKENS), want) < 1e-10


@pytest.mark.filterwarnings("error::tilewave.errors.IgnoredWarning", "error::tilewave.errors.FallbackWarning")
@pytest.mark.parametrize("kind", MULTIMODAL)
def test_the_text_part_of_a_multimodal_model(kind, tmp_path):
    config = transformers.AutoConfig.for_model(kind, text_config=SMALL | MULTIMODAL[kind], vision_config=dict(VISION))
    want = random_model(tmp_path, config, transformers.AutoModelForImageTextToText)(torch.tensor([TOKENS])).logits[0]
    assert nmse(tw.load(tmp_path, dtype="float32").logits(TOKENS), want) < 1e-10


def test_mistral4_as_transformers_saves_it(tmp_path):
    text = SMALL | LATENT | EXPERTS | {"model_type": "mistral4", "n_routed_experts": 4, "q_lora_rank": 32}
    config = transformers.AutoConfig.for_model("mistral3", text_config=text, vision_config=dict(VISION))
    want = random_model(tmp_path, config, transformers.AutoModelForImageTextToText)(torch.tensor([TOKENS])).logits[0]
    assert nmse(tw.load(tmp_path, dtype="float32").logits(TOKENS), want) < 1e-10


@pytest.mark.parametrize("pads", [False, True])
def test_prompts_in_chunks_share_steps_with_decoding(pads, backend, tmp_path):
    want = save_random("qwen2", tmp_path)(torch.tensor([TOKENS])).logits[0]
    engine = engine_of(tw.load(tmp_path, dtype="float32", backend=backend), step_tokens=16, pads=pads)
    got = fed(engine, [TOKENS[:15], TOKENS[:33], TOKENS[:7]], prompts=[12, 30, 1])
    assert max(nmse(own, want[: len(own)]) for own in got) < 1e-10


@pytest.mark.parametrize("scaling", [{"rope_type": "dynamic", "factor": 8.0}, LONGROPE], ids=["dynamic", "longrope"])
def test_frequencies_follow_each_sequences_own_length(scaling, backend, tmp_path, monkeypatch):
    settings = {"rope_parameters": scaling | {"rope_theta": 50.0}, "max_position_embeddings": 20}
    monkeypatch.setitem(MODELS, "stretched", ("llama", settings))

    def theirs(prompt, length):
        model = save_random("stretched", tmp_path)
        steps = [model(torch.tensor([TOKENS[:prompt]]), use_cache=True)]
        for token in TOKENS[prompt:length]:
            steps.append(model(torch.tensor([[token]]), past_key_values=steps[-1].past_key_values))
        return torch.cat([step.logits[0] for step in steps])

    want = [theirs(18, 23), theirs(40, 42)]
    engine = engine_of(tw.load(tmp_path, dtype="float32", backend=backend, context=64), step_tokens=32)
    assert max(map(nmse, fed(engine, [TOKENS[:23], TOKENS[:42]], prompts=[18, 40]), want)) < 1e-10


def test_an_fp8_cache_stays_close(tmp_path):
    want = save_random("qwen3", tmp_path)(torch.tensor([TOKENS])).logits[0]
    assert 1e-8 < nmse(tw.load(tmp_path, dtype="float32", k_format="F8_E4M3").logits(TOKENS), want) < 1e-2


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str)
def test_smollm2(smollm, dtype):
    tokens = transformers.AutoTokenizer.from_pretrained(smollm).encode(
        "Paris is the capital of France, and Rome is. " * 9
    )

    def theirs(dtype):
        model = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=dtype).to(DEVICE).requires_grad_(False)
        return model(torch.tensor([tokens], device=DEVICE)).logits[0]

    want = theirs(torch.float32)
    limit = 1e-9 if dtype == torch.float32 else 2 * nmse(theirs(dtype), want)  # transformers' own rounding
    assert nmse(tw.load(smollm, dtype=dtype).logits(tokens), want) < limit


def test_another_architecture_runs_in_transformers(backend, tmp_path):
    want = save_random("gemma2", tmp_path)(torch.tensor([TOKENS])).logits[0]
    with pytest.warns(FallbackWarning, match="runs in transformers"):
        model = tw.load(tmp_path, dtype="float32", backend=backend)
    assert nmse(model.logits(TOKENS), want) < 1e-10
    got = fed(model._driver.engine, [TOKENS[:32], TOKENS[:3]], prompts=[30, 2])
    assert max(nmse(own, want[: len(own)]) for own in got) < 1e-10
    assert model.generate(TOKENS, max_new_tokens=1) == f" {want[-1].argmax()}"
    assert model.statistics.backend == (backend or ("triton" if DEVICE.type == "cuda" else "torch"))


@pytest.mark.filterwarnings("ignore::tilewave.errors.FallbackWarning")
@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"model_type": "bloom"}, {}, "architecture is 'bloom'"),
        ({"model_type": ["new"]}, {}, "architecture is"),
        ({"tie_word_embeddings": False}, {}, "lack lm_head"),
        ({"hidden_size": 32}, {}, "transformers cannot load"),
        ({"transformers_weights": "adapter_model.bin"}, {}, "its own weight file"),
        ({}, {"k_format": "q8_0"}, "k_format and v_format need"),
        ({}, {"context": 257}, "at most 256"),
    ],
)
def test_what_that_route_refuses(change, options, message, tmp_path):
    save_random("gemma2", tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(tw.TilewaveError, match=message):
        tw.load(tmp_path, **options)
