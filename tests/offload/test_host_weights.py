"""Weights in host memory change no logit. With no GPU, the CPU plays its part too, on Triton's or PyTorch's kernels."""

import gc
import threading
from dataclasses import replace

import pytest
import torch
import transformers
from reference_models import MODEL_FILES, ROOT, error_in_a_batch, expected_of
from support import DEVICE
from tiny import SMALL, engine_of, fed, random_model

import tilewave as tw
from tilewave.engine.core import Engine
from tilewave.loading.blueprint import Blueprint
from tilewave.loading.fitting import Fit
from tilewave.offload import host_weights, placement
from tilewave.offload.placement import Needs, Placement
from tilewave.ops.case import nmse
from tilewave.runtime.pinned import Word

GPT_OSS = ROOT / "gpt-oss/model.gguf"
PLACEMENTS = {
    "experts": Placement(0, 99),
    "a cache of one": Placement(0, 99, 1),
    "one layer, and a cache": Placement(1, 2, 3),
    "all layers": Placement(99),
}


@pytest.fixture
def placed(monkeypatch):
    monkeypatch.setattr(placement, "LEAST_BYTES", 0)
    monkeypatch.setattr(host_weights, "STREAMED_ROWS", 6)
    monkeypatch.setattr(host_weights.HostWeights, "_measured_bus_share", lambda _: 0.5)

    def load(path, where, **options):
        with monkeypatch.context() as patches:
            patches.setattr(Blueprint, "fit", Fit(where, Needs(1, 1)))
            backend = None if DEVICE.type == "cuda" else "torch"
            return tw.load(path, **{"dtype": "float32", "backend": backend, "gpu_layers": 99, "context": 160} | options)

    return load


def assert_matches(model, path, limit=1e-8):
    tokens, want = expected_of(path)
    assert nmse(model.logits(tokens), want) < limit
    assert error_in_a_batch(model, path, [12, 58, 23], [1, 50, 20], step_tokens=32) < limit


@pytest.mark.parametrize("name", PLACEMENTS)
@pytest.mark.parametrize("path", MODEL_FILES, ids=lambda path: path.parent.name)
def test_every_placement(path, name, placed):
    model = placed(path, PLACEMENTS[name])
    assert_matches(model, path)
    decoder = model._runner.decoder
    if name == "all layers" or (decoder.config.has_experts and name == "experts"):
        assert decoder.host_weights.worker._jobs
    if decoder.config.has_experts and name == "a cache of one":
        assert 0 < decoder.host_weights.hit_rate < 0.6


@pytest.mark.skipif(not ROOT.with_name("models-2").is_dir(), reason="needs models-2 beside TILEWAVE_MODELS")
@pytest.mark.parametrize("name", ["a cache of one", "all layers"])
@pytest.mark.parametrize("scheme", ["awq", "nvfp4", "gptq-actorder"])
def test_quantized_safetensors(scheme, name, placed):
    folder = ROOT.with_name("models-2") / f"qwen3moe-{scheme}"
    model, (tokens, want) = placed(folder, PLACEMENTS[name]), expected_of(folder / "config.json")
    assert nmse(fed(engine_of(model), [tokens], prompts=[len(tokens) - 6])[0], want) < 1e-8


def test_on_tritons_kernels(placed):
    model, (tokens, want) = placed(GPT_OSS, Placement(1, 2, 3), backend="triton"), expected_of(GPT_OSS)
    (got,) = fed(engine_of(model, step_tokens=32, pads=True), [tokens[:36]], prompts=[30])
    assert nmse(got, want[:36]) < 1e-8


def test_where_the_cpu_cannot_take_part(placed, monkeypatch):
    monkeypatch.setattr(Word, "is_supported", lambda device: False)
    model = placed(GPT_OSS, Placement(1, 2, 1))
    assert model._runner.decoder.host_weights.worker is None
    assert_matches(model, GPT_OSS)


