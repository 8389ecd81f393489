"""Bad input, empty input, odd layouts, and values on the device that point anywhere."""

import pytest
import torch
from support import DEVICE, ints, randn, zeros

import tilewave as tw
from tilewave.ops.attention import reference
from tilewave.ops.case import nmse


def dense(**changes):
    return tw.attention(**{"q": zeros(2, 3, 4, 64), "k": zeros(2, 5, 2, 64), "v": zeros(2, 5, 2, 64)} | changes)


def paged(**changes):
    cache = zeros(4, 16, 2, 64)
    given = {"q": zeros(2, 4, 64), "k_cache": cache, "v_cache": cache, "block_table": ints(0, 1)[:, None]}
    return tw.paged_attention(**given | {"seq_lens": ints(5, 9)} | changes)


def rope(**changes):
    return tw.rope(**{"x": zeros(3, 2, 64), "positions": ints(0, 1, 2), "spec": tw.Rope(64)} | changes)


def write(**changes):
    tokens, cache = zeros(2, 2, 64), zeros(4, 16, 2, 64)
    return tw.write_kv(**{"k": tokens, "v": tokens, "k_cache": cache, "v_cache": cache, "slots": ints(0, 1)} | changes)


def spec(**changes):
    return tw.Rope(**{"dims": 64} | changes)


def merge(**changes):
    return tw.merge_attention(**{"outs": [zeros(2, 4, 8)], "lses": [zeros(2, 4).float()]} | changes)


BAD = [
    (dense, "q", zeros(3, 4, 64), ValueError),
    (dense, "q", zeros(2, 3, 3, 64), ValueError),
    (dense, "q", zeros(2, 3, 4, 64, dtype=torch.float64), TypeError),
    (dense, "q", [1.0], TypeError),
    (dense, "k", None, TypeError),
    (dense, "k", zeros(2, 5, 2, 32), ValueError),
    (dense, "k", zeros(2, 5, 2, 64, dtype=torch.bfloat16), TypeError),
    (dense, "k", zeros(2, 5, 2, 64).to("meta"), ValueError),
    (dense, "v", zeros(2, 6, 2, 64), ValueError),
    (dense, "v", zeros(2, 5, 2, 60), ValueError),
    (dense, "v", zeros(2, 5, 2, 584), ValueError),
    (dense, "mask", zeros(3, 4), ValueError),
    (dense, "mask", zeros(3, 5, dtype=torch.int32), TypeError),
    (dense, "seq_lens", zeros(2), TypeError),
    (dense, "seq_lens", [5, 5], TypeError),
    (dense, "kv_start", ints(1), ValueError),
    (dense, "sinks", zeros(2), ValueError),
    (dense, "alibi_slopes", zeros(3, 4), ValueError),
    (dense, "k_scale", zeros(4), ValueError),
    (paged, "tree_mask", zeros(3, 1, dtype=torch.bool), ValueError),
    (paged, "tree_mask", zeros(2, 1), TypeError),
    (write, "v_scale", zeros(3), ValueError),
    (dense, "v_scale", "1", TypeError),
    (dense, "scale", float("nan"), ValueError),
    (dense, "softcap", -1.0, ValueError),
    (dense, "window", 4, TypeError),
    (dense, "window", (-2, 0), ValueError),
    (dense, "window", {}, TypeError),
    (dense, "num_splits", 0, ValueError),
    (dense, "num_splits", 10**6, ValueError),
    (dense, "out", zeros(2, 3, 4, 32), ValueError),
    (dense, "out", zeros(64).expand(2, 3, 4, 64), ValueError),
    (dense, "backend", "cuda", ValueError),
    (paged, "block_table", ints(0, 1), ValueError),
    (paged, "v_cache", zeros(5, 16, 2, 64), ValueError),
    (paged, "cu_seqlens_q", ints(), ValueError),
    (paged, "max_q_len", 1.5, TypeError),
    (rope, "x", zeros(3, 2, 32), ValueError),
    (rope, "x", zeros(3, 64), ValueError),
    (rope, "positions", zeros(3), TypeError),
    (rope, "positions", ints(0), ValueError),
    (rope, "spec", 64, TypeError),
    (rope, "backend", "hopper", ValueError),
    (write, "slots", ints(0), ValueError),
    (write, "v_cache", None, ValueError),
    (write, "k_cache", zeros(4, 16, 2, 64, dtype=torch.int8), TypeError),
    (write, "k_scale", 0.0, ValueError),
    (spec, "dims", 63, ValueError),
    (spec, "mode", "gptj", ValueError),
    (spec, "base", 0, ValueError),
    (spec, "sections", (8, 8), ValueError),
    (spec, "freq_factors", [1.0], ValueError),
    (merge, "outs", [], TypeError),
    (merge, "lses", [zeros(2, 3).float()], ValueError),
]


@pytest.mark.parametrize(
    ("call", "name", "value", "kind"), BAD, ids=[f"{call.__name__}-{name}" for call, name, *_ in BAD]
)
def test_bad_input_names_the_argument(call, name, value, kind):
    with pytest.raises(tw.TilewaveError, match=rf"\b{name}\b") as raised:
        call(**{name: value})
    assert isinstance(raised.value, kind)


