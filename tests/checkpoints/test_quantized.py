"""Quantized safetensors, against the values that each library unpacks. Those folders lie beside TILEWAVE_MODELS."""

import json
import os
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import engine_of, fed, typist

import tilewave as tw
from tilewave import checkpoints
from tilewave.errors import FallbackWarning
from tilewave.formats.qtensor import values_of
from tilewave.ops.case import nmse

ROOT = Path(os.environ.get("TILEWAVE_MODELS", "none")).with_name("models-2")
HELD_AS = {
    "awq": "q5_0",
    "gptq": "q4_0 q5_0",
    "w4a16": "q4_0 q5_0",
    "nvfp4": "nvfp4",
    "fp8": "f8_block f8_row",
    "gptq-actorder": "q4_0 q5_0",
}
FOLDERS = [f"{model}-{scheme}" for model in ("qwen3", "qwen3moe") for scheme in HELD_AS]
NAME = "model.layers.0.mlp.down_proj"

needs_folders = pytest.mark.skipif(not ROOT.is_dir(), reason="needs models-2 beside TILEWAVE_MODELS")


def errors_of(folder, **options):
    expected = np.load(ROOT / folder / "expected.npz")
    tokens, want = expected["tokens"].tolist(), torch.from_numpy(expected["logits"])
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        model = tw.load(ROOT / folder, **options)
    return nmse(model.logits(tokens), want), nmse(fed(engine_of(model), [tokens], prompts=[len(tokens) - 3])[0], want)


@needs_folders
@pytest.mark.parametrize("folder", FOLDERS)
def test_logits(folder, backend):
    assert max(errors_of(folder, dtype="float32", backend=backend)) < 1e-8


@needs_folders
@pytest.mark.gpu
@pytest.mark.parametrize("folder", FOLDERS)
def test_in_16_bits(folder):
    assert max(errors_of(folder, dtype="bfloat16")) < 2e-2


@needs_folders
@pytest.mark.parametrize("folder", FOLDERS)
def test_weights_stay_packed_or_a_warning_says_why_not(folder):
    with warnings.catch_warnings(record=True, action="always") as caught:
        tensors = checkpoints.find(ROOT / folder).tensors
    (held,) = {info.format.name for name, info in tensors.items() if "down_proj" in name and info.shape[1] > 128} or {
        tensors["model.layers.0.self_attn.o_proj.weight"].format.name
    }
    assert held in HELD_AS[folder.partition("-")[2]].split()
    unpacks = any(info.format.name == "f32" and "proj.weight" in name for name, info in tensors.items())
    assert any("are unpacked" in str(one.message) for one in caught) == unpacks


def changed_copy(name, folder, change):
    shutil.copytree(ROOT / name, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    stored = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(stored)
    save_file(stored, folder / "model.safetensors")
    return folder


@needs_folders
def test_joined_matrices_whose_orders_differ_are_unpacked(tmp_path):
    def swap_two_groups(stored):
        module = "model.layers.0.self_attn.k_proj"
        stored[f"{module}.g_idx"] = 1 - stored[f"{module}.g_idx"]
        for part in ("scales", "qzeros"):
            stored[f"{module}.{part}"] = stored[f"{module}.{part}"].flip(0)

    folder = changed_copy("qwen3-gptq-actorder", tmp_path, swap_two_groups)
    with pytest.warns(FallbackWarning, match="in different orders"):
        tw.load(folder)
    assert max(errors_of(folder, dtype="float32")) < 1e-8


@needs_folders
def test_groups_of_unequal_size_are_refused(tmp_path):
    folder = changed_copy("qwen3-gptq-actorder", tmp_path, lambda stored: stored[f"{NAME}.g_idx"][:9].fill_(77))
    with pytest.raises(tw.TilewaveError, match="each of the 4 groups as many inputs"):
        tw.load(folder)


def quantized_folder(folder, settings, **tensors):
    """A small model, with these tensors for one weight of 64 x 128."""
    typist(folder)
    stored = load_file(folder / "model.safetensors")
    del stored[f"{NAME}.weight"]
    save_file(
        stored | {f"{NAME}.{part}": tensor.contiguous() for part, tensor in tensors.items()},
        folder / "model.safetensors",
    )
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def weight_in(folder):
    checkpoint = checkpoints.find(folder)
    values, scale = (
        values_of(checkpoint.read(f"{NAME}.weight", torch.device("cpu")), torch.float32),
        checkpoint.scale(f"{NAME}.weight"),
    )
    return values if scale is None else values * scale.view(-1, 1)


SOURCE = torch.Generator().manual_seed(0)
CODES, ROWS = (
    torch.randint(-128, 128, (64, 128), generator=SOURCE, dtype=torch.int8),
    torch.rand(64, 1, generator=SOURCE).half(),
)
FP8, COMPRESSED = CODES.float().to(torch.float8_e4m3fn), {"quant_method": "compressed-tensors"}


@pytest.mark.parametrize(
    ("settings", "tensors", "want"),
    [
        (COMPRESSED, {"weight": FP8, "weight_scale": ROWS, "input_scale": ROWS[0]}, FP8.float() * ROWS),
        ({"quant_method": "fp8"}, {"weight": FP8, "weight_scale": ROWS[0, 0]}, FP8.float() * ROWS[0, 0]),
        (COMPRESSED, {"weight": CODES, "weight_scale": ROWS}, CODES * ROWS.float()),
        (
            {"quant_method": "gptq", "bits": 8, "checkpoint_format": "gptq_v2"},
            {
                "qweight": (CODES.view(torch.uint8) ^ 128).view(torch.int32).T,
                "scales": ROWS.T,
                "qzeros": torch.full((1, 64), 128, dtype=torch.uint8).view(torch.int32),
            },
            CODES * ROWS.float(),
        ),
        (
            COMPRESSED,
            {
                "weight_packed": torch.full((64, 64), 0xF3, dtype=torch.uint8),
                "weight_scale": torch.full((64, 8), 2.0).to(torch.float8_e4m3fn),
                "weight_global_scale": torch.tensor([4.0]),
            },
            torch.tensor([0.75, -3.0]).repeat(64, 64),
        ),
    ],
    ids=["FP8 by row", "FP8 by tensor", "int8", "GPTQ of 8 bits", "NVFP4 whose scale divides"],
)
def test_further_layouts(settings, tensors, want, tmp_path):
    assert torch.equal(
        weight_in(quantized_folder(tmp_path, settings, **{k: v.clone() for k, v in tensors.items()})), want
    )


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"quant_method": "bitsandbytes"}, {}, "quantized by 'bitsandbytes'; tilewave reads fp8"),
        ({"quant_method": "awq", "version": "gemv"}, {}, "awq with version 'gemv'"),
        ({"quant_method": "gptq", "bits": 3}, {}, "gptq with bits 3"),
        (COMPRESSED | {"transform_config": {"config_groups": {}}}, {}, "with transform_config"),
        (COMPRESSED, {"weight": FP8}, f"lack {NAME}.weight_scale"),
        (COMPRESSED, {"weight": FP8, "weight_scale": torch.ones(2, 2)}, "scales for blocks"),
        (COMPRESSED, {"weight": CODES, "weight_scale": torch.ones(3, 1)}, r"has shape \[3, 1\]"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(settings, tensors, message, tmp_path):
    with pytest.raises(tw.TilewaveError, match=message):
        tw.load(quantized_folder(tmp_path, settings, **tensors))
