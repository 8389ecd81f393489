"""attn_implementation="tilewave" against eager attention, on small random models."""

import copy

import pytest
import torch
import transformers
from support import DEVICE

import tilewave as tw
from tilewave.adapters import transformers as adapter
from tilewave.errors import FallbackWarning
from tilewave.ops.case import nmse

pytestmark = pytest.mark.filterwarnings("error::tilewave.errors.FallbackWarning")
tw.register_transformers()

SMALL = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 16}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
VISION = {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 2}
MARKS = {"image_token_id": 98, "video_token_id": 97, "vision_start_token_id": 96, "vision_end_token_id": 95}
MODELS = {
    "llama": SMALL | {"head_dim": 12},
    "gemma2": SMALL | SLIDING | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "gemma3_text": SMALL | SLIDING | {"query_pre_attn_scalar": 4},
    "gpt_oss": SMALL | SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": SMALL | LATENT | EXPERTS | {"num_key_value_heads": 4, "first_k_dense_replace": 1},
    "qwen2_vl": {"text_config": SMALL | MROPE, "vision_config": VISION, **MARKS},
}
TOKENS = torch.randint(2, 90, (3, 17), generator=torch.Generator().manual_seed(0)).to(DEVICE)
KEPT = torch.arange(17, device=DEVICE) < torch.tensor([[17], [11], [3]], device=DEVICE)
PADDINGS = {"none": None, "right": KEPT.long(), "left": KEPT.flip(1).long()}


def pair(kind, settings=None, maker=transformers.AutoModelForCausalLM):
    """The same weights with eager attention and with tilewave's."""
    maker = transformers.AutoModelForImageTextToText if kind == "qwen2_vl" else maker
    models = []
    for implementation in ("eager", "tilewave"):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(settings or MODELS[kind]))
        model = maker.from_config(config, attn_implementation=implementation, experts_implementation="eager")
        for parameter in model.parameters():  # so that sinks, caps and windows matter
            parameter.data.normal_(std=0.2 if parameter.ndim > 1 else 0.7)
        models.append(model.eval().requires_grad_(False).to(DEVICE))
    return models


@pytest.fixture
def calls(monkeypatch):
    """The arguments of every call that reaches tilewave."""
    seen = []

    def recording(function):
        return lambda *args, **options: seen.append((args, options)) or function(*args, **options)

    for name in ("attention", "varlen_attention"):
        monkeypatch.setattr(adapter, name, recording(getattr(adapter, name)))
    return seen


def assert_same_logits(models, kept=..., **inputs):
    want, got = (model(**inputs)[0][kept] for model in models)
    assert nmse(got, want) < 1e-10


def assert_same_generation(models, **inputs):
    wanted = {"max_new_tokens": 9, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    want, got = (model.generate(**wanted | {"disable_compile": True} | inputs) for model in models)
    assert torch.equal(got.sequences, want.sequences)
    assert nmse(torch.stack(got.logits), torch.stack(want.logits)) < 1e-10


@pytest.mark.parametrize("kind", MODELS)
def test_padded_or_not_it_matches_with_no_mask(kind, calls):
    models = pair(kind)
    for padding in PADDINGS.values():
        assert_same_logits(models, ... if padding is None else padding.bool(), input_ids=TOKENS, attention_mask=padding)
    for padding in (torch.ones_like(TOKENS), PADDINGS["left"]):
        assert_same_generation(models, input_ids=TOKENS, attention_mask=padding)
    assert calls
    assert not any("mask" in options for _, options in calls)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_static_caches_and_gaps_need_one_row_of_mask(kind, side, calls):
    cache = {"cache_implementation": "static"} if side == "left" else {}
    padding = PADDINGS[side] if side == "left" else PADDINGS[side].index_fill(1, torch.tensor(16, device=DEVICE), 1)
    assert_same_generation(pair(kind), input_ids=TOKENS, attention_mask=padding, **cache)
    assert {options["mask"].shape[1:3] for _, options in calls if "mask" in options} == {(1, 1)}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_prompt_in_chunks(cache):
    options = {"cache_implementation": cache, "prefill_chunk_size": 5}
    assert_same_generation(pair("gemma3_text"), input_ids=TOKENS, attention_mask=PADDINGS["left"], **options)


def test_keys_and_values_are_not_copied(calls):
    result = pair("gemma3_text", MODELS["gemma3_text"] | {"sliding_window": 99})[1](TOKENS, PADDINGS["left"])
    layer = result[1].layers[-1]
    (_, k, v), _ = calls[-1]
    assert (k.data_ptr(), v.data_ptr(), k.shape[2]) == (layer.keys.data_ptr(), layer.values.data_ptr(), 2)


def test_packed_sequences(calls):
    eager, ours = pair("gemma2")
    lengths = (2, 11, 4)
    positions = torch.cat([torch.arange(length, device=DEVICE) for length in lengths])[None]
    want = torch.cat([eager(part).logits for part in TOKENS.split(lengths, 1)], 1)
    assert nmse(ours(TOKENS, position_ids=positions, use_cache=False).logits, want) < 1e-10
    offsets = torch.tensor([0, 2, 13, 17], device=DEVICE)
    assert nmse(ours(TOKENS[:1], position_ids=positions, cu_seq_lens_q=offsets).logits, want[:1]) < 1e-10
    assert [len(args) for args, _ in calls] == [5] * 4  # varlen_attention


def test_a_custom_mask():
    visible = (torch.rand(3, 1, 17, 17, generator=torch.Generator().manual_seed(0)) > 0.5) | torch.eye(17).bool()
    additive = torch.where(visible, 0.0, torch.finfo(torch.float32).min).to(DEVICE)
    eager, ours = pair("llama")
    for mask in (additive, visible.to(DEVICE)):
        assert nmse(ours(TOKENS, mask).logits, eager(TOKENS, additive).logits) < 1e-10


def test_an_image(calls):
    tokens = TOKENS[:2].clone()
    tokens[:, 8:14] = torch.tensor([96, 98, 98, 98, 98, 95])
    pixels = torch.randn(32, 24, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    image = {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 4, 4]] * 2, device=DEVICE)}
    image["mm_token_type_ids"] = (tokens == 98).long()
    assert_same_generation(pair("qwen2_vl"), input_ids=tokens, attention_mask=PADDINGS["left"][:2], **image)
    assert not calls[0][1]["causal"]


