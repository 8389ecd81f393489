"""Whatever happens around a request, it gets the tokens that it gets alone."""

import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from tiny import alone, engine_of, greedy

import tilewave as tw
from tilewave.engine import pacing
from tilewave.engine.drafting.drafter import Offer
from tilewave.engine.kv_cache import budget, buffers, stores
from tilewave.engine.kv_cache.memory import CacheMemory
from tilewave.engine.native_runner import NativeRunner
from tilewave.engine.request import Request
from tilewave.engine.sampling_options import SamplingOptions
from tilewave.engine.step import QueuedStep
from tilewave.layers.decoder import Decoder


def random_request(source, stems):
    prompt = source.choice(stems)[: source.randint(0, 50)] + source.choices(range(95), k=source.randint(1, 20))
    options = source.choice([{}, {"temperature": 1.0, "top_p": 0.9}, {"temperature": 2.0, "top_k": 9}])
    options |= source.choice([{}, {"repetition_penalty": 1.5, "frequency_penalty": 2.0}])
    sampling = SamplingOptions(**options, seed=source.randrange(99), max_new_tokens=source.randint(1, 64))
    stop_tokens, top_logprobs = frozenset(source.sample(range(95), 3)), source.choice([None, 2])
    return lambda: Request(list(prompt), sampling, stop_tokens, top_logprobs=top_logprobs)


class FallibleDrafter:
    """It knows every right reply, and spoils about a quarter of its guesses."""

    def __init__(self, source, replies, table):
        self._source, self._replies, self._table = source, replies, table

    def offer(self, request):
        return Offer("test", 0.75, 99)

    def propose(self, chunks):
        table = self._table
        for chunk in chunks:
            row, count = chunk.request.row, table.next_tokens.shape[1] - 1
            right = (self._replies[chunk.request][int(table.computed[row]) + 1 :] + [0] * count)[:count]
            guesses = [token if self._source.random() < 0.75 else self._source.randrange(95) for token in right]
            table.next_tokens[row, 1:] = torch.tensor(guesses)


def fail_at_random(monkeypatch, source):
    """Wherever the engine allocates: before or after a step has changed the KV cache, in a pool, and in a copy."""
    failures = []

    def spoil(owner, name, chance):
        method = getattr(owner, name)

        def sometimes(*arguments, **keywords):
            if source.random() < chance:
                failures.append(name)
                raise torch.OutOfMemoryError("out of memory")
            return method(*arguments, **keywords)

        monkeypatch.setattr(owner, name, sometimes)

    for owner, name in ((Decoder, "__call__"), (Decoder, "logits"), (NativeRunner, "advance")):
        spoil(owner, name, 0.015)
    for owner, name in ((buffers.CopiedBuffer, "resize"), (buffers.MappedBuffer, "resize")):
        spoil(owner, name, 0.05)
    for name in ("read", "write"):
        spoil(CacheMemory, name, 0.1)
    return failures


def events_alone(engine, request):
    engine.add(request)
    events = []
    while engine.busy:
        events += engine.step()
    return events


