"""The Gluon kernels, which have no interpreter, on batches large enough for each program to take several jobs."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, assert_passes

from tilewave import target
from tilewave.ops.attention.cases import AttentionCase
from tilewave.ops.experts import cases as experts
from tilewave.ops.linear import cases as linear

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("_on_sm_90")]

VARIANTS = [
    {"layout": "dense", "size": 64},
    {"layout": "dense", "size": 128, "heads_first": True, "softcap": 8.0, "dtype": torch.bfloat16},
    {"layout": "varlen", "size": 128, "sinks": True},
    {"layout": "varlen", "size": 192, "value_size": 128},
    {"layout": "varlen", "size": 512},
    {"layout": "paged", "size": 64, "page_size": 8},
    {"layout": "paged", "size": 80, "page_size": 48, "scales": "numbers"},
    {"layout": "paged", "size": 128, "dtype": torch.bfloat16},
    {"layout": "paged", "size": 256, "page_size": 256},
    {"layout": "paged", "size": 320, "value_size": 256},
    {"layout": "paged", "size": 576, "value_size": 512, "latent": True},
    {"layout": "paged", "size": 128, "formats": ("q8_0", "q8_0"), "dtype": torch.bfloat16, "sinks": True},
    {"layout": "paged", "size": 128, "formats": ("q4_0", "q4_1"), "page_size": 48},
    {"layout": "paged", "size": 64, "fp8": "kv", "scales": "tensors"},
    {"layout": "varlen", "size": 64, "formats": ("q4_1", "q8_0"), "dtype": torch.bfloat16, "softcap": 8.0},
    {"layout": "dense", "size": 128, "formats": ("f8_e4m3", "q4_0"), "dtype": torch.bfloat16, "heads_first": True},
]


@pytest.fixture(scope="module")
def _on_sm_90():
    if target.architecture(DEVICE.index) != "sm_90":
        pytest.skip("needs sm_90")


@pytest.mark.parametrize("case", [*linear.on_hopper(), *experts.on_hopper()], ids=lambda case: case.name)
def test_large_matmuls(case):
    assert_passes(case, "hopper")


def test_a_quantized_cache_past_2_to_the_32_bytes():
    case = AttentionCase("paged", ((1, 900), (2, 333)), size=128, fp8="kv", spare_pages=2**20 + 2**18, poisoned=False)
    assert_passes(case, "hopper")


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: f"{variant['layout']}-{variant['size']}")
@settings(max_examples=30)
@given(data=st.data())
def test_random_batches(variant, data):
    draw, queries, edge = data.draw, st.sampled_from([1, 0, 2, 9, 64, 333, 700]), st.just(-1) | st.integers(0, 900)
    keys = st.integers(1, 2500)
    if variant["layout"] == "dense":
        queries = st.just(draw(queries))
    kv_heads = draw(st.sampled_from([4, 1, 3]))
    case = AttentionCase(
        lengths=tuple(draw(st.lists(st.tuples(queries, keys), min_size=1, max_size=6))),
        heads=kv_heads * draw(st.sampled_from([4, 1, 7])),
        kv_heads=kv_heads,
        causal=draw(st.booleans()),
        window=(draw(edge), draw(edge)),
        q_start=draw(st.integers(-100, 2000)) if "sinks" in variant else None,
        kv_start=draw(st.integers(0, 300)) if "sinks" in variant else None,
        num_splits=draw(st.none() | st.integers(1, 5)),
        lse=True,
        **variant,
    )
    assert_passes(case, "hopper")


@pytest.mark.parametrize("variant", VARIANTS[:11], ids=lambda variant: f"{variant['layout']}-{variant['size']}")
@pytest.mark.parametrize("scale", [0.4, 3.0])
def test_logits_that_outgrow_the_maximum_so_far(variant, scale):
    """A step keeps its row's maximum if it can. These pass it by a little, or by more than any type can hold."""
    assert_passes(
        AttentionCase(lengths=((333, 2500),), heads=4, kv_heads=1, scale=scale, lse=True, **variant), "hopper"
    )
