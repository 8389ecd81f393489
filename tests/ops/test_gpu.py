"""What only a real device can show: graphs, waiting, compiling, memory and races."""

from dataclasses import replace

import pytest
import torch
from support import DEVICE, assert_passes, ints, randn

import tilewave as tw
from tilewave.errors import FallbackWarning
from tilewave.ops.attention import reference
from tilewave.ops.attention.cases import AttentionCase
from tilewave.ops.cache.cases import WriteCase
from tilewave.ops.case import nmse
from tilewave.ops.experts.cases import ExpertCase
from tilewave.ops.linear.cases import LinearCase
from tilewave.ops.merge.cases import MergeCase
from tilewave.ops.recurrent.cases import RecurrenceCase
from tilewave.ops.rope.cases import RopeCase

pytestmark = pytest.mark.gpu

MIXED = AttentionCase("paged", ((1, 3000), (300, 1000), (4, 77), (0, 5)), lse=True)
EVERY_OP = [
    MIXED,
    replace(MIXED, layout="varlen"),
    replace(MIXED, layout="dense", lengths=((200, 700), (200, 300))),
    RopeCase((9, 4, 64), tw.Rope(64, base=777.0)),
    WriteCase(),
    WriteCase(tw.Rope(64)),
    MergeCase((5, 20)),
    replace(MIXED, formats=("q8_0", "q8_0"), size=128),
    WriteCase(format="q5_1", size=96),
    *(LinearCase("q4_K", rows) for rows in (1, 4, 12, 37, 140)),
    *map(RecurrenceCase, ("gated_linear_attention", "rwkv6", "rwkv7", "gated_delta_rule", "mamba2")),
]
INDEXED = [  # whose indices the `torch` back end reads on the host
    *(ExpertCase("q4_K", tokens) for tokens in (1, 70)),
    RecurrenceCase("gated_delta_rule", dtype=torch.float16, lengths=(70, 1, 5), slots=(2, 0, -1)),
]


@pytest.mark.parametrize("case", EVERY_OP + INDEXED, ids=lambda case: case.op)
def test_no_call_waits_for_the_device(case, backend):
    if backend == "torch" and case in INDEXED:
        pytest.skip("it is documented to wait")
    trial = case.build(DEVICE)
    torch.cuda.set_sync_debug_mode("error")
    try:
        trial.run(backend)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    trial = case.build(DEVICE)  # that call may have changed a state in place
    graph = torch.cuda.CUDAGraph()  # and a capture fails on any wait that PyTorch does not know of
    with torch.cuda.graph(graph):
        result = trial.run(backend)
    graph.replay()
    assert trial.error(result) <= trial.limit


def test_one_graph_serves_any_lengths(backend):
    q, k, v = randn(200, 8, 64), randn(600, 16, 2, 64, seed=1), randn(600, 16, 2, 64, seed=2)
    table, seq_lens, cu_q = torch.randperm(600, device=DEVICE).int().view(3, 200), ints(1, 1, 198), ints(0, 1, 2, 200)
    tw.paged_attention(q, k, v, table, seq_lens, cu_q, backend=backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = tw.paged_attention(q, k, v, table, seq_lens, cu_q, backend=backend)
    for offsets, lengths in (
        ((0, 1, 2, 3), (3200, 1, 900)),
        ((0, 150, 150, 200), (150, 7, 3000)),
        ((0, 3, 4, 90), (9, 0, 86)),
    ):
        cu_q.copy_(ints(*offsets))
        seq_lens.copy_(ints(*lengths))
        graph.replay()
        parts = [
            reference.attend(
                q[offsets[b] : offsets[b + 1]], *(t[table[b]].flatten(0, 1)[:n] for t in (k, v)), causal=True
            )[0]
            for b, n in enumerate(lengths)
        ]
        assert nmse(out[: offsets[-1]], torch.cat(parts)) < 1e-6


@pytest.mark.parametrize("layout", ["dense", "varlen", "paged"])
def test_lengths_and_ratio_compile_nothing(layout, backend, monkeypatch):
    import triton

    assert_passes(replace(MIXED, layout=layout, lengths=((1, 1), (1, 2))), backend)
    monkeypatch.setattr(triton, "compile", lambda *args, **kwargs: pytest.fail("a kernel was compiled"))
    for queries, keys, heads, batch in ((1, 16, 2, 2), (16, 4096, 32, 3), (333, 1000, 6, 16), (2, 20000, 142, 2)):
        lengths = tuple((queries, keys + b) for b in range(batch))
        assert_passes(replace(MIXED, layout=layout, lengths=lengths, heads=heads), backend)


@pytest.mark.parametrize(
    "lengths",
    [
        ((1500, 1500), (12, 60000), (5, 20000), (1, 900)),  # few tokens on many keys, beside a long prompt
        ((1, 16384),) * 6 + ((1, 1),) * 200,  # splits that use up their scratch, before many items that have none
        ((8, 300),) * 140 + ((8, 30000),),  # speculative tokens, with more rows than a tile of decode
    ],
    ids=["long", "full", "speculative"],
)
@pytest.mark.parametrize("kernels", ["triton", None])
def test_batches_that_are_split(lengths, kernels):
    assert_passes(AttentionCase("paged", lengths, 32, 8, 128, dtype=torch.bfloat16, lse=True), kernels)


def test_memory_does_not_grow_with_queries_times_keys(backend):
    q = randn(1, 32768, 2, 64)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    tw.attention(q, q, q, causal=True, return_lse=True, backend=backend)
    assert torch.cuda.max_memory_allocated() - before < 2**27  # the scores would take 2**33


@pytest.mark.parametrize(("size", "format"), [(64, ""), (128, ""), (256, ""), (128, "q8_0")])
def test_results_repeat_bit_for_bit(size, format, backend):
    lengths = ((1, 9000), (1500, 2777), (3, 640), (700, 700), *((1, 50 * n) for n in range(30)))
    trial = replace(MIXED, lengths=lengths, heads=32, kv_heads=8, size=size, formats=(format, format)).build(DEVICE)
    first = trial.run(backend)
    assert trial.error(first) <= trial.limit
    for _ in range(2 if backend == "torch" else 200):
        assert all(map(torch.equal, trial.run(backend), first))


def test_float32_ignores_the_tf32_setting(backend, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert_passes(replace(MIXED, dtype=torch.float32), backend)


def test_falling_back_warns_once(monkeypatch, recwarn):
    monkeypatch.setattr("tilewave.target.installed", lambda index: None)
    for tokens in (123, 124):
        tw.attention(*[randn(1, tokens, 1, 8)] * 3)
    assert ["no tensor cores" in str(w.message) for w in recwarn if w.category is FallbackWarning] == [True]


PRODUCTS = [LinearCase("q4_K", rows, 2048, 4096, fused="norm", second="q6_K") for rows in (1, 4, 16, 64, 200)]
PRODUCTS += [ExpertCase("q4_K", tokens, 32, 4, 768, 2048, routing="skewed", mixed=True) for tokens in (1, 16, 500)]


@pytest.mark.parametrize("case", PRODUCTS, ids=lambda case: case.name)
def test_products_repeat_bit_for_bit(case, backend):
    trial = case.build(DEVICE)
    first = trial.run(backend)
    assert trial.error(first) <= trial.limit
    assert all(torch.equal(trial.run(backend), first) for _ in range(50))
