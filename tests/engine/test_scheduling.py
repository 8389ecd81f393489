"""Whatever happens around a request, it gets the tokens that it gets alone."""

import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny import alone, engine_of

import tilewave as tw
from tilewave.engine import caches
from tilewave.engine.request import Request, Sampling


def random_request(source, stems):
    prompt = source.choice(stems)[: source.randint(0, 50)] + source.choices(range(95), k=source.randint(1, 20))
    rules = source.choice([{}, {"temperature": 1.0, "top_p": 0.9}, {"temperature": 2.0, "top_k": 9}])
    rules |= source.choice([{}, {"repetition_penalty": 1.5, "frequency_penalty": 2.0}])
    sampling, stop_tokens = Sampling(**rules, seed=source.randrange(99)), frozenset(source.sample(range(95), 3))
    budget = source.randint(1, 64)
    return lambda: Request(list(prompt), sampling, budget, stop_tokens)


@pytest.mark.parametrize("seed", range(6))
def test_random_arrivals_and_aborts_in_a_pool_too_small_for_all(each_layout, seed):
    model = each_layout
    source = random.Random(seed)
    stems = [source.choices(range(95), k=50) for _ in range(2)]
    makers = [random_request(source, stems) for _ in range(24)]
    requests = [make() for make in makers]
    limits = {"step_tokens": source.choice([8, 24, 64]), "sequences": 5, "cache_tokens": 144}
    engine = engine_of(model, runs_ahead=seed % 2 == 1, pads=seed % 3 == 1, **limits)
    coming, heard, recomputed = list(requests), {request: [] for request in requests}, 0
    while coming or engine.busy:
        if coming and source.random() < 0.4:
            engine.add(coming.pop())
        if source.random() < 0.04 and len(coming) < len(requests):
            engine.abort(source.choice(requests[len(coming) :]))
        running = [request for request in requests if request.slot >= 0]
        for event in engine.step():
            assert event.error is None
            heard[event.request].append(event.token)
        recomputed += sum(request.slot < 0 and not request.finish_reason for request in running)

    assert (engine.pages_in_use, recomputed > 0, any(request.cached_tokens for request in requests)) == (0, True, True)
    single = engine_of(model, prefix_cache=False)
    for request, make in zip(requests, makers, strict=True):
        want = alone(single, make())
        assert request.tokens == want.tokens[: len(request.tokens)]
        assert heard[request] == request.tokens[request.prompt_length :]
        assert request.finish_reason == "abort" or (request.tokens, request.finish_reason) == (
            want.tokens,
            want.finish_reason,
        )


def test_the_cache_grows_under_running_requests(folder, model, monkeypatch):
    prompts = ["a" * 30, "the quick brown fox " * 4]
    want = model.generate(prompts, max_new_tokens=40)
    monkeypatch.setattr(caches, "_FIRST_TOKENS", 32)
    assert tw.load(folder, dtype="float32").generate(prompts, max_new_tokens=40) == want


def test_a_request_that_fits_does_not_grow_the_cache(model):
    model.generate([7] * 100, max_new_tokens=2)
    assert model.statistics.warm_up_seconds == 0


def test_a_sequence_that_outgrows_a_fixed_cache_fails_alone(folder):
    model = tw.load(folder, cache_tokens=64)
    for prompt, budget in (("a" * 70, 1), ("a" * 60, 20)):
        with pytest.raises(MemoryError, match="there is room for 64"):
            model.generate(prompt, max_new_tokens=budget)
    assert len(model.generate("a" * 60, max_new_tokens=5)) == 5


def test_a_step_that_fails_leaves_nothing_wrong_in_the_cache(model, monkeypatch):
    want = engine_of(model, prefix_cache=False)
    tokens = model.tokenize("b" * 40)
    with monkeypatch.context() as patches:
        patches.setattr(model._runner, "run", lambda chunks: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model.generate(tokens)
    reply = alone(want, Request(tokens, Sampling(), 8)).tokens[40:]
    assert (model.generate("b" * 40, max_new_tokens=8), model.statistics.cached_tokens) == (model.detokenize(reply), 0)


def test_threads_share_steps_and_keep_their_own_replies(model, monkeypatch):
    prompts = [word * count for count, word in enumerate(["one", "two", "three", "four", "five", "six"], 1)]
    want = [model.generate(prompt, max_new_tokens=30, temperature=1.0, seed=5) for prompt in prompts]
    run, sizes, together = model._runner.run, [], threading.Barrier(len(prompts))
    monkeypatch.setattr(model._runner, "run", lambda chunks: (sizes.append(len(chunks)), run(chunks))[1])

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
        patches.setattr(model._runner, "run", lambda chunks: (os.kill(os.getpid(), signal.SIGINT), run(chunks))[1])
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
        prompt, budget = source.choices(range(95), k=source.randint(1, 200)), source.randint(1, 40)
        model.generate(prompt, max_new_tokens=budget, temperature=source.choice([0, 0.8]), top_p=0.95)
        return model.statistics.generated_tokens + 1 == budget, torch.cuda.memory_allocated()

    with ThreadPoolExecutor(16) as pool:
        whole, allocated = zip(*pool.map(ask, range(1000)), strict=True)
    assert all(whole)
    assert min(allocated[-100:]) <= max(allocated[200:300])
    assert model._engine.engine.pages_in_use == 0


@pytest.mark.gpu
def test_a_new_length_of_prompt_replays_a_graph(folder):
    model = tw.load(folder, dtype="float16", context=2048, prefix_cache=False)
    for length in (1, 3, 37, 200, 511, 1300, 2048):
        model.generate([7] * length, max_new_tokens=1)
        assert model.statistics.warm_up_seconds == 0


@pytest.mark.gpu
@pytest.mark.parametrize("step_tokens", [1, 20])
def test_steps_smaller_than_those_of_the_warm_up(folder, step_tokens):
    tokens = random.Random(0).choices(range(95), k=50)
    whole, cut = (tw.load(folder, dtype="float32", step_tokens=size).logits(tokens) for size in (None, step_tokens))
    torch.testing.assert_close(cut, whole, rtol=1e-4, atol=1e-4)
