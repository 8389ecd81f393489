"""The KV cache is the size that the layers need, keeps within its budget, and recovers when memory runs out."""

import random
import weakref

import pytest
import torch
from tiny import alone, engine_of, greedy

import tilewave as tw
from tilewave import checkpoints
from tilewave.engine.core import Engine
from tilewave.engine.kv_cache import buffers
from tilewave.engine.native_runner import NativeRunner
from tilewave.engine.request import Request
from tilewave.engine.runner import Logits
from tilewave.loading.blueprint import Blueprint
from tilewave.loading.options import LoadOptions

TOKENS = 2**15


@pytest.mark.parametrize(
    ("name", "values", "slack"),
    [
        ("gemma-4-26b-a4b", 2 * (5 * 2 * 512 * TOKENS + 25 * 8 * 256 * 1024), 1.2),
        ("gpt-oss-20b", 2 * 12 * 8 * 64 * (TOKENS + 128), 1.1),
        ("glm-4.7-flash", 47 * 576 * TOKENS, 1.0),
    ],
)
def test_the_size_for_a_long_prompt(name, values, slack, monkeypatch):
    options = LoadOptions(device="meta", dtype="float16", context=TOKENS)
    blueprint = Blueprint.of(checkpoints.find(f"random:{name}"), options)
    format = blueprint.cache_format()
    runner = NativeRunner(blueprint.skeleton, format, blueprint.limits(format))
    monkeypatch.setattr(runner, "run", lambda chunks, *rest: Logits(None, {}))
    request = alone(Engine(runner, prefix_cache=False), Request([7] * TOKENS))
    assert request.confirmed == TOKENS
    assert 2 * values <= runner.caches.nbytes <= slack * 2 * values


def test_a_long_reply_does_not_grow_windows_or_states(each_layout):
    engine = engine_of(each_layout, step_tokens=64, prefix_cache=False)
    before = dict(engine.runner.caches.sizes)
    assert alone(engine, greedy([7] * 90, 300)).generated == 300
    assert engine.runner.caches.sizes == before


