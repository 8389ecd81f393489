"""Inputs that have broken other attention and RoPE libraries, each with its exact answer."""

import math

import pytest
import torch
from support import DEVICE, assert_passes, ints, randn, zeros

import tilewave as tw
from tilewave.ops.attention.cases import AttentionCase
from tilewave.ops.experts import project_experts
from tilewave.ops.experts.problem import GROUPING
from tilewave.ops.linear.cases import LinearCase

FP8 = torch.float8_e4m3fn


def filled(*values, size=64):
    """[1, tokens, 1, size], with every channel of token j holding values[j]."""
    return torch.tensor(values, dtype=torch.float16, device=DEVICE).view(1, -1, 1, 1).repeat(1, 1, 1, size)


def assert_rows(out, *values):
    torch.testing.assert_close(out, filled(*values, size=out.shape[-1]).view_as(out), rtol=1e-3, atol=0)


def assert_lse(lse, value):
    torch.testing.assert_close(lse, torch.full_like(lse, value), rtol=1e-4, atol=0)


@pytest.mark.parametrize("queries", [1, 64])
def test_sums_do_not_overflow_16_bits(queries, backend):
    q, k, v = zeros(1, queries, 1, 128), zeros(1, 4096, 1, 128), zeros(1, 4096, 1, 128) + 60000
    assert_rows(tw.attention(q, k, v, backend=backend), *[60000] * queries)
    out, lse = tw.attention(q, k, v, return_lse=True, backend=backend)
    assert_rows(out, *[60000] * queries)
    assert_lse(lse, 8.317766)


def test_softcap_does_not_overflow(backend):
    q, k = zeros(1, 1, 1, 64), zeros(1, 3, 1, 64)
    q[..., 0], k[0, :, 0, 0] = 100, ints(50, 100, -100)
    out, lse = tw.attention(q, k, filled(1, 3, 100), scale=1, softcap=50, return_lse=True, backend=backend)
    assert_rows(out, 2)
    assert_lse(lse, 50.693147)


def test_the_mask_comes_after_the_cap(backend):
    q = zeros(1, 2, 1, 64)
    assert_rows(tw.attention(q, q, filled(1, 100), softcap=1, causal=True, backend=backend), 1, 50.5)


def test_a_tree_hides_other_branches_and_no_earlier_key(backend):
    """After two cached tokens come a root, its two children, and a child of the first."""
    tree = ints(1, 0, 0, 0, 1, 1, 0, 0, 1, 0, 1, 0, 1, 1, 0, 1).bool().view(4, 4)
    v = filled(2, 4, 6, 8, 16, 30, *[math.nan] * 10)
    q, paged = zeros(4, 1, 64), (v * 0, v, ints(0)[None], ints(6))
    assert_rows(tw.paged_attention(q, *paged, ints(0, 4), tree_mask=tree, backend=backend), 4, 5, 7, 10)
    packed = q, v[0, :6] * 0, v[0, :6], ints(0, 4), ints(0, 6)
    assert_rows(tw.varlen_attention(*packed, tree_mask=tree, backend=backend), 4, 5, 7, 10)
    assert_rows(tw.paged_attention(q[:1], *paged, tree_mask=~tree[:1, :1], backend=backend), 7.2)


def test_masked_rows_and_tiles(backend):
    mask, v = zeros(2, 256, dtype=torch.bool), filled(*range(256))
    mask[1, 254:] = True
    out, lse = tw.attention(zeros(1, 2, 1, 64), v, v, mask=mask, return_lse=True, backend=backend)
    assert_rows(out, 0, 254.5)
    assert lse[0, :, 0].tolist() == [-math.inf, pytest.approx(math.log(2))]


def test_the_most_negative_bias_is_still_a_bias(backend):
    mask, v = zeros(1, 4, dtype=torch.float32) + torch.finfo(torch.float32).min, filled(0, 1, 2, 3)
    assert_rows(tw.attention(zeros(1, 1, 1, 64), v, v, mask=mask, backend=backend), 1.5)


@pytest.mark.parametrize("heads", [1, 40])
def test_stale_cache(heads, backend):
    cache = zeros(10, 16, 1, 64) + math.nan
    cache.view(-1, 1, 64)[92:100] = filled(*range(92, 100))[0]
    table = ints(*range(7))[None]
    out = tw.paged_attention(zeros(1, heads, 64), cache, cache, table, ints(100), window=(7, 0), backend=backend)
    assert_rows(out, *[95.5] * heads)


