"""When a model's activations are rounded to 8 bits."""

from types import SimpleNamespace

import pytest
import torch
from reference_models import ROOT, expected_of

import tilewave as tw
from tilewave import target as targets
from tilewave.checkpoints.quantized import fp8_activations
from tilewave.loading import precision
from tilewave.ops.case import nmse
from tilewave.ops.linear.cases import LinearCase

FP8, INT4 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 4}


@pytest.mark.parametrize(
    ("chip", "bits", "asks_for_fp8", "rounds"),
    [
        ("sm_86", None, None, True),
        ("sm_120", None, None, True),
        ("sm_89", 16, True, False),
        ("sm_89", None, False, None),
        ("sm_80", None, None, "auto"),
        ("sm_90", None, None, "auto"),
        ("sm_90", None, False, None),
        ("sm_90", None, True, True),
        ("gfx1201", None, None, "auto"),
        ("gfx1201", 8, None, True),
    ],
)
def test_on_each_gpu(chip, bits, asks_for_fp8, rounds, monkeypatch):
    monkeypatch.setattr(targets, "installed", lambda _: targets.named(chip))
    options, checkpoint = (
        SimpleNamespace(activation_bits=bits),
        SimpleNamespace(fp8_activations=asks_for_fp8),
    )
    assert precision.rounding(options, torch.device("cuda", 0), checkpoint, torch.float16) == rounds


@pytest.mark.parametrize("chip", ["sm_89", "sm_90"])
def test_float32_is_not_rounded_by_default(chip, monkeypatch):
    monkeypatch.setattr(targets, "installed", lambda _: targets.named(chip))
    options, checkpoint = SimpleNamespace(activation_bits=None), SimpleNamespace(fp8_activations=True)
    assert precision.rounding(options, torch.device("cuda", 0), checkpoint, torch.float32) is None


@pytest.mark.parametrize(
    ("group", "asks"),
    [({"weights": FP8, "input_activations": FP8}, True), ({"weights": FP8}, False), ({"weights": INT4}, None)],
)
def test_what_a_checkpoint_asks_for(group, asks):
    assert fp8_activations({"quant_method": "compressed-tensors", "config_groups": {"all": group}}) is asks


@pytest.mark.parametrize(
    ("chip", "rows", "rounds", "kernel"),
    [
        ("gfx1151", 3, "auto", "gemv"),
        ("gfx942", 4, True, "gemv"),
        ("gfx1151", 3, None, "gemm"),
        ("gfx1151", 5, "auto", "gemm"),
    ],
)
def test_a_few_rows_are_rounded_on_amd_only_if_that_is_allowed(chip, rows, rounds, kernel):
    pytest.importorskip("triton")
    trial = LinearCase("q4_K", rows, 4096, 4096, rounds=rounds).build(torch.device("meta"))
    assert tw.explain(trial.function, *trial.args, **trial.kwargs, target=chip).launches[0].name == kernel


def test_activation_bits_on_a_cpu():
    path = ROOT / "gpt-oss/model.gguf"
    tokens, want = expected_of(path)
    exact, rounded = (
        tw.load(path, device="cpu", dtype="float32", activation_bits=bits, k_format="f32") for bits in (16, 8)
    )
    assert nmse(exact.logits(tokens), want) < 1e-8 < nmse(rounded.logits(tokens), want) < 1e-2
    with pytest.raises(ValueError, match="8, 16 or None"):
        tw.load(path, activation_bits=4)
