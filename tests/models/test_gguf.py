"""GGUF files, written by the gguf package from transformers' models, against those models."""

import json
import struct

import numpy as np
import pytest
import torch
import transformers
from support import DEVICE, tilewave

import tilewave as tw
from tilewave.errors import FallbackWarning
from tilewave.models import engine, loading, memory
from tilewave.models.gguf import vocabulary
from tilewave.ops.case import nmse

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
    running = engine.Engine(model._network.decoder, model._network.caching, [70])
    got = [running.last_logits([TOKENS[:66]]), *(running.decode([token]).clone() for token in TOKENS[66:])]
    assert nmse(torch.cat(got), want[65:]) < 2e-3  # nine products in a row each round their input to 8 bits


def test_weights_stay_packed_on_a_cpu_that_lacks_room(tmp_path, monkeypatch):
    want = logits_of(write(tmp_path / "m.gguf"))
    monkeypatch.setattr(loading, "available", lambda device: 1000)
    model = tw.load(tmp_path / "m.gguf", device="cpu")
    assert [weight.format for weight in model._network.decoder.layers[0].qkv.weights] == ["q4_0", "q8_0"]
    assert nmse(model.logits(TOKENS), want) < 1e-10
    monkeypatch.setattr(memory, "available", lambda device: 1000)
    with pytest.raises(MemoryError, match=r"the model needs .* more quantized"):
        tw.load(tmp_path / "m.gguf", device="cpu")


def test_a_format_without_a_kernel_says_so(tmp_path):
    want = logits_of(write(tmp_path / "m.gguf", types={"down_proj": Type.TQ1_0}))
    with pytest.warns(FallbackWarning, match="tq1_0 has no fused kernel"):
        assert nmse(tw.load(tmp_path / "m.gguf", dtype="float32").logits(TOKENS), want) < 1e-10


def test_shards(tmp_path):
    want = logits_of(write(tmp_path / "m.gguf", split_max_tensors=9))
    assert nmse(tw.load(tmp_path / "m-00002-of-00003.gguf", dtype="float32").logits(TOKENS), want) < 1e-10
    (tmp_path / "m-00003-of-00003.gguf").unlink()
    with pytest.raises(tw.TilewaveError, match=r"m-00003-of-00003\.gguf is missing"):
        tw.load(tmp_path / "m-00001-of-00003.gguf")
    with pytest.raises(tw.TilewaveError, match="one of 3 shards"):
        tw.load((tmp_path / "m-00001-of-00003.gguf").rename(tmp_path / "renamed.gguf"))


def test_a_repository_and_a_quant(tmp_path, monkeypatch):
    from huggingface_hub.utils import filter_repo_objects

    listed = ["m-Q8_0.gguf", "m-q4_0.gguf", "m-IQ4_0.gguf", "m-Q4_0_4_4.gguf", "mmproj-Q4_0.gguf"]
    want, fetched = logits_of(write(tmp_path / "m-q4_0.gguf")), []

    def download(repository, **patterns):
        fetched.append((repository, *filter_repo_objects(listed, **patterns)))
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert nmse(tw.load("someone/m-GGUF:Q4_0", dtype="float32").logits(TOKENS), want) < 1e-10
    assert fetched == [("someone/m-GGUF", "m-q4_0.gguf")]
    with pytest.raises(tw.TilewaveError, match="no GGUF file whose name ends in Q2_K"):
        tw.load("someone/m-GGUF:Q2_K")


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
    "num_hidden_layers": lambda data: spliced(data, b"block_count", 4, b"\xff\xff\xff"),
    "has shape": lambda data: spliced(data, b"feed_forward_length", 4, b"\0\0\0\x10"),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_damaged_files(words, tmp_path):
    path = tmp_path / "m.gguf"
    write(path)
    path.write_bytes(DAMAGE[words](path.read_bytes()))
    with pytest.raises(tw.TilewaveError, match=words):
        tw.load(path)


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


def test_rotation_saves_keys_with_an_outlier_channel(backend):
    from tilewave.models import kv

    mixer = kv.Caching.of([kv.cache_format("", "q4_0"), None], 64, torch.float16, DEVICE).k_mixer
    q, k, v = (torch.zeros(1, tokens, 1, 64, dtype=torch.float16, device=DEVICE) for tokens in (1, 2, 2))
    q[..., 1:32], k[..., 0], k[:, 0, :, 1:32], k[:, 1, :, 1:32], v[:, 0], v[:, 1] = 0.5, 64, 1, -1, 1, -1
    assert tw.attention(q, tw.quantize(k, "q4_0"), v, backend=backend).max() == 0
    rotated = tw.attention(q @ mixer, tw.quantize(k @ mixer, "q4_0"), v, backend=backend)
    assert rotated.max().item() == pytest.approx(0.959, abs=0.015)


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
    tokenizer = tw.load(tmp_path / "m.gguf")._tokenizer
    assert tokenizer.encode("abc abé") == [1, 11, 10, 5, 9, 3, 4]
    assert tokenizer.encode([{"role": "user", "content": "c</s>"}]) == [1, 5, 8, 2]
    assert tokenizer.stop_tokens == {2}
    result = tilewave("run", "-m", tmp_path / "m.gguf", "-p", "abc", "-n", "3", "--mmap", "0", "-ctk", "q8_0")
    assert (result.returncode, "prompt 3 tokens" in result.stderr) == (0, True), result.stderr


def test_chat_templates_are_sandboxed(tmp_path):
    write(tmp_path / "m.gguf", change=add_sentencepiece("{{ messages.__class__.__mro__ }}"))
    with pytest.raises(tw.TilewaveError, match="unsafe"):
        tw.load(tmp_path / "m.gguf").generate([{"role": "user", "content": "a"}])
