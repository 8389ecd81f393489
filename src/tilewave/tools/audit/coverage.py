"""The calls whose launches the audit compiles. They are built on the meta device, so their size costs nothing."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from tilewave.formats.table import FORMATS
from tilewave.ops.attention.cases import AttentionCase
from tilewave.ops.cache.cases import WriteCase
from tilewave.ops.case import Case
from tilewave.ops.linear.cases import LinearCase
from tilewave.ops.merge.cases import MergeCase
from tilewave.ops.recurrent.cases import RecurrenceCase
from tilewave.ops.recurrent.problem import RULES
from tilewave.ops.rope import Rope
from tilewave.ops.rope.cases import RopeCase
from tilewave.runtime.buffer import type_name

_HUGE_PAGES = 2**18  # puts any of these caches past 2 GiB, where AMD needs 64-bit addresses and so another binary
_HEADS = ((64, 64), (96, 96), (128, 128), (192, 128), (256, 256), (320, 256), (512, 512), (576, 512))
_CACHES = {64: ("q5_1",), 128: ("q8_0", "q4_0", "q5_1"), 256: ("q8_0", "q5_1"), 576: ("q8_0",)}  # q5_1 takes most work


def cases() -> Iterator[tuple[str, Case]]:
    """Each with a name that stays the same between releases, since baselines hold it."""
    for size, value_size in _HEADS:
        head = f"d{size}" if size == value_size else f"d{size}/{value_size}"
        shape = AttentionCase("paged", ((512, 2048), (1, 2048)), 32, 8, size, value_size, latent=size == 576)
        dense = replace(shape, layout="dense", lengths=((512, 2048),), dtype=torch.bfloat16, latent=False)
        yield f"{head} float16 paged", shape
        yield f"{head} bfloat16 paged over 2 GiB", replace(shape, dtype=torch.bfloat16, spare_pages=_HUGE_PAGES)
        if size in (64, 128, 256, 576):
            yield f"{head} bfloat16 dense", dense
        if size in (64, 128, 256):
            options = {"softcap": 30.0, "sinks": True, "lse": True, "kv_start": 0}
            yield f"{head} float16 varlen softcap sinks", replace(shape, layout="varlen", **options)  # type: ignore[arg-type]
        if size in (64, 128, 256, 576):
            yield f"{head} bfloat16 dense mask alibi", replace(dense, mask="boolean", alibi=True)
            yield f"{head} bfloat16 paged fp8", replace(shape, dtype=torch.bfloat16, fp8="kv", scales="tensors")
        for format in _CACHES.get(size, ()):
            yield f"{head} bfloat16 paged {format}", replace(shape, dtype=torch.bfloat16, formats=(format, format))
        if size in (64, 128):
            yield f"{head} float16 paged q4_1", replace(shape, formats=("q4_1", "q4_1"))
        if size in (128, 576):
            yield f"{head} float32 paged", replace(shape, dtype=torch.float32)
    for spec in (Rope(128), Rope(64, mode="normal"), Rope(128, mode="imrope", sections=(24, 20, 20))):
        yield f"d128 bfloat16 {spec.mode}", RopeCase((512, 32, 128), spec, torch.bfloat16)
    yield "d128 float16", WriteCase(size=128)
    yield "d128 bfloat16 neox over 2 GiB", WriteCase(Rope(128), torch.bfloat16, size=128, pages=4 * _HUGE_PAGES)
    yield "d576 float16 normal fp8", WriteCase(Rope(64, mode="normal"), fp8=True, latent=True, size=576)
    for format in ("q8_0", "q4_0", "q5_1"):
        yield f"d128 bfloat16 neox {format}", WriteCase(Rope(128), torch.bfloat16, format=format, size=128)
    for format in (format.name for format in FORMATS.values() if format.fused):
        for rows in (1, 32, 512):
            yield f"{format} bfloat16", LinearCase(format, rows, 4096, 4096, torch.bfloat16)
    yield "q4_K bfloat16 norm", LinearCase("q4_K", 1, 4096, 4096, torch.bfloat16, "norm")
    yield "q6_K float16 gated", LinearCase("q6_K", 1, 4096, 4096, torch.float16, "gated")
    yield "q6_K float32", LinearCase("q6_K", 32, 4096, 4096, torch.float32)
    yield "d128 float16 sinks", MergeCase((1, 1), sinks=True)
    for rule in RULES:
        for size, dtype in ((64, torch.float16), (128, torch.bfloat16), (128, torch.float32), (256, torch.bfloat16)):
            yield f"d{size} {type_name(dtype)}", RecurrenceCase(rule, (64, 16, 32, size), dtype)
