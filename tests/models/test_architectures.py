"""A tiny model of each architecture against its logits from transformers."""

import shutil
import warnings

import pytest
from reference_models import FOLDERS, MODEL_FILES, ROOT, error_in_a_batch, expected_of
from support import DEVICE

import tilewave as tw
from tilewave import checkpoints
from tilewave.errors import IgnoredWarning
from tilewave.loading.blueprint import Blueprint
from tilewave.loading.options import LoadOptions
from tilewave.ops.case import nmse

GGUF_FILES = [path for folder in FOLDERS for path in sorted(folder.glob("*.gguf"))]
FILES = GGUF_FILES + [path for folder in FOLDERS for path in folder.glob("*.safetensors")]


def name_of(path):
    return f"{path.parent.name}/{path.name}"


def loaded(path, **options):
    """The model, its tokens and their logits. Every tensor and setting must be used, or skipped knowingly."""
    with warnings.catch_warnings(action="error", category=IgnoredWarning):
        model = tw.load(path if path.suffix == ".gguf" else path.parent, **{"dtype": "float32"} | options)
    return model, *expected_of(path)


@pytest.mark.parametrize("path", FILES, ids=name_of)
def test_one_pass(path, backend):
    if backend == "triton" and DEVICE.type == "cpu" and path.suffix == ".gguf":
        pytest.skip("the interpreter is slow, and runs this file in a batch below")
    model, tokens, want = loaded(path, backend=backend)
    assert nmse(model.logits(tokens), want) < 1e-8


@pytest.mark.parametrize("path", FILES, ids=name_of)
def test_token_by_token(path):
    assert error_in_a_batch(loaded(path, backend="torch")[0], path, [None], [1], step_tokens=16) < 1e-8


@pytest.mark.parametrize("path", GGUF_FILES, ids=name_of)
def test_prompts_in_chunks_share_padded_steps_with_decoding(path, backend):
    model = loaded(path, backend=backend)[0]
    assert error_in_a_batch(model, path, [4, 58, 23], [1, 56, 22], step_tokens=32, pads=True) < 1e-8


@pytest.mark.parametrize(("format", "limit"), [("q8_0", 2e-3), ("q4_0", 0.3)])
@pytest.mark.parametrize("path", GGUF_FILES, ids=name_of)
def test_a_quantized_cache_stays_close(path, format, limit):
    model, tokens, want = loaded(path, k_format=format, v_format=format)
    assert nmse(model.logits(tokens), want) < limit


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "limit"), [("float16", 1e-3), ("bfloat16", 2e-2)])
@pytest.mark.parametrize("path", GGUF_FILES, ids=name_of)
def test_in_16_bits(path, dtype, limit):
    model, tokens, want = loaded(path, dtype=dtype)
    assert nmse(model.logits(tokens), want) < limit
    assert error_in_a_batch(model, path, [None, None], [1, 70], step_tokens=32) < limit


@pytest.mark.parametrize("path", MODEL_FILES, ids=name_of)
def test_the_prefix_cache_changes_no_token(path):
    (plain, tokens, _), model = loaded(path, prefix_cache=False), loaded(path)[0]
    prompt = tokens[:50]
    for _ in range(2):
        reply = model.generate(prompt, max_new_tokens=7)
        assert reply == plain.generate(prompt, max_new_tokens=7)
        prompt = [*prompt, *map(int, reply.split()), *tokens[50:61]]
    assert model.statistics.cached_tokens > 0


@pytest.mark.skipif(not (ROOT.with_name("models-2")).is_dir(), reason="needs models-2 beside TILEWAVE_MODELS")
@pytest.mark.parametrize("file", ["", "model.gguf"])
def test_the_n_gram_table_is_not_loaded(file):
    source = checkpoints.find(ROOT.with_name("models-2") / "qwen4exp" / file)
    names = Blueprint.of(source, LoadOptions()).weights.names
    assert [name for name in source.tensors if "ngram_embedding" in name]
    assert not [name for name in names if "ngram_embedding" in name]


@pytest.mark.skipif(not (ROOT.with_name("models-2")).is_dir(), reason="needs models-2 beside TILEWAVE_MODELS")
@pytest.mark.parametrize("name", ["indexed_attention", "qwen_sparse_attention"])
def test_the_names_that_transformers_saves_for_sparse_attention(tmp_path, name):
    folder = shutil.copytree(
        ROOT.with_name("models-2") / "qwen4exp", tmp_path / "qwen4exp", copy_function=shutil.copyfile
    )
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"full_attention"', f'"{name}"'))
    model, tokens, want = loaded(folder / "model.safetensors")
    assert nmse(model.logits(tokens), want) < 1e-8
