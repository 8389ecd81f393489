"""Each layer's cache is the size that the layer needs."""

from dataclasses import replace

import pytest
import torch
from tiny import alone, engine_of

from tilewave import checkpoints
from tilewave.engine import caches
from tilewave.engine.core import Engine
from tilewave.engine.native_runner import NativeRunner
from tilewave.engine.request import Request, Sampling
from tilewave.engine.runner import Limits, Logits
from tilewave.layers.cache import CacheFormat
from tilewave.loading import Blueprint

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
    meta = torch.device("meta")
    decoder = Blueprint.of(checkpoints.find(f"random:{name}"), meta, torch.float16, None).skeleton
    format, limits = CacheFormat.of(None, None, decoder.cache_specs, torch.float16), Limits(TOKENS)
    runner = NativeRunner(
        decoder, format, replace(limits, step_tokens=caches.step_tokens(decoder.cache_specs, format, limits))
    )
    monkeypatch.setattr(runner, "run", lambda chunks: Logits(None, {}))
    request = alone(Engine(runner), Request([7] * TOKENS))
    assert request.computed == TOKENS
    assert 2 * values <= runner.caches.nbytes <= slack * 2 * values


def test_a_long_reply_does_not_grow_windows_or_states(each_layout):
    engine = engine_of(each_layout, step_tokens=64)
    before = dict(engine.runner.caches.counts)
    assert alone(engine, Request([7] * 90, Sampling(), 300)).generated == 300
    assert engine.runner.caches.counts == before


def test_when_no_pool_can_grow_requests_take_turns(each_layout, monkeypatch):
    def replies(engine):
        requests = [Request([own] * 60 + [3] * own, Sampling(), 40) for own in range(7)]
        for request in requests[:-1]:
            engine.add(request)
        alone(engine, requests[-1])
        return [(request.tokens, request.finish_reason) for request in requests]

    want = replies(engine_of(each_layout, step_tokens=16))
    monkeypatch.setattr(caches.Caches, "grown_count", lambda *_: None)
    assert replies(engine_of(each_layout, step_tokens=16, cache_tokens=400)) == want
