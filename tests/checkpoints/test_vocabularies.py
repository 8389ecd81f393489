"""Tokenizers against llama.cpp's test vocabularies, which TILEWAVE_LLAMA_CPP points to with the rest of its source."""

import numpy as np
import pytest
from support import LLAMA_CPP
from tiny import reciter

import tilewave as tw
from tilewave.checkpoints.gguf import header, vocabulary
from tilewave.errors import FallbackWarning, ModelError

NAMES = "command-r deepseek-coder deepseek-llm falcon gemma-4 gpt-2 llama-bpe llama-spm mpt phi-3 qwen2 qwen35"
NAMES += " refact starcoder"
SEPARATOR = "\n__ggml_vocab_test__\n"


@pytest.mark.skipif(LLAMA_CPP is None, reason="needs llama.cpp's source")
@pytest.mark.parametrize("name", NAMES.split())
def test_llama_cpps_tokens(name):
    path = LLAMA_CPP / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer = vocabulary.build(header.read(path)[0])
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    want = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == want


def test_rwkv_takes_the_longest_token():
    tokens = ["<s>", *(repr(bytes([byte]))[2:-1] for byte in range(256)), "ab", "abcd", r"\n\n", r"\xe7\x8c", "a."]
    fields = {"model": "rwkv", "tokens": tokens, "token_type": np.array([3] + [1] * 261), "eot_token_id": 259}
    tokenizer = vocabulary.build({f"tokenizer.ggml.{key}": value for key, value in fields.items()})
    text, want = "abcabcd\n\n\n猫ax\\n", [257, 1 + ord("c"), 258, 259, 11, 260, 1 + 0xAB, 98, 121, 93, 111]
    assert (tokenizer.encode(text), tokenizer.decode(want)) == (want, text)


def test_gpt_oss_goes_on_after_its_thinking(tmp_path):
    script = ["a", "<|channel|>", "b", "<|end|>", "c", "<|return|>", "d"]
    model = tw.load(reciter(tmp_path / "m.gguf", script, pre="gpt-4o", controls=script[1::2]))
    assert model.generate("a") == "<|channel|>b<|end|>c"


def test_an_unknown_family_is_refused_before_the_weights_are_read(tmp_path, monkeypatch):
    monkeypatch.delattr("tilewave.loading.Blueprint.load")
    with pytest.raises(ModelError, match=r"pre-tokenizer is 'new'; tilewave knows .*qwen35"):
        tw.load(reciter(tmp_path / "m.gguf", "ab", pre="new"))


def test_a_file_that_names_no_family_gets_a_warning():
    with pytest.warns(FallbackWarning, match="names no pre-tokenizer"):
        vocabulary.check({"tokenizer.ggml.model": "gpt2"}, "m.gguf")
