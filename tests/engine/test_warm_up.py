"""The rehearsal that starts a GPU's kernels compiling."""

from dataclasses import replace

import pytest
import torch

from tilewave import checkpoints, target
from tilewave.engine import warm_up
from tilewave.engine.runner import Limits
from tilewave.layers.cache import CacheFormat
from tilewave.loading import Blueprint

compiler = pytest.importorskip("tilewave.runtime.compat.compiler")


@pytest.mark.parametrize("limits", [Limits(1), Limits(40), Limits(5000, cache_tokens=16), Limits(5000)], ids=str)
@pytest.mark.parametrize("step_tokens", [1, 3, 20, 65])
def test_it_keeps_within_any_limits(folder, limits, step_tokens, monkeypatch):
    monkeypatch.setattr(warm_up, "kernel_target", lambda *_, forced: target.named("gfx1151"))
    monkeypatch.setattr(compiler, "INTERPRETING", False)
    monkeypatch.setattr(compiler, "begin_builds", lambda launches, *_, fork: [launch.name for launch in launches])
    device, limits = torch.device("cpu"), replace(limits, step_tokens=step_tokens, sequences=step_tokens)
    skeleton = Blueprint.of(checkpoints.find(folder), device, torch.float16, None).skeleton
    format = CacheFormat.of(None, None, skeleton.cache_specs, torch.float16)
    steps = warm_up.first_steps(limits) + warm_up.later_steps(limits)
    assert "decode" in warm_up.begin_compiling(skeleton, format, limits, device, steps)