def test_with_unified_memory_the_weights_are_read_in_place(placed, monkeypatch):
    monkeypatch.setattr(Blueprint, "_is_unified", True)
    model = placed(GPT_OSS, Placement(1, 2))
    assert model._runner.decoder.host_weights is None
    assert_matches(model, GPT_OSS)


@pytest.mark.parametrize("options", [{"draft_tokens": 3}, {"k_format": "q8_0", "v_format": "q8_0"}], ids=str)
def test_batches_drafts_and_the_prefix_cache_give_the_same_tokens(options, placed):
    prompts = [[1, 2, 3, 4, 5] * 8, [9, 8, 7], [1, 2, 3, 4, 5] * 7]
    whole, split = (placed(GPT_OSS, where, **options) for where in (Placement(), Placement(1, 99, 2)))
    for _ in range(2):
        assert split.generate(prompts, max_new_tokens=12) == whole.generate(prompts, max_new_tokens=12)
    assert split.statistics.cached_tokens > 0


def test_the_cache_of_experts_gives_way_to_the_kv_cache_and_comes_back(placed):
    model = placed(GPT_OSS, Placement(0, 99, 1, is_elastic=True))
    (tokens, want), runner = expected_of(GPT_OSS), model._runner
    elastic, budget, caches = runner.decoder.elastic, runner.budget, runner.caches
    most = elastic.nbytes
    assert most > 0

    for pool, size in budget.least.items():
        caches.resize(pool, size)
    runner.budget = replace(budget, total=caches.nbytes + most, idle=budget.least)
    engine = Engine(runner)
    assert elastic.nbytes == most
    assert nmse(fed(engine, [tokens], prompts=[9])[0], want) < 1e-8
    assert elastic.nbytes < most
    assert elastic.nbytes + caches.nbytes <= runner.budget.total

    engine.scheduler.cache.pools.give_back()
    assert elastic.nbytes == 0
    assert nmse(fed(engine, [tokens[:14]], prompts=[1])[0], want[:14]) < 1e-8
    assert elastic.nbytes > 0


@pytest.mark.parametrize("is_elastic", [False, True])
def test_a_prompts_buffers_cache_experts_between_prompts(is_elastic, placed, tmp_path):
    settings = SMALL | {"num_hidden_layers": 6, "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    tokens = torch.randint(97, (60,), generator=torch.Generator().manual_seed(0))
    want = random_model(tmp_path, transformers.AutoConfig.for_model("qwen3_moe", **settings))(tokens[None]).logits[0]
    model = placed(tmp_path, Placement(0, 99, 3, is_elastic))
    weights, engine = model._runner.decoder.host_weights, engine_of(model, step_tokens=32)
    assert weights._streamer.buffers.data_ptr() == weights._moved[0].cache._block.data_ptr()
    for prompt in (1, 50, 24):
        assert nmse(fed(engine, [tokens.tolist()], prompts=[prompt])[0], want) < 1e-8
        assert (weights._moved[0].cache._table[0, :6] == 0).any()


def test_a_step_that_fails_while_the_cpu_works_leaves_the_model_usable(placed, monkeypatch):
    model = placed(GPT_OSS, Placement(0, 99, 2))
    with monkeypatch.context() as patches:
        patches.setattr(model._runner, "graphs", None)
        patches.setattr(host_weights.ExpertCache, "fetch", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model.generate([5], max_new_tokens=2)
    assert_matches(model, GPT_OSS)


def test_closing_ends_the_cpus_thread(placed):
    def serving():
        return sum(thread.name == "tilewave-host" for thread in threading.enumerate())

    gc.collect()
    before = serving()
    with placed(GPT_OSS, Placement(0, 99)) as model:
        model.generate([5], max_new_tokens=3)
        assert serving() == before + 1
    assert serving() == before


@pytest.mark.gpu
def test_quantized_weights_in_16_bits():
    tokens = list(range(5, 305))
    models = (tw.load("random:qwen2-0.5b:Q4_K_M", gpu_layers=count, context=512) for count in (99, 20))
    whole, split = (fed(engine_of(model), [tokens], prompts=[290])[0] for model in models)
    assert nmse(split, whole) < 2e-3
