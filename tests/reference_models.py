"""The tiny models whose logits are known. TILEWAVE_MODELS names a fuller set, and models-2 may lie beside it."""

import os
from pathlib import Path

import numpy as np
import torch
from tiny import engine_of, fed

from tilewave.ops.case import nmse

ROOT = Path(os.environ.get("TILEWAVE_MODELS", Path(__file__).parent / "models/reference"))
FURTHER = ("qwen4exp", "nemotron_h_moe", "granitehybrid", "lfm2moe", "minimax-m2", "phi3", "mistral4", "step35")
FURTHER += ("deepseek4",)
FOLDERS = [*sorted(ROOT.iterdir()), *(ROOT.with_name("models-2") / name for name in FURTHER)]
MODEL_FILES = [path for folder in FOLDERS for path in folder.glob("model.gguf")]


def expected_of(path, prompt=None):
    """With LongRoPE, a sequence that begins with a short prompt has other logits, which are known only so far."""
    expected = np.load(path.parent / "expected.npz")
    key = "logits_gguf" if path.suffix == ".gguf" and "logits_gguf" in expected else "logits"
    if prompt and prompt <= len(expected.get("logits_short", ())):
        key = "logits_short"
    return expected["tokens"].tolist()[: len(expected[key])], torch.from_numpy(expected[key])


def error_in_a_batch(model, path, lengths, prompts, **options):
    """Of sequences of those lengths, which begin with prompts of that many tokens and go on one token at a time."""
    tokens, wanted = zip(*(expected_of(path, prompt) for prompt in prompts), strict=True)
    got = fed(engine_of(model, **options), [own[:length] for own, length in zip(tokens, lengths, strict=True)], prompts)
    return max(nmse(own, want[: len(own)]) for own, want in zip(got, wanted, strict=True))
