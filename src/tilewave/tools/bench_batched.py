"""Times several sequences at once, by llama-batched-bench's method."""

import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tilewave import __version__, checkpoints
from tilewave.engine.buckets import StepSize
from tilewave.engine.core import Engine
from tilewave.engine.request import Request
from tilewave.layers.cache import PAGE_SIZE
from tilewave.loading.blueprint import Blueprint
from tilewave.loading.options import LoadOptions
from tilewave.runtime.launch import ceil_div
from tilewave.tools.bench import drain, placement_fields

FORMAT_VERSION = 1


class Test(NamedTuple):
    """The fields have llama-batched-bench's names."""

    pp: int  # prompt tokens of each sequence
    tg: int  # generated ones
    pl: int  # sequences


def measure(name: str, tests: Sequence[Test], options: LoadOptions) -> Iterator[dict[str, Any]]:
    """A row for each test. All of a test's prompts come first; then each step gives every sequence a random token."""
    sequences = max(test.pl for test in tests)
    cache_tokens = max(test.pl * ceil_div(test.pp + test.tg, PAGE_SIZE) * PAGE_SIZE for test in tests)
    step_tokens, context = max(options.step_tokens or 0, sequences), max(test.pp + test.tg for test in tests)
    options = replace(options, context=context, step_tokens=step_tokens, sequences=sequences, cache_tokens=cache_tokens)
    steps = [StepSize(test.pl, test.pl, test.pp + test.tg, 1) for test in tests]
    for test in tests:
        prompts = min(test.pl, ceil_div(step_tokens, test.pp))
        steps.append(StepSize(min(test.pl * test.pp, step_tokens), prompts, test.pp, int(test.pp == 1)))
    blueprint = Blueprint.of(checkpoints.find(name), options)
    runner = blueprint.runner(steps)
    engine, limits = Engine(runner, prefix_cache=False), runner.limits
    settings = {
        "n_kv_max": cache_tokens,
        "n_batch": limits.step_tokens,
        "n_ubatch": limits.step_tokens,
        "flash_attn": 1,
        "is_pp_shared": 0,
        "n_gpu_layers": placement_fields(blueprint)["n_gpu_layers"],
        "n_threads": torch.get_num_threads(),
        "n_threads_batch": torch.get_num_threads(),
    }
    for test in tests:
        warm_up_seconds = runner.warm_up_seconds
        t_pp, t_tg = _time(engine, test)
        if runner.warm_up_seconds > warm_up_seconds:  # that run captured graphs
            t_pp, t_tg = _time(engine, test)
        tokens = test.pl * (test.pp + test.tg)
        times = {"t_pp": t_pp, "speed_pp": test.pl * test.pp / t_pp, "t_tg": t_tg}
        times |= {
            "speed_tg": test.pl * test.tg / t_tg if test.tg else 0.0,
            "t": t_pp + t_tg,
            "speed": tokens / (t_pp + t_tg),
        }
        rounded = {field: round(value, 6) for field, value in times.items()}
        versions = {"tilewave_version": __version__, "format_version": FORMAT_VERSION}
        yield {**settings, **test._asdict(), "n_kv": tokens, **rounded, **versions}


def _time(engine: Engine, test: Test) -> tuple[float, float]:
    source, vocabulary = random.Random(0), range(engine.runner.vocabulary)
    requests = [Request(source.choices(vocabulary, k=test.pp)) for _ in range(test.pl)]
    steps = [source.choices(vocabulary, k=test.pl) for _ in range(test.tg)]
    started = time.perf_counter()
    for request in requests:
        engine.add(request)
    drain(engine)
    prompted = time.perf_counter()
    for tokens in steps:
        for request, token in zip(requests, tokens, strict=True):
            request.tokens.append(token)
        drain(engine)
    ended = time.perf_counter()
    for request in requests:
        engine.abort(request)
    return prompted - started, ended - prompted
