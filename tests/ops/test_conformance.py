import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, assert_passes

import tilewave as tw
from tilewave.ops.advance import cases as advance
from tilewave.ops.assign import cases as assign
from tilewave.ops.attention import cases as attention
from tilewave.ops.attention import eager, gathered
from tilewave.ops.cache import cases as cache
from tilewave.ops.case import nmse
from tilewave.ops.convolve import cases as convolve
from tilewave.ops.experts import cases as experts
from tilewave.ops.fetch import cases as fetch
from tilewave.ops.linear import cases as linear
from tilewave.ops.merge import cases as merge
from tilewave.ops.norm import cases as norm
from tilewave.ops.prepare import cases as prepare
from tilewave.ops.recurrent import cases as recurrent
from tilewave.ops.rope import cases as rope
from tilewave.ops.route import cases as route

OPS = attention, rope, cache, merge, linear, experts, route, recurrent, convolve, norm, prepare, advance
OPS += assign, fetch
CASES = [case for module in OPS for case in module.conformance()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.op}({case.name})")
def test_case(case, backend):
    assert_passes(case, backend)


@pytest.mark.parametrize("case", list(attention.conformance()), ids=lambda case: case.name)
def test_the_route_that_accelerators_take_in_the_torch_back_end(case, monkeypatch):
    monkeypatch.setattr(eager, "_attend_each", gathered.attend)
    assert_passes(case, "torch")


@pytest.mark.parametrize("spoil", [lambda out, lse: (out * 1.01, lse), lambda out, lse: (out, lse + 1e-3)])
def test_a_slightly_wrong_result_fails(spoil):
    trial = next(attention.conformance()).build(DEVICE)
    assert trial.error(spoil(*trial.run("torch"))) > trial.limit


def test_nan_and_unmatched_infinity_are_infinitely_wrong():
    want = torch.tensor([1.0, -torch.inf])
    assert nmse(want, want) == 0
    assert nmse(torch.tensor([torch.nan, -torch.inf]), want) == torch.inf
    assert nmse(torch.tensor([1.0, 0.0]), want) == torch.inf


# Options that make a binary of their own come in a few fixed sets, so that a GPU run does not spend minutes compiling.
VARIANTS = [
    {"size": 32},
    {"size": 40, "value_size": 24, "dtype": torch.float32, "softcap": 4.0, "page_size": 5},
    {"size": 128, "dtype": torch.bfloat16, "sinks": True},
    {"size": 64, "alibi": True, "fp8": "k", "scales": "tensors"},
]


@st.composite
def attention_cases(draw, variant):
    layout = draw(st.sampled_from(["dense", "varlen", "paged"]))
    queries = st.sampled_from([0, 1, 1, 2, 5, 17, 70])
    queries = st.just(draw(queries)) if layout == "dense" else queries
    kv_heads, edge = draw(st.integers(1, 2)), st.just(-1) | st.integers(0, 150)
    shifted = draw(st.booleans())
    return attention.AttentionCase(
        layout,
        tuple(draw(st.lists(st.tuples(queries, st.integers(0, 300)), min_size=1, max_size=4))),
        heads=kv_heads * draw(st.integers(1, 7)),
        kv_heads=kv_heads,
        causal=draw(st.booleans()),
        window=(draw(edge), draw(edge)),
        q_start=draw(st.integers(-40, 320)) if shifted else None,
        kv_start=draw(st.integers(0, 100)) if shifted else None,
        num_splits=draw(st.none() | st.integers(1, 4)),
        batch_invariant=draw(st.booleans()),
        lse=True,
        seed=draw(st.integers(0, 99)),
        **variant,
    )


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: variant["size"])
@settings(max_examples=12)
@given(data=st.data())
def test_random_attention(variant, data, backend):
    assert_passes(data.draw(attention_cases(variant)), backend)


@st.composite
def rope_cases(draw):
    mode, pairs = (
        draw(st.sampled_from(["normal", "neox", "mrope", "imrope", "vision"])),
        draw(st.sampled_from([3, 16, 40])),
    )
    sections = st.lists(st.integers(1, 12), min_size=2, max_size=4)
    spec = tw.Rope(
        pairs if mode == "vision" else 2 * pairs,
        mode=mode,
        base=draw(st.floats(100, 1e7)),
        freq_scale=draw(st.floats(0.01, 1)),
        ext_factor=draw(st.sampled_from([0, 0.7, 1])),
        attn_factor=draw(st.floats(0.5, 2)),
        original_context=draw(st.sampled_from([0, 512, 32768])),
        round_ramp=draw(st.booleans()),
        freq_factors=draw(st.none() | st.lists(st.floats(0.5, 8), min_size=pairs, max_size=pairs)),
        sections=None if mode in ("normal", "neox") else draw(sections),
    )
    shape = (*draw(st.lists(st.integers(1, 3), min_size=1, max_size=3)), draw(st.integers(1, 20)), 2 * pairs)
    shape = (*shape[:-1], shape[-1] + (0 if mode == "vision" else draw(st.sampled_from([0, 10]))))
    return rope.RopeCase(shape, spec, view=draw(st.booleans()), in_place=draw(st.booleans()))


@settings(max_examples=40)
@given(case=rope_cases())
def test_random_rope(case, backend):
    assert_passes(case, backend)