def test_a_pattern_that_has_no_options():
    settings = SMALL | {"attention_chunk_size": 5, "head_dim": 16, "moe_layers": [], "no_rope_layers": [1, 0]}
    assert_same_logits(pair("llama4_text", settings), KEPT.flip(1), input_ids=TOKENS, attention_mask=PADDINGS["left"])


def test_a_model_that_adds_the_mask_itself_stays_right_and_warns():
    models = pair("bloom", {"vocab_size": 99, "hidden_size": 32, "n_layer": 1, "n_head": 2})
    with pytest.warns(FallbackWarning, match="computes with its attention mask"):
        assert_same_logits(models, KEPT.flip(1), input_ids=TOKENS, attention_mask=PADDINGS["left"])


def test_an_encoder_with_a_window(calls):
    settings = SMALL | {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2}
    models = pair("modernbert", settings, transformers.AutoModel)
    assert_same_logits(models, KEPT, input_ids=TOKENS, attention_mask=PADDINGS["right"])
    assert calls[1][1]["window"] == (3, 3)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("t5", {"d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}),
        (
            "bart",
            {"encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2, "decoder_attention_heads": 2},
        ),
    ],
)
def test_cross_attention_and_position_bias(kind, settings):
    models = pair(kind, settings | {"vocab_size": 99, "d_model": 32}, transformers.AutoModelForSeq2SeqLM)
    assert_same_logits(models, input_ids=TOKENS, attention_mask=PADDINGS["right"], decoder_input_ids=TOKENS[:, :7])
    assert_same_generation(models, input_ids=TOKENS, attention_mask=PADDINGS["right"])


def test_a_compiled_model():
    eager, ours = pair("gemma2")
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_same_logits((eager, compiled), KEPT, input_ids=TOKENS, attention_mask=PADDINGS["right"], use_cache=False)


@pytest.mark.gpu
def test_a_static_cache_with_its_compiled_step():
    eager, ours = pair("llama")
    inputs = {"input_ids": TOKENS, "attention_mask": PADDINGS["left"], "max_new_tokens": 9, "do_sample": False}
    assert torch.equal(ours.generate(**inputs, cache_implementation="static"), eager.generate(**inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss", "deepseek_v3"])
def test_half_precision_is_as_close_as_eagers(kind):
    models = pair(kind, MODELS[kind] | {"head_dim": 64} if "head_dim" in MODELS[kind] else None)
    want = models[0](TOKENS, PADDINGS["left"]).logits[KEPT.flip(1)]
    theirs, ours = (nmse(model.half()(TOKENS, PADDINGS["left"]).logits[KEPT.flip(1)], want) for model in models)
    assert ours < 2 * theirs


def test_what_cannot_be_done_is_refused():
    model = pair("llama")[1]
    with pytest.raises(tw.TilewaveError, match="attention weights"):
        model(TOKENS, output_attentions=True)
    assert model.requires_grad_()(TOKENS).logits.requires_grad
    with pytest.raises(tw.TilewaveError, match="training mode"):
        model.train()(TOKENS)
    with pytest.raises(tw.TilewaveError, match=r"dropout is 0\.1"):
        pair("llama", SMALL | {"attention_dropout": 0.1})[1].train()(TOKENS)
