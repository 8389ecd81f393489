"""GGUF files, written by the gguf package from transformers' models, against those models."""

import json
import struct

import numpy as np
import pytest
import torch
import transformers
from support import tilewave
from tiny import engine_of, fed, with_keys

import tilewave as tw
from tilewave.checkpoints.gguf import vocabulary
from tilewave.ops.case import nmse
from tilewave.runtime import memory

gguf = pytest.importorskip("gguf")
Type = gguf.GGMLQuantizationType

SIZES = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 32}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 256, "rms_norm_eps": 1e-5}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROPES = {"llama": LLAMA3, "qwen2": YARN, "qwen3": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}}
MIX = {"v_proj": Type.Q8_0, "down_proj": Type.Q5_1, "o_proj": Type.F16, "embed_tokens": Type.Q5_0}
TOKENS = torch.randint(99, (70,), generator=torch.Generator().manual_seed(0)).tolist()


def write(path, kind="llama", types=MIX, change=lambda writer: None, **options):
    """Returns the model, with the weights as the file holds them."""
    torch.manual_seed(0)
    settings = SIZES | {"rope_parameters": dict(ROPES[kind]), "tie_word_embeddings": kind == "qwen3"}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))
    writer = gguf.GGUFWriter(path, kind, **options)
    for method, key in {
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "head_count": "num_attention_heads",
        "head_count_kv": "num_key_value_heads",
        "key_length": "head_dim",
        "layer_norm_rms_eps": "rms_norm_eps",
    }.items():
        getattr(writer, f"add_{method}")(SIZES[key])
    writer.add_rope_freq_base(500.0)
    if kind == "llama":
        factors = 500.0 ** (-torch.arange(16) / 16) / model.model.rotary_emb.inv_freq
        writer.add_tensor("rope_freqs.weight", factors.numpy())
    else:
        writer.add_rope_scaling_type(gguf.RopeScalingType(ROPES[kind]["rope_type"]))
        writer.add_rope_scaling_factor(ROPES[kind]["factor"])
        writer.add_rope_scaling_orig_ctx_len(64)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], 2)
    for name, parameter in model.requires_grad_(False).named_parameters():
        stored = types.get(name.split(".")[-2], Type.Q4_0) if parameter.ndim > 1 else Type.F32
        raw = gguf.quantize(parameter.normal_(std=0.15 if parameter.ndim > 1 else 0.7).numpy(), stored)
        parameter.copy_(torch.from_numpy(gguf.dequantize(raw, stored).copy()))
        if kind == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            raw = raw.reshape(-1, 2, 16, raw.shape[1]).swapaxes(1, 2).reshape(raw.shape)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), raw, raw_dtype=stored)
    change(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model.eval()


def logits_of(model):
    return model(torch.tensor([TOKENS])).logits[0]


@pytest.mark.parametrize("kind", ROPES)
def test_logits(kind, backend, tmp_path):
    want = logits_of(write(tmp_path / "m.gguf", kind))
    model = tw.load(tmp_path / "m.gguf", dtype="float32", backend=backend, mmap=kind == "llama")
    assert nmse(model.logits(TOKENS), want) < 1e-10


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_the_fused_decode_step(kind, backend, tmp_path):
    want = logits_of(write(tmp_path / "m.gguf", kind))
    model = tw.load(tmp_path / "m.gguf", dtype="float16", backend=backend)
    (got,) = fed(engine_of(model), [TOKENS], prompts=[66])
    assert nmse(got[65:], want[65:]) < 2e-3  # nine products in a row each round their input to 8 bits


def test_weights_stay_packed_on_a_cpu_that_lacks_room(tmp_path, monkeypatch):
    want = logits_of(write(tmp_path / "m.gguf"))
    monkeypatch.setattr(memory, "unreserved", lambda device: 400_000)
    model = tw.load(tmp_path / "m.gguf", device="cpu", backend="torch", step_tokens=16)
    assert [weight.format for weight in model._runner.decoder.blocks[0].mixer.qkv.weights] == ["q4_0", "q8_0"]
    assert nmse(model.logits(TOKENS), want) < 1e-10
    monkeypatch.setattr(memory, "unreserved", lambda device: 1000)
    with pytest.raises(MemoryError, match=r"the model needs .* more quantized"):
        tw.load(tmp_path / "m.gguf", device="cpu")


def test_ternary_weights(backend, tmp_path):
    want = logits_of(write(tmp_path / "m.gguf", types={"down_proj": Type.TQ1_0}))
    assert nmse(tw.load(tmp_path / "m.gguf", dtype="float32", backend=backend).logits(TOKENS), want) < 1e-10


def test_shards(tmp_path):
    want = logits_of(write(tmp_path / "m.gguf", split_max_tensors=9))
    assert nmse(tw.load(tmp_path / "m-00002-of-00003.gguf", dtype="float32").logits(TOKENS), want) < 1e-10
    (tmp_path / "m-00003-of-00003.gguf").unlink()
    with pytest.raises(tw.TilewaveError, match=r"m-00003-of-00003\.gguf is missing"):
        tw.load(tmp_path / "m-00001-of-00003.gguf")
    with pytest.raises(tw.TilewaveError, match="one of 3 shards"):
        tw.load((tmp_path / "m-00001-of-00003.gguf").rename(tmp_path / "renamed.gguf"))


def spliced(data, marker, skip, new):
    at = data.index(marker) + len(marker) + skip
    return data[:at] + new + data[at + len(new) :]


HUGE = struct.pack("<Q", 2**60)
DAMAGE = {
    "is not a GGUF file": lambda data: b"<!DOCTYPE html>",
    "within its header": lambda data: data[:300],
    "its tensors need": lambda data: data[:-100],
    "version 9": lambda data: spliced(data, b"GGUF", 0, b"\x09"),
    "big-endian": lambda data: spliced(data, b"GGUF", 0, b"\0\0\0\3"),
    "1152921504606846976 tensors": lambda data: spliced(data, b"GGUF", 4, HUGE),
    "1152921504606846976 bytes of text": lambda data: spliced(data, b"GGUF", 20, HUGE),
    "cut short: it has": lambda data: spliced(data, b"token_embd.weight", 12, HUGE),
    "ggml type 77": lambda data: spliced(data, b"token_embd.weight", 20, b"\x4d"),
    "architecture is 'mamba'": lambda data: data.replace(b"llama", b"mamba"),
    "lack model.layers.1.mlp.up_proj": lambda data: data.replace(b"blk.1.ffn_up", b"blk.1.ffn_xx"),
    "cannot use: 'model.layers.1": lambda data: spliced(data, b"block_count", 4, b"\1"),
    r"block_count \(num_hidden_layers\) is": lambda data: spliced(data, b"block_count", 4, b"\xff\xff\xff"),
    "misaligned, or overlaps": lambda data: spliced(data, b"blk.0.attn_k.weight", 24, b"\1"),
    "'blk.0.attn_k.weight' is misaligned": lambda data: spliced(
        data, b"blk.0.attn_k.weight", 24, struct.pack("<Q", 96)
    ),
    "'blk.1.ffn_gate.weight' twice": lambda data: data.replace(b"blk.0.ffn_gate", b"blk.1.ffn_gate"),
    "has shape": lambda data: spliced(data, b"feed_forward_length", 4, b"\0\0\0\x10"),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_damaged_files(words, tmp_path):
    path = tmp_path / "m.gguf"
    write(path)
    path.write_bytes(DAMAGE[words](path.read_bytes()))
    with pytest.raises(tw.TilewaveError, match=words):
        tw.load(path)


@pytest.mark.filterwarnings("ignore::tilewave.errors.IgnoredWarning")
def test_any_damage_to_the_header_is_a_clear_error_or_none(tmp_path):
    path, source = tmp_path / "m.gguf", np.random.default_rng(0)
    write(path, "qwen2")
    whole, refused = path.read_bytes(), 0
    for at in source.integers(0, 900, 200):
        path.write_bytes(whole[:at] + bytes([source.choice([0, 1, 8, 9, 255])]) + whole[at + 1 :])
        try:
            tw.load(path, device="cpu")
        except tw.TilewaveError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    ("formats", "limit"), [(("q8_0", "q8_0"), 1e-3), (("q5_1", "q4_0"), 0.1), (("f16", None), 1e-5)]
)
def test_cache_formats(formats, limit, backend, tmp_path):
    want = logits_of(write(tmp_path / "m.gguf"))
    model = tw.load(tmp_path / "m.gguf", dtype="float32", k_format=formats[0], v_format=formats[1], backend=backend)
    assert 1e-9 < nmse(model.logits(TOKENS), want) < limit


@pytest.mark.parametrize(("format", "projection"), [("k_format", "k_proj"), ("v_format", "v_proj")])
def test_rotation_saves_heads_with_an_outlier_channel(format, projection, backend, tmp_path):
    """A bias makes a channel large that nothing reads. Unrotated, its block's other values are rounded coarsely."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES | {"head_dim": 128, "num_hidden_layers": 1}, attention_bias=True)
    config.rope_parameters["rope_theta"] = 1e30
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    attention = model.model.layers[0].self_attn
    for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
        getattr(attention, name).weight.normal_(std=0.125)
    getattr(attention, projection).bias[31::32] = 14
    attention.q_proj.weight[31::32] = attention.o_proj.weight[:, 31::32] = 0
    model.save_pretrained(tmp_path)
    got = tw.load(tmp_path, dtype="float32", backend=backend, **{format: "q4_0"}).logits(TOKENS)
    assert nmse(got, logits_of(model)) < 0.05  # unrotated: 0.12 and 0.19


def test_q_k_and_v_in_one_tensor(tmp_path):
    def fuse(writer):
        tensors = writer.tensors[0]
        for layer in range(2):
            parts = [tensors.pop(f"blk.{layer}.attn_{part}.weight").tensor for part in "qkv"]
            writer.add_tensor(f"blk.{layer}.attn_qkv.weight", np.concatenate(parts), raw_dtype=Type.Q4_0)

    want = logits_of(write(tmp_path / "m.gguf", types={}, change=fuse))
    assert nmse(tw.load(tmp_path / "m.gguf", dtype="float32").logits(TOKENS), want) < 1e-10


@pytest.mark.parametrize(
    ("setting", "key", "value"),
    [("truncate", "truncate", False), ("attention_factor", "attn_factor", 1.5), ("beta_fast", "beta_fast", 4.0)],
)
def test_yarns_settings(setting, key, value, tmp_path, monkeypatch):
    def add(writer):
        (writer.add_bool if value is False else writer.add_float32)(f"qwen2.rope.scaling.yarn_{key}", value)

    monkeypatch.setitem(ROPES, "qwen2", YARN | {setting: value})
    want = logits_of(write(tmp_path / "m.gguf", "qwen2", change=add))
    assert nmse(tw.load(tmp_path / "m.gguf", dtype="float32").logits(TOKENS), want) < 1e-10


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.logit_scale", 0.5),
        ("llama.attention.causal", False),
        ("llama.rope.scaling.yarn_ext_factor", 0.5),
        ("prism.hadamard.block_size", 32),
        ("someone.folded", ["blk.0.attn_q.weight"]),
    ],
)
def test_a_key_that_could_change_the_result_is_refused(key, value, tmp_path):
    write(tmp_path / "m.gguf", change=with_keys({key: value}))
    with pytest.raises(tw.TilewaveError, match=f"cannot apply: .*{key.removeprefix('llama.')}"):
        tw.load(tmp_path / "m.gguf")


def test_keys_that_cannot_are_taken(tmp_path):
    harmless = {"attention.causal": True, "expert_group_count": 1, "logit_scale": 1.0, "pooling_type": 3}
    harmless |= {"attention.max_alibi_bias": 0.0, "vision.block_count": 27}
    keys = {f"llama.{key}": value for key, value in harmless.items()} | {"someone.quantized_on": "a laptop"}
    want = logits_of(write(tmp_path / "m.gguf", change=with_keys(keys)))
    assert nmse(tw.load(tmp_path / "m.gguf", dtype="float32").logits(TOKENS), want) < 1e-10


def test_yarns_ignored_factor(tmp_path):
    """As in DeepSeek-R1-0528-Qwen3-8B, whose `attn_factor` transformers does not read."""
    want = logits_of(
        write(tmp_path / "m.gguf", "qwen2", change=with_keys({"qwen2.rope.scaling.yarn_attn_factor": 0.878}))
    )
    assert nmse(tw.load(tmp_path / "m.gguf", dtype="float32").logits(TOKENS), want) < 1e-10


TEXTS = ["Hello, world!  It's 12345 o'clock.\n\n\tnaïve 東京 🦜", " a  b\r\n", "<|im_start|>user\nHi<|im_end|>\n"]


def test_a_byte_level_vocabulary(smollm):
    theirs, saved = (
        transformers.AutoTokenizer.from_pretrained(smollm),
        json.loads((smollm / "tokenizer.json").read_text()),
    )
    tokens = theirs.convert_ids_to_tokens(range(len(theirs)))
    fields = {"model": "gpt2", "pre": "smollm", "tokens": tokens, "bos_token_id": 1, "eos_token_id": 2}
    fields["merges"] = [merge if isinstance(merge, str) else " ".join(merge) for merge in saved["model"]["merges"]]
    fields["token_type"] = np.array([3 if n in theirs.added_tokens_decoder else 1 for n in range(len(tokens))])
    ours = vocabulary.build({f"tokenizer.ggml.{key}": value for key, value in fields.items()})
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text)
        assert ours.decode(ours.encode(text)) == text


def add_sentencepiece(template):
    def add(writer):
        tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc", "▁a"]
        writer.add_tokenizer_model("llama")
        writer.add_token_list(tokens + [f"x{n}" for n in range(99 - len(tokens))])
        writer.add_token_scores([0.0] * 9 + [-2.0, -1.0, -3.0] + [-9.0] * 87)
        writer.add_token_types([2, 3, 3, 6, 6] + [1] * 94)
        writer.add_chat_template(template)

    return add


def test_a_sentencepiece_vocabulary_and_the_run_command(tmp_path):
    write(tmp_path / "m.gguf", change=add_sentencepiece("{{ bos_token }}{{ messages[0].content }}"))
    model = tw.load(tmp_path / "m.gguf")
    assert model.tokenize("abc abé") == [1, 11, 10, 5, 9, 3, 4]
    assert model.tokenize("abc</s>", special=False) == [11, 10, 2]
    assert model.detokenize([1, 11, 10, 5, 9, 3, 4]) == "abc abé"
    assert model.tokenize([{"role": "user", "content": "c"}]) == [1, 5, 8]
    result = tilewave("run", "-m", tmp_path / "m.gguf", "-p", "abc", "-n", "3", "--mmap", "0", "-ctk", "q8_0")
    assert (result.returncode, "prompt 3 tokens" in result.stderr) == (0, True), result.stderr


def test_chat_templates_are_sandboxed(tmp_path):
    write(tmp_path / "m.gguf", change=add_sentencepiece("{{ messages.__class__.__mro__ }}"))
    with pytest.raises(tw.TilewaveError, match="unsafe"):
        tw.load(tmp_path / "m.gguf").generate([{"role": "user", "content": "a"}])
