"""Placements for models of real sizes, on the meta device."""

from functools import cache

import pytest

import tilewave as tw
from tilewave import checkpoints
from tilewave.cli.flags import DeviceFlags
from tilewave.engine.device_memory import working_bytes
from tilewave.loading.blueprint import Blueprint
from tilewave.loading.fitting import fit
from tilewave.loading.options import LoadOptions
from tilewave.offload.placement import Placement
from tilewave.runtime import memory

GIB = 2**30


@cache
def blueprint_of(name):
    return Blueprint.of(checkpoints.find(f"random:{name}"), LoadOptions(device="meta", dtype="float16"))


@pytest.fixture
def fitted(monkeypatch):
    def run(name, gpu, host=64, is_unified=False, **options):
        monkeypatch.setattr(memory, "on_host", lambda: int(host * GIB))
        blueprint = blueprint_of(name)
        model = blueprint.skeleton, blueprint.weight_bytes, blueprint.cache_format()
        return fit(*model, LoadOptions(**options), int(gpu * GIB), is_unified=is_unified)

    return run


@pytest.mark.parametrize(("name", "gpu"), [("qwen3.5-35b-a3b", 22.7), ("llama-3-8b", 7.2), ("gpt-oss-20b:MXFP4", 15)])
def test_a_model_that_fits_stays_whole(name, gpu, fitted):
    assert not fitted(name, gpu).placement


@pytest.mark.parametrize("gpu", [7.25, 11.25])
@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "qwen3.5-35b-a3b", "gpt-oss-20b:MXFP4"])
def test_experts_leave_first_and_a_long_chat_has_room(name, gpu, fitted):
    found, blueprint = fitted(name, gpu), blueprint_of(name)
    assert found.placement.host_layers == 0
    assert found.placement.cached_experts > 0
    chat = working_bytes(blueprint.skeleton, blueprint.cache_format(), 32768, found.step_tokens, 256)
    assert 0.85 * gpu * GIB < found.needs.gpu + chat <= gpu * GIB


def test_more_memory_never_puts_more_on_the_host(fitted):
    layers = [fitted("llama-3-8b", gpu).placement.host_layers for gpu in (2.5, 3, 4, 5, 6, 7)]
    assert layers == sorted(set(layers), reverse=True)
    assert layers[-1] == 0


def test_little_host_memory_means_a_smaller_cache(fitted):
    ample, short = (fitted("qwen3-30b-a3b", 15, host) for host in (64, 13))
    assert short.needs.host <= 11 * GIB < ample.needs.host
    assert short.placement.cached_experts < ample.placement.cached_experts


def test_unified_memory_has_no_cache_and_no_buffers(fitted):
    found = fitted("qwen3-30b-a3b", 12, is_unified=True)
    assert found.placement.cached_experts == 0
    assert sum(found.needs) == blueprint_of("qwen3-30b-a3b").weight_bytes


def test_counts_mean_what_they_do_in_llama_cpp(fitted):
    assert fitted("llama-3-8b", 80, gpu_layers=16).placement == Placement(17)
    assert fitted("qwen3-30b-a3b", 80, cpu_expert_layers=99).placement == Placement(0, 48)
    assert "the experts of 24 layers, of 48" in fitted("qwen3-30b-a3b", 80, cpu_expert_layers=24).description
    for options in ({"gpu_layers": 33}, {"cpu_expert_layers": 5}):
        assert not fitted("llama-3-8b", 2, **options).placement


@pytest.mark.parametrize(
    ("gpu", "host", "options", "message"),
    [
        (1, 64, {}, r"needs 17\.\d+ GiB for its weights, and at least 2\.\d+ GiB on the GPU; the GPU has 1\.00"),
        (8, 8, {}, r"the host can pin 6\.00 GiB"),
        (80, 8, {"cpu_expert_layers": 48}, r"need 16\.\d+ GiB there, and 6\.00 GiB can be pinned"),
    ],
)
def test_a_model_that_fits_nowhere_is_refused(gpu, host, options, message, fitted):
    with pytest.raises(MemoryError, match=f"^out of memory on .*{message}"):
        fitted("qwen3-30b-a3b", gpu, host, **options)


def test_the_flags():
    assert [DeviceFlags(layers=text).options().gpu_layers for text in ("auto", "-1", "20", "0")] == [None, None, 20, 0]
    assert DeviceFlags(layers="all").options().gpu_layers > 1000
    assert DeviceFlags(cpu_experts=True).options().cpu_expert_layers > 1000
    with pytest.raises(tw.TilewaveError, match="gpu_layers"):
        LoadOptions(gpu_layers=-1)
