"""The rehearsal that starts a GPU's kernels compiling."""

import random
from dataclasses import replace

import pytest
import torch

from tilewave import checkpoints, target
from tilewave.engine import buckets, warm_up
from tilewave.engine.limits import Limits
from tilewave.layers.cache import CacheFormat
from tilewave.loading.blueprint import Blueprint
from tilewave.loading.options import LoadOptions

compiler = pytest.importorskip("tilewave.runtime.compat.compiler")
for module in ("runtime.compat.language", "kernels.numbers"):  # which read INTERPRETING once, before a test changes it
    pytest.importorskip(f"tilewave.{module}")


@pytest.mark.parametrize("limits", [Limits(1), Limits(40), Limits(5000, cache_tokens=16), Limits(5000)], ids=str)
@pytest.mark.parametrize("step_tokens", [1, 3, 20, 65])
def test_it_keeps_within_any_limits(folder, limits, step_tokens, monkeypatch):
    monkeypatch.setattr(warm_up, "kernel_target", lambda *_, forced: target.named("gfx1151"))
    monkeypatch.setattr(compiler, "INTERPRETING", False)
    monkeypatch.setattr(compiler, "begin_builds", lambda launches, *_, fork: [launch.name for launch in launches])
    device, limits = torch.device("cpu"), replace(limits, step_tokens=step_tokens, sequences=step_tokens)
    skeleton = Blueprint.of(
        checkpoints.find(folder), LoadOptions(device="meta", dtype="float16", backend="triton")
    ).skeleton
    format = CacheFormat.of(None, None, skeleton.cache_specs, torch.float16)
    steps = warm_up.of_one_sequence(limits) + warm_up.of_batches(limits)
    assert "decode" in warm_up.begin_compiling(skeleton, format, limits, device, steps, [0])


@pytest.mark.parametrize("limits", [Limits(100), Limits(300, 200), Limits(70000), Limits(9000, 3000)], ids=str)
def test_one_sequence_needs_no_other_shape(limits):
    def shape(size):
        return buckets.padded(size, limits.sequences, -(-limits.context // 16))

    source, captured = random.Random(0), set(map(shape, warm_up.of_one_sequence(limits)))
    for _ in range(3000):
        keys = min(int(2 ** source.uniform(0, 17)), limits.context)
        tokens = min(int(2 ** source.uniform(0, 12)), keys, limits.step_tokens)
        assert shape(buckets.StepSize(tokens, 1, keys, int(tokens == 1))) in captured


@pytest.mark.parametrize("name", ["llama-3-8b", "qwen3.5-35b-a3b", "gpt-oss-20b"])
def test_one_layer_of_each_kind_launches_every_kernel(name, monkeypatch):
    def kernels(launches, *_, fork):
        return [(launch.name, launch.detail.partition(" splits")[0], *launch.options.items()) for launch in launches]

    monkeypatch.setattr(warm_up, "kernel_target", lambda *_, forced: target.named("gfx1151"))
    monkeypatch.setattr(compiler, "INTERPRETING", False)
    monkeypatch.setattr(compiler, "begin_builds", kernels)
    blueprint = Blueprint.of(checkpoints.find(f"random:{name}"), LoadOptions(device="meta"))
    skeleton, format, layers = blueprint.skeleton, blueprint.cache_format(), blueprint.distinct_layers()
    limits = blueprint.limits(format)
    few, every = (
        set(warm_up.begin_compiling(skeleton, format, limits, blueprint.device, warm_up.of_batches(limits), chosen))
        for chosen in (layers, range(len(skeleton.blocks)))
    )
    assert len(layers) <= 4
    assert few == every
