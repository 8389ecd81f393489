"""FlashAttention 2's conventions, against the float64 formula."""

import pytest
import torch
from support import ints, randn

import tilewave as tw
from tilewave import flash_attn as fa
from tilewave.ops.attention import reference
from tilewave.ops.case import nmse


def attend_each(q, k, v, **options):
    outs, lses = zip(*(reference.attend(*one, **options) for one in zip(q, k, v, strict=True)), strict=True)
    return torch.stack(outs), torch.stack(lses).mT


@pytest.mark.parametrize("size", [64, 59])
def test_dense(size):
    q, kv, slopes = randn(2, 9, 4, size), randn(2, 6, 2, 2, size, seed=1), randn(4, dtype=torch.float32).abs()
    out, lse, probabilities = fa.flash_attn_kvpacked_func(q, kv, 0.0, None, True, (3, -1), 5.0, slopes, False, True)
    want, want_lse = attend_each(q, *kv.unbind(2), causal=True, window=(3, 0), softcap=5.0, alibi_slopes=slopes)
    assert nmse(out, want) < 1e-6
    assert (lse.shape, probabilities.numel(), bool((lse[..., :3] == torch.inf).all())) == ((2, 4, 9), 0, True)
    assert nmse(lse[..., 3:], want_lse[..., 3:]) < 1e-10


def test_packed_forms_agree():
    qkv, offsets = randn(2, 8, 3, 4, 64), ints(0, 8, 16)
    want, want_lse = attend_each(*qkv.unbind(2), scale=0.3)
    assert nmse(fa.flash_attn_qkvpacked_func(qkv, softmax_scale=0.3), want) < 1e-6
    flat, want = qkv.flatten(0, 1), want.flatten(0, 1)
    out, lse, _ = fa.flash_attn_varlen_qkvpacked_func(flat, offsets, 8, softmax_scale=0.3, return_attn_probs=True)
    assert max(nmse(out, want), nmse(lse, torch.cat(list(want_lse), 1))) < 1e-6
    assert (
        nmse(fa.flash_attn_varlen_kvpacked_func(flat[:, 0], flat[:, 1:], offsets, offsets, 8, 8, 0, 0.3), want) < 1e-6
    )
    pages, table = qkv.flip(0).unbind(2)[1:], ints([1], [0])
    out = fa.flash_attn_varlen_func(flat[:, 0], *pages, offsets, offsets, 8, 8, softmax_scale=0.3, block_table=table)
    assert nmse(out, want) < 1e-6


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("size", [36, 64])
def test_rows_after_the_last_sequence_see_no_key(size, paged, monkeypatch):
    q, offsets = randn(12, 4, size), ints(0, 3, 8)
    k, table = (randn(2, 8, 2, size), ints([1], [0])) if paged else (randn(12, 2, size), None)
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *shape, **options: empty(*shape, **options).fill_(7))
    out, lse, _ = fa.flash_attn_varlen_func(q, k, k, offsets, offsets, 5, 5, return_attn_probs=True, block_table=table)
    assert (out.any(2).all(1).tolist(), bool(out[8:].any())) == ([True] * 8 + [False] * 4, False)
    assert (lse == torch.inf).tolist() == [[False] * 8 + [True] * 4] * 4


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("addressing", ["plain", "indices", "pages"])
def test_appending_to_a_cache(addressing, causal, interleaved):
    q, k, v = randn(2, 3, 4, 64), randn(2, 3, 2, 64, seed=1), randn(2, 3, 2, 64, seed=2)
    caches, lengths, pads = [randn(3, 32, 2, 64, seed=seed) for seed in (3, 4)], [14, 5], [0, 2]
    spec = tw.Rope(32, mode="normal" if interleaved else "neox")
    angles = (torch.arange(32.0)[:, None] * 10000 ** (-torch.arange(16) / 16)).to(q.device)
    positions = ints(*lengths)[:, None] + ints(0, 1, 2)
    rotated_q = tw.rope(q, positions if causal else positions[:, :1].expand(2, 3), spec)

    rows, wanted = [0, 1] if addressing == "plain" else [2, 0], [cache.clone() for cache in caches]
    for cache, new in zip(wanted, (tw.rope(k, positions, spec), v), strict=True):
        cache[ints(*rows)[:, None], positions] = new
    given = {"plain": {}, "indices": {"cache_batch_idx": ints(*rows)}, "pages": {"block_table": ints([4, 5], [0, 1])}}
    views = [cache.view(6, 16, 2, 64) if addressing == "pages" else cache for cache in caches]
    options = {"causal": causal, "rotary_interleaved": interleaved, "return_softmax_lse": True, **given[addressing]}
    out, lse = fa.flash_attn_with_kvcache(
        q, *views, k, v, angles.cos(), angles.sin(), ints(*lengths), cache_leftpad=ints(*pads), **options
    )
    assert nmse(caches[0], wanted[0]) < 1e-7
    assert torch.equal(caches[1], wanted[1])
    for b, row in enumerate(rows):
        seen = (cache[row, pads[b] : lengths[b] + 3] for cache in wanted)
        want, want_lse = reference.attend(rotated_q[b], *seen, causal=causal)
        assert max(nmse(out[b], want), nmse(lse[b], want_lse.T)) < 1e-6


def test_a_length_may_be_a_number_or_absent():
    q, k, v = randn(2, 1, 4, 64), randn(2, 20, 2, 64, seed=1), randn(2, 20, 2, 64, seed=2)
    for length in (7, None):
        want = attend_each(q, k[:, :length], v[:, :length])[0]
        assert nmse(fa.flash_attn_with_kvcache(q, k, v, cache_seqlens=length), want) < 1e-6


def test_a_full_cache_spoils_no_other_sequence():
    q, cache = randn(1, 2, 2, 64), randn(2, 4, 2, 64, seed=1)
    other = cache[1].clone()
    fa.flash_attn_with_kvcache(q, cache, cache.clone(), q, q, cache_seqlens=3)
    assert torch.equal(cache[0, 3], q[0, 0])
    assert torch.equal(cache[1], other)


X = randn(1, 2, 2, 64)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: fa.flash_attn_func(X, X, X, 0.1), "dropout_p"),
        (lambda: fa.flash_attn_qkvpacked_func(X[None]), "qkv has shape"),
        (lambda: fa.flash_attn_with_kvcache(X, X, X, X), "together"),
        (lambda: fa.flash_attn_with_kvcache(X, X, X, X, X), "cache_seqlens"),
        (lambda: fa.flash_attn_with_kvcache(X, X, X, cache_seqlens=ints(1, 1)), "a row for each"),
    ],
)
def test_bad_calls(call, words):
    with pytest.raises(tw.TilewaveError, match=words):
        call()