@pytest.mark.parametrize("seed", range(8))
def test_random_arrivals_aborts_drafts_and_failures_in_too_little_memory(each_layout, seed, host_tier, monkeypatch):
    source, drafts, fails = random.Random(seed), 3 * (seed % 4 > 0), seed >= 4
    stems = [source.choices(range(95), k=50) for _ in range(2)]
    makers = [random_request(source, stems) for _ in range(24)]
    single, requests = engine_of(each_layout, prefix_cache=False), [make() for make in makers]
    wanted = {request: events_alone(single, make()) for request, make in zip(requests, makers, strict=True)}
    replies = {request: events[0].request.tokens for request, events in wanted.items()}

    monkeypatch.setattr(stores, "_DRAFTING_STRIDE", 32)
    room = sum(
        size * {"pages": 9, "window": 7, "states": 4}[pool] for pool, size in single.runner.caches.block_bytes.items()
    )
    monkeypatch.setattr(NativeRunner, "cache_bytes", lambda self: room)
    limits = {"step_tokens": source.choice([8, 24, 64]), "sequences": 5, "cache_ram": 0 if seed in (0, 3) else 3 * room}
    drafter = partial(FallibleDrafter, source, replies) if drafts else None
    engine = engine_of(
        each_layout, runs_ahead=seed % 2 == 1, pads=seed % 3 == 1, drafter=drafter, drafts=drafts, **limits
    )
    failures = fail_at_random(monkeypatch, source) if fails else []
    coming, heard, preempted = list(requests), {request: [] for request in requests}, 0
    while coming or engine.busy:
        if coming and source.random() < 0.4:
            engine.add(coming.pop())
        if source.random() < 0.04 and len(coming) < len(requests):
            engine.abort(source.choice(requests[len(coming) :]))
        running = list(engine.scheduler.running)
        for event in engine.step():
            assert event.error is None
            heard[event.request].append(event)
        preempted += sum(request in engine.scheduler.waiting for request in running)
        assert engine.runner.caches.nbytes <= room

    assert engine.blocks_in_use == 0
    assert preempted > 0
    assert any(request.cached_tokens for request in requests)
    assert bool(failures) == fails
    accepted, drafted = (sum(getattr(one, name) for one in requests) for name in ("accepted_tokens", "drafted_tokens"))
    assert 0 < accepted < drafted if drafts else drafted == 0
    for request, events in heard.items():
        want = wanted[request][: len(events) if request.finish_reason == "abort" else None]
        assert [(event.token, event.finish_reason) for event in events] == [
            (event.token, event.finish_reason) for event in want
        ]
        if request.top_logprobs:
            scores = ([event.logprobs.chosen for event in either] for either in (events, want))
            assert next(scores) == pytest.approx(next(scores), abs=1e-3)


def test_the_cache_grows_under_running_requests(folder, model, monkeypatch):
    prompts = ["a" * 30, "the quick brown fox " * 4]
    want = model.generate(prompts, max_new_tokens=40)
    monkeypatch.setattr(budget, "_FIRST_TOKENS", 32)
    assert tw.load(folder, dtype="float32").generate(prompts, max_new_tokens=40) == want


def paced(model, monkeypatch, tokens_a_second, **limits):
    """An engine on a device of that speed, with no CUDA graph to capture, and the sizes of its steps."""
    monkeypatch.setattr(QueuedStep, "is_typical", property(lambda _: True, lambda *_: None), raising=False)
    monkeypatch.setattr(QueuedStep, "seconds", lambda step: step.tokens / tokens_a_second)
    engine, sizes = engine_of(model, **limits), []
    run = engine.runner.run
    monkeypatch.setattr(
        engine.runner,
        "run",
        lambda chunks, *rest: (sizes.append(sum(c.end - c.start for c in chunks)), run(chunks, *rest))[1],
    )
    return engine, sizes


@pytest.mark.parametrize(("prompts", "tokens", "longest"), [(1, 5000, 2048), (4, 1500, 2048), (40, 200, 4096)])
def test_only_a_busy_engine_takes_long_steps_beside_a_reply(folder, monkeypatch, prompts, tokens, longest):
    model = tw.load(folder, dtype="float32", context=8192)
    engine, sizes = paced(model, monkeypatch, 50_000, step_tokens=8192, prefix_cache=False)
    engine.add(greedy([1] * 100, 40))
    for _ in range(3):
        engine.step()
    for _ in range(prompts):
        engine.add(greedy([2] * tokens, 1))
    while engine.busy:
        engine.step()
    assert max(sizes) == longest


def test_a_long_prompt_stalls_nobody(model, monkeypatch):
    monkeypatch.setattr(pacing, "STEP_SECONDS", 0.05)
    engine, sizes = paced(model, monkeypatch, 1000)
    reply, long, short = greedy([1] * 100, 40), greedy([2] * 500, 1), greedy([3] * 10, 1)
    for request in (reply, long, short):
        engine.add(request)
        engine.step()
    for _ in range(2):  # where the runner runs ahead, its token comes a step later
        engine.step()
    assert short.finish_reason == "length"
    while not long.finish_reason:
        engine.step()
    assert sizes[0] == 100
    assert 32 <= max(sizes[1:]) <= 50
    assert reply.generated >= len(sizes) - 2


def test_a_request_that_fits_does_not_grow_the_cache(model):
    before = model._runner.caches.resizing_seconds
    model.generate([7] * 100, max_new_tokens=2)
    assert model._runner.caches.resizing_seconds == before


