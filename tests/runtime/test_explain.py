"""`explain`, in a process of its own where the interpreter would change its answer."""

import pytest
import torch
from support import DEVICE, python, randn

import tilewave as tw
from tilewave.target import TARGETS

pytest.importorskip("triton")


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("target", TARGETS)
def test_an_absent_gpu(target):
    q, k = meta(1, 4096, 32, 128), meta(1, 4096, 8, 128)
    report = tw.explain(tw.attention, q, k, k, mask=meta(4096, 4096), target=target)
    assert (report.backend, list(report.declined)) == ("triton", ["hopper"])
    assert [launch.name for launch in report.launches] == ["prefill"]
    assert f"triton back end for {target}" in str(report)
    assert " keys, " in str(report)


def test_one_long_sequence_is_split():
    q, k = meta(1, 1, 32, 128), meta(1, 65536, 8, 128)
    decode, combine = tw.explain(tw.attention, q, k, k, target="gfx1151").launches
    assert (decode.name, combine.name) == ("decode", "combine_decode")
    assert decode.grid[0] >= TARGETS["gfx1151"].processors


def test_a_mixed_batch_can_split_its_prefill_in_little_scratch():
    q, k, table = meta(8192, 32, 128), meta(9000, 16, 8, 128), meta(9, 8192, dtype=torch.int32)
    lengths, offsets = meta(9, dtype=torch.int32), meta(10, dtype=torch.int32)
    report = tw.explain(tw.paged_attention, q, k, k, table, lengths, offsets, target="sm_90", backend="triton")
    assert report.launches[-1].name == "combine_decode_and_prefill"
    assert sum(spec.numel * spec.dtype.itemsize for spec in report.plan.scratch) < q.nbytes / 2


def test_hopper_is_chosen_or_says_why_not():
    code = """
import torch, tilewave as tw
q = torch.empty(1, 512, 8, 128, dtype=torch.bfloat16, device="meta")
for x, target in ((q, "sm_90"), (q.float(), "sm_90"), (q, "sm_80")):
    report = tw.explain(tw.attention, x, x, x, target=target)
    print(report.backend, *report.declined.values())"""
    assert python("-c", code).stdout.splitlines() == [
        "hopper",
        "triton it takes float16 and bfloat16 only",
        "triton it needs sm_90, and this is sm_80",
    ]


def test_nothing_runs():
    x = randn(3, 2, 64)
    before = x.clone()
    report = tw.explain(tw.rope, x, torch.arange(3, device=DEVICE), tw.Rope(64), out=x)
    assert report.backend == ("triton" if x.is_cuda else "cpu")
    assert torch.equal(x, before)


def test_bad_questions():
    with pytest.raises(tw.TilewaveError, match="gfx1151"):
        tw.explain(tw.attention, *[meta(1, 1, 1, 64)] * 3, target="voodoo")
    with pytest.raises(TypeError, match="function"):
        tw.explain(print)