def test_empty_partial_results(backend):
    empty, nothing = zeros(1, 1, 64), zeros(1, 1, dtype=torch.float32) - math.inf
    out, lse = tw.merge_attention([empty, empty], [nothing, nothing], backend=backend)
    assert_rows(out, 0)
    assert lse.item() == -math.inf
    out, lse = tw.merge_attention([out + math.nan, empty + 3], [lse, torch.full_like(lse, 0.5)], backend=backend)
    assert_rows(out, 3)
    assert_lse(lse, 0.5)
    assert_rows(tw.attention(filled(0), filled(0), filled(7), num_splits=16, backend=backend), 7)


@pytest.mark.parametrize("queries", [1, 16])
def test_offsets_past_32_bits(queries, backend):
    pool = torch.empty(131080, 16, 8, 128, dtype=torch.float16, device=DEVICE)
    tokens = zeros(16, 8, 128) + 2
    tw.write_kv(tokens, None, pool, None, 131075 * 16 + ints(*range(16)), backend=backend)
    assert torch.equal(pool[131075], tokens)
    out = tw.paged_attention(
        zeros(queries, 32, 128), pool, pool, ints(131075)[None], ints(16), ints(0, queries), backend=backend
    )
    assert_rows(out, *[2] * queries * 32)
    dense = pool[::131075]
    dense[0] = 1
    assert_rows(
        tw.attention(zeros(2, queries, 32, 128), dense, dense, backend=backend),
        *[1] * queries * 32,
        *[2] * queries * 32,
    )
    assert torch.equal(tw.rope(dense, ints(*[0] * 16), tw.Rope(128), backend=backend), dense)


def test_causal_lines_up_the_last_query_with_the_last_key(backend):
    v = filled(0, 1, 2, 3, 4)
    assert_rows(tw.attention(zeros(1, 2, 1, 64), v, v, causal=True, backend=backend), 1.5, 2)
    v = filled(1, 2)
    assert_rows(tw.attention(zeros(1, 5, 1, 64), v, v, causal=True, backend=backend), 0, 0, 0, 1, 1.5)


def test_a_window_of_four_keys(backend):
    v = filled(*range(10))
    assert_rows(tw.attention(zeros(1, 1, 1, 64), v, v, window=(3, 0), backend=backend), 7.5)