@pytest.mark.parametrize(
    ("call", "name", "value"),
    [
        (paged, "block_table", ints(0, 4)[:, None]),
        (paged, "seq_lens", ints(5, 17)),
        (paged, "cu_seqlens_q", ints(0, 2, 1)),
        (dense, "seq_lens", ints(-1, 5)),
        (write, "slots", ints(0, 64)),
        (write, "slots", ints(3, 3)),
    ],
)
def test_debug_mode_checks_values(call, name, value, monkeypatch):
    call(**{name: value})
    monkeypatch.setenv("TILEWAVE_DEBUG", "1")
    call()
    with pytest.raises(tw.TilewaveError, match=name):
        call(**{name: value})


def guarded(tensor, filler):
    """The same values in the middle of a larger allocation, and that allocation."""
    whole = torch.full((3, *tensor.shape), filler, dtype=tensor.dtype, device=DEVICE)
    return whole[1].copy_(tensor), whole


@pytest.mark.parametrize("seed", range(4))
def test_wild_indices_stay_inside_their_tensors(seed, backend):
    generator = torch.Generator().manual_seed(seed)
    choices = torch.tensor([-(2**40), -(2**31), -7, -1, 0, 1, 3, 20, 50, 51, 70, 2**31 - 1, 2**33])

    def wild(*shape):
        return choices[torch.randint(len(choices), shape, generator=generator)].to(DEVICE)

    (q, _), (cache, whole_cache) = guarded(randn(50, 4, 64), torch.nan), guarded(randn(4, 16, 2, 64), torch.nan)
    out, whole_out = guarded(zeros(50, 4, 64), 7)
    options = {"q_start": wild(5), "kv_start": wild(5), "out": out, "backend": backend}
    tw.paged_attention(q, cache, cache, wild(5, 3), wild(5), wild(6), **options)
    assert out.isfinite().all()
    tw.varlen_attention(q, cache.flatten(0, 1), cache.flatten(0, 1), wild(6), wild(6), **options)
    tw.write_kv(q[:, :2], None, cache, None, wild(50), backend=backend)
    assert out.isfinite().all()
    assert (whole_out[::2] == 7).all()
    assert whole_cache[::2].isnan().all()


def test_empty_calls(backend):
    assert dense(q=zeros(0, 3, 4, 64), k=zeros(0, 5, 2, 64), v=zeros(0, 5, 2, 64), backend=backend).shape == (
        0,
        3,
        4,
        64,
    )
    assert dense(q=zeros(2, 0, 4, 64), backend=backend).shape == (2, 0, 4, 64)
    out, lse = dense(k=zeros(2, 0, 2, 64), v=zeros(2, 0, 2, 64), return_lse=True, backend=backend)
    assert not out.any()
    assert (lse == -torch.inf).all()
    assert not paged(k_cache=zeros(0, 16, 2, 64), v_cache=zeros(0, 16, 2, 64), backend=backend).any()
    nobody = {"block_table": ints().view(0, 1), "seq_lens": ints(), "cu_seqlens_q": ints(0)}
    assert paged(q=zeros(0, 4, 64), **nobody, backend=backend).shape == (0, 4, 64)
    assert rope(x=zeros(0, 2, 64), positions=ints(), backend=backend).shape == (0, 2, 64)
    assert merge(outs=[zeros(0, 4, 8)], lses=[zeros(0, 4).float()], backend=backend)[0].shape == (0, 4, 8)
    cache = zeros(4, 16, 2, 64) + 1
    write(k_cache=cache, k=zeros(0, 2, 64), v=zeros(0, 2, 64), slots=ints(), backend=backend)
    write(k_cache=cache, slots=ints(-1, -1), backend=backend)
    assert (cache == 1).all()


def test_any_strides(backend):
    q = randn(1, 40, 4, 129)[..., 1::2]
    k, v = randn(1, 64, 2, 50, seed=1).permute(0, 3, 2, 1), randn(1, 50, 1, 67, seed=2)[..., 3:].expand(1, 50, 2, 64)
    out = zeros(1, 4, 64, 40).permute(0, 3, 1, 2)
    assert tw.attention(q, k, v, causal=True, out=out, backend=backend) is out
    assert nmse(out[0], reference.attend(q[0], k[0], v[0], causal=True)[0]) < 1e-6


@pytest.mark.parametrize("hint", [None, 0, 1, 40, 10**6])
def test_any_max_q_len_gives_the_right_result(hint, backend):
    q, k, offsets = randn(80, 4, 64), randn(80, 2, 64, seed=1), ints(0, 79, 80)
    out = tw.varlen_attention(q, k, k, offsets, offsets, max_q_len=hint, backend=backend)
    assert nmse(out, torch.cat([reference.attend(q[s], k[s], k[s])[0] for s in (slice(79), slice(79, 80))])) < 1e-6


def test_inverse_rope_undoes_the_rotation_and_the_gain(backend):
    x, positions = randn(2, 3, 2, 64, dtype=torch.float32), ints(5, 900, 77777, -4, 0, 3).view(2, 3)
    yarn = tw.Rope(48, freq_scale=0.25, ext_factor=1.0, attn_factor=1.2, original_context=512)
    turned = tw.rope(x, positions, yarn, backend=backend)
    assert nmse(tw.rope(turned, positions, yarn, inverse=True, backend=backend), x) < 1e-12 < nmse(turned, x)


def test_gradients_are_accepted_and_backward_raises(backend):
    q = randn(2, 3, 4, 64).requires_grad_()
    for out in (dense(q=q, backend=backend), rope(x=q, backend=backend)):
        with pytest.raises(tw.TilewaveError, match="backward"):
            out.sum().backward()
    with torch.no_grad():
        assert not dense(q=q, backend=backend).requires_grad
