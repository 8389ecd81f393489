"""What converters and publishers really write."""

import base64
import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from tiny import SMALL, random_model, reciter, typist, with_keys

import tilewave as tw
from tilewave.ops.case import nmse

REFERENCE = Path(__file__).parents[1] / "models/reference"
TOKENS = list(range(5, 45))


def read(name):
    reader = gguf.GGUFReader(REFERENCE / name / "model.gguf")
    keys = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return keys, {tensor.name: np.array(gguf.dequantize(tensor.data, tensor.tensor_type)) for tensor in reader.tensors}


def written(path, keys, tensors):
    """A tensor is float32 values, or blocks with their type."""
    writer = gguf.GGUFWriter(path, keys["general.architecture"])
    with_keys({key: value for key, value in keys.items() if key != "general.architecture"})(writer)
    for name, tensor in tensors.items():
        values, kind = tensor if isinstance(tensor, tuple) else (np.ascontiguousarray(tensor, np.float32), None)
        writer.add_tensor(name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def logits(path, **options):
    return tw.load(path, dtype="float32", **options).logits(TOKENS)


@pytest.mark.parametrize("name", ["gpt-oss", "qwen35"])
def test_a_scale_beside_each_weight(name, backend, tmp_path):
    """As beside NVFP4 and FP8 weights. A stack of experts has one for each."""
    source, kind = np.random.default_rng(0), gguf.GGMLQuantizationType.Q8_0
    keys, products = read(name)
    stored = dict(products)
    for tensor, values in products.items():
        if tensor.endswith(".weight") and values.ndim > 1 and values.shape[-1] % 32 == 0:
            scales = source.uniform(0.2, 5, values.shape[:-2] or 1).astype(np.float32)
            factors = scales.reshape(*values.shape[:-2], 1, 1)
            blocks, module = gguf.quantize(values / factors, kind), tensor.removesuffix(".weight")
            stored |= {tensor: (blocks, kind), f"{module}.scale": scales, f"{module}.input_scale": scales + 1}
            products[tensor] = gguf.dequantize(blocks, kind) * factors
    want = logits(written(tmp_path / "products.gguf", keys, products))
    assert nmse(logits(written(tmp_path / "scaled.gguf", keys, stored), backend=backend), want) < 1e-8


@pytest.mark.parametrize("part", ["ffn_down", "ffn_up"])
def test_the_default_type_holds_a_large_residual_and_a_large_gated_activation(part, tmp_path):
    keys, tensors = read("qwen35")
    tensors[f"blk.0.{part}.weight"] *= 2**20
    path = written(tmp_path / "m.gguf", keys, tensors)
    with pytest.raises(ArithmeticError):
        tw.load(path, dtype="float16").logits(TOKENS)
    assert tw.load(path, dtype=tw.load(path, device="meta").dtype).logits(TOKENS).isfinite().all()


@pytest.mark.parametrize(
    ("keys", "layer_types"),
    [
        ({"rope.freq_base": 1e6}, ["full_attention"] * 2),  # as in Rnj-1
        (  # as Ollama writes it
            {"rope.global.freq_base": 1e6, "rope.local.freq_base": 300.0, "attention.sliding_window": 8},
            ["sliding_attention"] * 2,
        ),
    ],
)
def test_gemma3s_windows_and_bases(keys, layer_types, tmp_path):
    ropes = {"full_attention": {"rope_theta": 1e6}, "sliding_attention": {"rope_theta": 300.0}}
    sizes = SMALL | {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 8, "layer_types": layer_types}
    rope_parameters = {kind: rope | {"rope_type": "default"} for kind, rope in ropes.items()}
    model = random_model(tmp_path, transformers.Gemma3TextConfig(**sizes, rope_parameters=rope_parameters))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA3, 2)
    tensors = {
        names.get_name(name, (".weight",)): values.numpy() + ("norm" in name)
        for name, values in model.state_dict().items()
        if name != "lm_head.weight"
    }
    keys = keys | {"block_count": 2, "embedding_length": 64, "feed_forward_length": 96, "attention.key_length": 16}
    keys |= {"attention.head_count": 4, "attention.head_count_kv": 2}
    metadata = {"general.architecture": "gemma3"} | {f"gemma3.{key}": value for key, value in keys.items()}
    assert nmse(logits(written(tmp_path / "m.gguf", metadata, tensors)), model(torch.tensor([TOKENS])).logits[0]) < 1e-8


@pytest.mark.filterwarnings("error::tilewave.errors.FallbackWarning")
def test_gemma4_12b(tmp_path):
    if "gemma4_unified" not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a later transformers")
    text = SMALL | {"head_dim": 32, "global_head_dim": 32, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.AutoConfig.for_model("gemma4_unified", text_config=text | {"pad_token_id": 0})
    model = random_model(tmp_path, config, transformers.AutoModelForImageTextToText)
    assert nmse(logits(tmp_path), model(input_ids=torch.tensor([TOKENS])).logits[0]) < 1e-8


def test_suppressed_tokens_of_a_gguf_file(tmp_path):
    def suppress(tokens):
        return {"tokenizer.ggml.suppress_tokens": [tokens.index("c"), tokens.index("<unk>"), tokens.index("<s>")]}

    assert tw.load(reciter(tmp_path / "m.gguf", "abcd", keys=suppress)).generate("a") == "b"


def test_suppressed_tokens_of_safetensors(tmp_path):
    theirs, banned = typist(tmp_path), list(range(0, 90, 2))
    (tmp_path / "generation_config.json").write_text(json.dumps({"suppress_tokens": banned}))
    want = theirs.generate(torch.tensor([TOKENS]), max_new_tokens=20, do_sample=False, suppress_tokens=banned)
    model = tw.load(tmp_path, dtype="float32")
    assert model.generate(TOKENS, max_new_tokens=20) == model.detokenize(want[0, len(TOKENS) :])


@pytest.mark.parametrize("end", ["<|file_sep|>", "<|fim_pad|>", "<|repo_name|>"])
def test_the_next_file_ends_a_completion(end, tmp_path):
    assert tw.load(reciter(tmp_path / "m.gguf", ["a", "b", end, "c"], controls=[end])).generate("a") == "b"
    typist(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_tokens([end])
    tokenizer.save_pretrained(tmp_path)
    assert tw.load(tmp_path)._tokenizer.stop_tokens == {tokenizer.convert_tokens_to_ids(end)}


def test_mistrals_tokenizer_files(tmp_path):
    random_model(tmp_path, transformers.MistralConfig(**SMALL | {"vocab_size": 300}))
    pieces, controls = [bytes([byte]) for byte in range(256)] + [b"ok"], ["<unk>", "<s>", "</s>", "[INST]", "<pad>"]
    counts = {"num_vocab_tokens": 257, "default_vocab_size": 262, "default_num_special_tokens": 5}
    tekken = {
        "config": {"pattern": r"\S+|\s+", "version": "v7", **counts},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(piece).decode()} for rank, piece in enumerate(pieces)],
        "special_tokens": [{"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(controls)],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "[INST]{{ messages[0].content }}"}))
    assert tw.load(tmp_path).tokenize([{"role": "user", "content": "ok"}]) == [3, 261]


def test_an_adapter_beside_the_weights_is_refused(tmp_path):
    typist(tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(tw.TilewaveError, match="has an adapter"):
        tw.load(tmp_path)