def within(model, monkeypatch, tokens, **limits):
    """An engine whose budget holds one sequence of that many tokens, and no more."""
    blocks = {"pages": tokens // 16, "window": 3, "states": 2}
    room = sum(blocks[pool] * size for pool, size in engine_of(model, **limits).runner.caches.block_bytes.items())
    with monkeypatch.context() as patches:
        patches.setattr(NativeRunner, "cache_bytes", lambda self: room)
        return engine_of(model, **limits)


def test_what_would_run_alone_runs_after_a_crowd(each_layout, monkeypatch):
    def replies(engine):
        requests = [greedy([token] * 10 + [3] * token, 20) for token in range(7)] + [greedy([9] * 390, 11)]
        for request in requests[:-1]:
            engine.add(request)
        alone(engine, requests[-1])
        return [(request.tokens, request.finish_reason) for request in requests]

    engine = within(each_layout, monkeypatch, 400, step_tokens=16)
    assert replies(engine) == replies(engine_of(each_layout, step_tokens=16))
    assert alone(engine, greedy([9] * 401, 1)).finish_reason == "error"


@pytest.mark.parametrize("cache_ram", [0, 2**20, 2**24])
def test_what_leaves_the_device_comes_back_from_the_host(each_layout, cache_ram, host_tier, monkeypatch):
    source, engine = random.Random(0), within(each_layout, monkeypatch, 320, step_tokens=32, cache_ram=cache_ram)
    chats = [source.choices(range(95), k=300) for _ in range(12)]
    first = [alone(engine, greedy(chat, 6)) for chat in chats]
    again = alone(engine, greedy(chats[0], 6))
    assert again.tokens == first[0].tokens
    assert again.cached_tokens == (288 if cache_ram == 2**24 else 0)
    assert not cache_ram or 0 < engine.scheduler.cache.pools.host.nbytes <= cache_ram


@pytest.mark.parametrize("format", ["q8_0", "q4_0", "f8_e4m3"])
def test_a_quantized_cache_comes_back_from_the_host(folder, format, host_tier, monkeypatch):
    model = tw.load(folder, context=512, k_format=format, v_format=format)
    chat, replies = list(range(90)), []
    for engine in (within(model, monkeypatch, 112, cache_ram=2**24), engine_of(model)):
        *_, again = (alone(engine, greedy(tokens, 12)) for tokens in (chat, chat[::-1], chat))
        replies.append((again.tokens, again.cached_tokens))
    assert replies[0] == replies[1]
    assert replies[0][1] == 80


def test_on_a_cpu_cache_ram_bounds_the_idle_prefixes(folder, monkeypatch):
    monkeypatch.setattr("tilewave.engine.kv_cache.budget._FIRST_TOKENS", 128)
    source, model = random.Random(0), tw.load(folder, device="cpu", cache_ram="1M")
    chats = [source.choices(range(95), k=100) for _ in range(20)]
    cached = []
    for chat in [*chats, chats[-5], chats[0]]:
        model.generate(chat, max_new_tokens=1)
        cached.append(model.statistics.cached_tokens)
    assert cached[-2:] == [96, 0]
    assert model._runner.caches.nbytes <= 2**20 + 2**14


@pytest.mark.parametrize("where", ["pool", "step"])
def test_it_recovers_when_another_program_lets_go(folder, where, monkeypatch):
    monkeypatch.setattr("tilewave.engine.kv_cache.budget._FIRST_TOKENS", 128)
    model = tw.load(folder, dtype="float32", context=512)
    want = tw.load(folder, dtype="float32").generate("a" * 300, max_new_tokens=5)
    before = model._runner.caches.nbytes

    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with monkeypatch.context() as patches:
        if where == "step":
            patches.setattr(model._runner, "run", exhausted)
        else:
            patches.setattr("tilewave.runtime.memory.unreserved", lambda device: 0)
        with pytest.raises(MemoryError, match="stop other programs"):
            model.generate("a" * 300)
    assert model._runner.caches.nbytes < before
    assert model.generate("a" * 300, max_new_tokens=5) == want


def test_steps_shrink_until_they_fit(model, monkeypatch):
    prompts, run = ["a" * 300, "b" * 200, "c" * 100], model._runner.run
    want = [model.detokenize(alone(engine_of(model), greedy(model.tokenize(p), 4)).tokens[len(p) :]) for p in prompts]

    def small_only(chunks, propose):
        if sum(chunk.end - chunk.start for chunk in chunks) > 40:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run(chunks, propose)

    monkeypatch.setattr(model._runner, "run", small_only)
    assert model.generate(prompts, max_new_tokens=4) == want


def test_closing_gives_the_memory_back(folder):
    with tw.load(folder) as model:
        pieces = model.stream("a", max_new_tokens=50)
        next(pieces)
        held = [weakref.ref(part) for part in (model._runner.caches, model._runner.decoder)]
    assert [part() for part in held] == [None, None]
    for call in (lambda: list(pieces), lambda: model.generate("a"), lambda: model.logits([1])):
        with pytest.raises(tw.TilewaveError, match="the model is closed"):
            call()


@pytest.mark.parametrize(
    ("size", "want"), [(5, 5), ("12G", 12 * 2**30), ("1.5 GiB", 3 * 2**29), ("512mb", 2**29), ("1000", 1000)]
)
def test_sizes(size, want):
    assert LoadOptions(gpu_memory=size).bytes_of("gpu_memory") == want


@pytest.mark.parametrize("size", ["", "G", "-1G", "12 apples", -1, 1.5])
def test_bad_sizes(size):
    with pytest.raises(tw.TilewaveError, match="gpu_memory"):
        tw.load("random:qwen2-0.5b", gpu_memory=size)


def test_a_model_beyond_gpu_memory_is_refused():
    with pytest.raises(MemoryError, match=r"the weights need 3\.\d\d GiB .* gpu_memory is 4\.00 GiB"):
        tw.load("random:llama-2-7b", device="meta", gpu_memory="4G")


@pytest.mark.gpu
def test_a_mapped_buffer_keeps_its_address_and_gives_memory_back():
    if torch.version.hip:
        pytest.skip("needs CUDA's virtual memory")
    buffer = buffers.MappedBuffer(torch.empty(0, 2**20, dtype=torch.int32, device="cuda:0"), 256)
    address = buffer.tensor.data_ptr()
    buffer.resize(3)
    buffer.tensor[:3] = 7
    for rows in (200, 2, 100):
        buffer.resize(rows)
        assert buffer._range._ends[-1] < (rows + 4) * 2**22
    assert buffer.tensor[:100, -1].tolist() == [7, 7] + [0] * 98
    assert buffer.tensor.data_ptr() == address
