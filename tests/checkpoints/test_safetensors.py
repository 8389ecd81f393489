"""Nothing in a checkpoint is dropped in silence, and logits that are not finite name their cause."""

import json
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import reciter, typist

import tilewave as tw
from tilewave import checkpoints
from tilewave.errors import IgnoredWarning
from tilewave.loading.options import LoadOptions
from tilewave.loading.precision import activation_type
from tilewave.ops.case import nmse

TOKENS = list(range(5, 45))


def changed(folder, tensors=None, **settings):
    config, weights = folder / "config.json", folder / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    save_file({name: tensor.clone() for name, tensor in load_file(weights).items()} | (tensors or {}), weights)
    return folder


def error(folder, model):
    return nmse(tw.load(folder, dtype="float32").logits(TOKENS), model(torch.tensor([TOKENS])).logits[0])


def test_a_stored_head_wins_over_tying(tmp_path):
    model = typist(tmp_path)
    assert error(changed(tmp_path, tie_word_embeddings=True), model) < 1e-10


def test_a_copy_of_the_embeddings_is_kept_once(tmp_path):
    embeddings = typist(tmp_path).model.embed_tokens.weight
    folder = changed(tmp_path, {"lm_head.weight": embeddings}, tie_word_embeddings=True)
    decoder = tw.load(folder, backend="torch")._runner.decoder
    assert decoder.head.weights[0] is decoder.embeddings


def test_mistrals_layers_need_not_all_slide(tmp_path):
    typist(tmp_path)
    changed(tmp_path, model_type="mistral", sliding_window=8, layer_types=["full_attention", "sliding_attention"])
    assert error(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)) < 1e-10


@pytest.mark.parametrize(
    ("tensors", "settings", "named"),
    [
        ({}, {"num_hidden_layers": 1}, "model.layers.1.input_layernorm.weight, .* and 6 more"),
        ({"score.ids": torch.ones(1).int()}, {}, "score.ids"),
    ],
)
def test_tensors_that_the_model_does_not_use_are_named(tensors, settings, named, tmp_path):
    typist(tmp_path)
    with pytest.warns(IgnoredWarning, match=named):
        tw.load(changed(tmp_path, tensors, **settings))


def test_stored_frequencies_are_no_loss(tmp_path):
    typist(tmp_path)
    with warnings.catch_warnings(action="error", category=IgnoredWarning):
        assert (
            tw.load(changed(tmp_path, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)})).context == 2048
        )


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({"lm_head.weight_scale": torch.ones(1)}, {}, "cannot use: 'lm_head.weight_scale'"),
        ({"model.layers.1.mlp.up_proj.lora_A.weight": torch.ones(2, 64)}, {}, "cannot use: .*lora_A"),
        ({"model.layers.0.gate": torch.ones(1)}, {}, "cannot use: 'model.layers.0.gate'"),
        ({"model.rotation.weight": torch.ones(1)}, {}, "cannot use: 'model.rotation.weight'"),
        ({"model.norm.bias": torch.ones(64)}, {}, "cannot use: 'model.norm.bias'"),
        ({"lm_head.weight": torch.ones(97, 64).to(torch.float8_e4m3fn)}, {}, "lm_head.weight is quantized"),
        ({}, {"rope_parameters": {"rope_type": "dynamic", "factor": "4.0"}}, "factor is str"),
        ({}, {"num_key_value_heads": [2, 1]}, "num_key_value_heads is list"),
        ({}, {"model_type": "mistral", "layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
    ],
)
def test_what_would_change_the_result_is_refused(tensors, settings, message, tmp_path):
    typist(tmp_path)
    with pytest.raises(tw.TilewaveError, match=message):
        tw.load(changed(tmp_path, tensors, **settings))


@pytest.mark.parametrize("path", ["~nobody-at-all/m.gguf", "x" * 5000 + ".gguf"])
def test_paths_that_lead_nowhere(path):
    with pytest.raises(tw.TilewaveError, match="is missing"):
        tw.load(path)


@pytest.mark.parametrize(("gain", "dtype", "cause"), [(torch.nan, "float32", "damaged"), (3e4, "float16", "65504")])
def test_logits_that_are_not_finite(gain, dtype, cause, tmp_path):
    model = tw.load(reciter(tmp_path / "m.gguf", "abc", gain=gain), dtype=dtype)
    for call in (lambda: model.generate("a"), lambda: model.generate("a", temperature=1.0), lambda: model.logits([1])):
        with pytest.raises(tw.TilewaveError, match=cause):
            call()
    assert model._driver.engine.blocks_in_use == 0


def test_a_gpu_gets_float16_unless_the_model_was_saved_with_more_range(tmp_path):
    def default(source):
        return activation_type(LoadOptions(), torch.device("meta"), checkpoints.find(source))

    typist(tmp_path)
    assert default(reciter(tmp_path / "m.gguf", "ab")) == default(changed(tmp_path, dtype="float16")) == torch.float16
    assert default(changed(tmp_path, dtype="bfloat16")) == torch.bfloat16
