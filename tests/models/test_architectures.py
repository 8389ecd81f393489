"""A tiny model of each architecture against its logits from transformers. TILEWAVE_MODELS names a fuller set."""

import os
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from support import DEVICE
from tiny import engine_of, fed

import tilewave as tw
from tilewave.errors import IgnoredWarning
from tilewave.ops.case import nmse

ROOT = Path(os.environ.get("TILEWAVE_MODELS", Path(__file__).parent / "reference"))
FURTHER = ("nemotron_h_moe", "granitehybrid", "lfm2moe", "minimax-m2", "phi3", "mistral4", "step35")
FOLDERS = [*sorted(ROOT.iterdir()), *(ROOT.with_name("models-2") / name for name in FURTHER)]
GGUF_FILES = [path for folder in FOLDERS for path in sorted(folder.glob("*.gguf"))]
FILES = GGUF_FILES + [path for folder in FOLDERS for path in folder.glob("*.safetensors")]


def name_of(path):
    return f"{path.parent.name}/{path.name}"


def loaded(path, **options):
    """The model, its tokens and their logits. Every tensor and setting must be used, or skipped knowingly."""
    expected = np.load(path.parent / "expected.npz")
    with warnings.catch_warnings(action="error", category=IgnoredWarning):
        model = tw.load(path if path.suffix == ".gguf" else path.parent, **{"dtype": "float32"} | options)
    key = "logits_gguf" if path.suffix == ".gguf" and "logits_gguf" in expected else "logits"
    return model, expected["tokens"].tolist(), torch.from_numpy(expected[key])


def short_logits(path):
    """With LongRoPE, a sequence that begins with a short prompt has other logits, and they are known only so far."""
    expected = np.load(path.parent / "expected.npz")
    return torch.from_numpy(expected["logits_short"]) if "logits_short" in expected else None


@pytest.mark.parametrize("path", FILES, ids=name_of)
def test_one_pass(path, backend):
    if backend == "triton" and DEVICE.type == "cpu" and path.suffix == ".gguf":
        pytest.skip("the interpreter is slow, and runs this file in a batch below")
    model, tokens, want = loaded(path, backend=backend)
    assert nmse(model.logits(tokens), want) < 1e-8


@pytest.mark.parametrize("path", FILES, ids=name_of)
def test_token_by_token(path):
    model, tokens, want = loaded(path, backend="torch")
    want = want if (short := short_logits(path)) is None else short
    assert nmse(fed(engine_of(model, step_tokens=16), [tokens[: len(want)]], prompts=[1])[0], want) < 1e-8


@pytest.mark.parametrize("path", GGUF_FILES, ids=name_of)
def test_prompts_in_chunks_share_padded_steps_with_decoding(path, backend):
    model, tokens, want = loaded(path, backend=backend)
    got = fed(engine_of(model, step_tokens=32, pads=True), [tokens[:4], tokens[:58], tokens[:23]], prompts=[1, 56, 22])
    short = want if (short := short_logits(path)) is None else short
    assert max(nmse(own, (want if len(own) > len(short) else short)[: len(own)]) for own in got) < 1e-8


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
    got = fed(engine_of(model, step_tokens=32), [tokens, tokens], prompts=[1 if short_logits(path) is None else 40, 70])
    assert max(nmse(own, want) for own in [model.logits(tokens), *got]) < limit