@pytest.mark.parametrize("queries", [1, 300])
def test_batch_neighbours_change_no_bit(queries, backend):
    lengths = [(1 + 20 * (b % 8 == 0), 30 + 9 * b) for b in range(31)]
    lengths.insert(5, (queries, 2000))
    q_lens, k_lens = (ints(0, *column) for column in zip(*lengths, strict=True))
    cu_q = q_lens.cumsum(0)
    q, k, v = (
        randn(*shape, dtype=torch.bfloat16, seed=n)
        for n, shape in enumerate([(int(cu_q[-1]), 8, 128), *[(200, 16, 2, 128)] * 2])
    )
    table = torch.randint(200, (32, 125), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    options, own = {"batch_invariant": True, "backend": backend}, slice(int(cu_q[5]), int(cu_q[6]))
    among = tw.paged_attention(q, k, v, table, k_lens[1:], cu_q, max_q_len=1, **options)
    alone = tw.paged_attention(q[own], k, v, table[5:6], k_lens[6:7], cu_q[5:7] - cu_q[5], **options)
    assert torch.equal(among[own], alone)


@pytest.mark.parametrize("second", [20, 1500])
def test_one_sequence_with_most_of_the_keys(second, backend):
    assert_passes(AttentionCase("paged", ((1, 7), (1, 4000), (1, second)), heads=2, kv_heads=1), backend)


@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize("ratio", [1, 3, 5, 6, 7, 12, 16, 20, 71])
def test_odd_gqa_ratios(ratio, queries, backend):
    v = zeros(1, 33, 2, 64) + ints(1, 2)[:, None]
    out = tw.attention(zeros(1, queries, 2 * ratio, 64), v, v, backend=backend)
    assert_rows(out, *[head // ratio + 1 for head in range(2 * ratio)] * queries)


@pytest.mark.parametrize(("size", "value_size"), [(320, 256), (512, 512), (576, 512)])
def test_the_last_channel_counts(size, value_size, backend):
    q, k = zeros(1, 1, 20, size), zeros(1, 2, 1, size)
    q[..., -1], k[0, 1, 0, -1] = 1, 2
    out, lse = tw.attention(q, k, filled(0, 1, size=value_size), scale=1, return_lse=True, backend=backend)
    assert_rows(out, *[0.880797] * 20)
    assert_lse(lse, 2.126928)


@pytest.mark.parametrize("size", [1, 3, 16, 48, 1056])
def test_odd_page_sizes(size, backend):
    table = torch.randperm(-(-1100 // size), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    cache = zeros(len(table), size, 1, 64)
    cache[table] = filled(*range(len(table) * size)).view_as(cache)
    assert_rows(tw.paged_attention(zeros(1, 1, 64), cache, cache, table[None], ints(1100), backend=backend), 549.5)


def turned(spec, position, backend):
    x = zeros(1, 1, spec.dims, dtype=torch.float32)
    x[..., : spec.dims // 2] = 1
    return tw.rope(x, ints(position), spec, backend=backend).view(2, -1).T.tolist()


def test_angles_keep_their_precision(backend):
    assert turned(tw.Rope(128), 257, backend)[0] == pytest.approx([0.819306, -0.573357], abs=1e-5)
    assert turned(tw.Rope(128), 131071, backend)[1] == pytest.approx([-0.978271, -0.207331], abs=1e-5)
    for pair, got in enumerate(turned(tw.Rope(128), 1_000_000, backend)):
        angle = 1_000_000 * 10000 ** (-pair / 64)
        assert got == pytest.approx([math.cos(angle), math.sin(angle)], abs=1e-6)


def test_unrounded_yarn_range(backend):
    scaling = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False}
    spec = tw.Rope.from_config({"head_dim": 64, "rope_theta": 150000, "rope_scaling": scaling})
    assert turned(spec, 4000, backend)[16] == pytest.approx([-0.339849, 1.302982], abs=1e-5)


def test_fp8_is_e4m3fn(backend):
    codes = [code for code in range(256) if code & 0x7F != 0x7F]
    v = ints(*codes, dtype=torch.uint8).view(-1, 1, 1, 1).repeat(1, 1, 1, 64).view(FP8)
    q = zeros(len(codes), 1, 1, 64)
    out = tw.attention(q, q, v, backend=backend)
    assert out[[0x38, 0x40, 0x7E], 0, 0, 0].tolist() == [1, 2, 448]
    assert torch.equal(out, v.half())


def test_every_half_rounds_to_the_nearest_fp8_and_saturates(backend):
    values = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(torch.float16).nan_to_num(1000).view(32, 2, 1024)
    cache = zeros(32, 1, 2, 1024, dtype=torch.uint8)
    tw.write_kv(values, None, cache.view(FP8), None, ints(*range(32)), backend=backend)
    assert torch.equal(cache[:, 0], values.float().clamp(-448, 448).to(FP8).view(torch.uint8))
    assert set(cache.view(FP8)[:, 0].float()[values == 1000].tolist()) == {448}


@pytest.mark.parametrize("fused", ["", "gated"])
def test_one_row_with_more_outputs_than_a_program_holds_at_once(fused, backend):
    outputs, inputs = (22024, 4096) if DEVICE.type == "cuda" else (4232, 32)
    assert_passes(LinearCase("q8_0", 1, outputs, inputs, fused=fused), backend)


def test_experts_are_grouped_again_if_the_earlier_tiles_do_not_suit_the_kernel():
    x, weight = randn(40, 64), randn(3, 8, 64)
    experts = ints(*(token % 3 for token in range(40)))[:, None]
    of_hopper = dict(zip(GROUPING, (ints(-1).repeat(4, 96), ints(-1).repeat(4)), strict=True))
    out = project_experts(x, weight, experts, grouping=of_hopper, backend="triton")
    want = torch.einsum("tk,tank->tan", x.double(), weight[experts].double())
    torch.testing.assert_close(out, want.to(out.dtype), rtol=2e-3, atol=1e-3)