def test_a_sequence_that_outgrows_a_fixed_cache_fails_alone(folder):
    model = tw.load(folder, cache_tokens=64)
    for prompt, count in (("a" * 70, 1), ("a" * 60, 20)):
        with pytest.raises(MemoryError, match="there is room for 64"):
            model.generate(prompt, max_new_tokens=count)
    assert len(model.generate("a" * 60, max_new_tokens=5)) == 5


def test_a_step_that_fails_leaves_nothing_wrong_in_the_cache(model, monkeypatch):
    want = engine_of(model, prefix_cache=False)
    tokens = model.tokenize("b" * 40)
    with monkeypatch.context() as patches:
        patches.setattr(model._runner, "run", lambda chunks, *rest: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model.generate(tokens)
    reply = alone(want, greedy(tokens, 8)).tokens[40:]
    assert (model.generate("b" * 40, max_new_tokens=8), model.statistics.cached_tokens) == (model.detokenize(reply), 0)


def test_threads_share_steps_and_keep_their_own_replies(model, monkeypatch):
    prompts = [word * count for count, word in enumerate(["one", "two", "three", "four", "five", "six"], 1)]
    want = [model.generate(prompt, max_new_tokens=30, temperature=1.0, seed=5) for prompt in prompts]
    run, sizes, together = model._runner.run, [], threading.Barrier(len(prompts))
    monkeypatch.setattr(model._runner, "run", lambda chunks, *rest: (sizes.append(len(chunks)), run(chunks, *rest))[1])

    def ask(prompt):
        together.wait()
        with torch.autocast(model.device.type), torch.inference_mode(len(prompt) % 2 == 0):
            reply = "".join(model.stream(prompt, max_new_tokens=30, temperature=1.0, seed=5))
        return reply, model.statistics.prompt_tokens + model.statistics.cached_tokens

    with ThreadPoolExecutor(len(prompts)) as pool:
        assert list(pool.map(ask, prompts)) == list(zip(want, map(len, prompts), strict=True))
    assert max(sizes) > 1


def test_ctrl_c_within_a_step_keeps_the_cache(model, monkeypatch, request):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread gets signals")
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    run = model._runner.run
    with monkeypatch.context() as patches:
        patches.setattr(
            model._runner, "run", lambda chunks, *rest: (os.kill(os.getpid(), signal.SIGINT), run(chunks, *rest))[1]
        )
        with pytest.raises(KeyboardInterrupt):
            model.generate("c" * 100)
    assert model.statistics.finish_reason == "abort"
    model.generate("c" * 100 + "more", max_new_tokens=1)
    assert model.statistics.prompt_tokens == 4


@pytest.mark.gpu
def test_sixteen_threads_for_a_thousand_requests(folder):
    model = tw.load(folder, dtype="float16", context=512)

    def ask(number):
        source = random.Random(number)
        prompt, count = source.choices(range(95), k=source.randint(1, 200)), source.randint(1, 40)
        model.generate(prompt, max_new_tokens=count, temperature=source.choice([0, 0.8]), top_p=0.95)
        return model.statistics.generated_tokens + 1 == count, torch.cuda.memory_allocated()

    with ThreadPoolExecutor(16) as pool:
        whole, allocated = zip(*pool.map(ask, range(1000)), strict=True)
    assert all(whole)
    assert min(allocated[-100:]) <= max(allocated[200:300])
    assert model._driver.engine.blocks_in_use == 0


@pytest.mark.gpu
def test_a_new_length_of_prompt_replays_a_graph(folder):
    model = tw.load(folder, dtype="float16", context=20000, prefix_cache=False)
    graphs, source = model._runner.graphs, random.Random(0)

    def captured_for(length):
        before = len(graphs)
        model.generate(source.choices(range(95), k=length), max_new_tokens=3)
        return len(graphs) - before

    for length in (1, 257, 511, 1300, 2048, 4099, 17000):
        assert (captured_for(length), model.statistics.warm_up_seconds) == (0, 0), length
    # A short first prompt has a narrower graph of its own, which then serves its whole bucket.
    assert [captured_for(length) for length in (3, 4, 37, 48, 200, 193)] == [1, 0, 1, 0, 1, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("step_tokens", [1, 20])
def test_steps_smaller_than_those_of_the_warm_up(folder, step_tokens):
    tokens = random.Random(0).choices(range(95), k=50)
    whole, cut = (tw.load(folder, dtype="float32", step_tokens=size).logits(tokens) for size in (None, step_tokens))
    torch.testing.assert_close(cut, whole, rtol=1e-4, atol=1e-4)
