"""The calls whose launches the audit compiles. They are built on the meta device, so their size costs nothing."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Literal

import torch

from tilewave.formats.table import FORMATS
from tilewave.ops.advance.cases import AdvanceCase
from tilewave.ops.assign.cases import AssignCase
from tilewave.ops.attention.cases import AttentionCase
from tilewave.ops.cache.cases import LayerWriteCase, WriteCase
from tilewave.ops.case import Case
from tilewave.ops.convolve.cases import ConvolutionCase
from tilewave.ops.embed.cases import EmbedCase
from tilewave.ops.experts.cases import ExpertCase
from tilewave.ops.fetch.cases import FetchCase
from tilewave.ops.linear.cases import LinearCase
from tilewave.ops.merge.cases import MergeCase
from tilewave.ops.norm.cases import NormCase
from tilewave.ops.prepare.cases import NewTokens, PrepareCase
from tilewave.ops.recurrent.cases import RecurrenceCase
from tilewave.ops.recurrent.problem import DELTA, MAMBA2, RULES
from tilewave.ops.rope import Rope
from tilewave.ops.rope.cases import RopeCase
from tilewave.ops.route import Routing
from tilewave.ops.route.cases import RouteCase
from tilewave.ops.sample.cases import SampleCase
from tilewave.ops.sinkhorn.cases import SinkhornCase
from tilewave.ops.sparse.cases import SparseCase
from tilewave.ops.streams.cases import StreamsCase
from tilewave.ops.top_keys.cases import TopKeysCase
from tilewave.runtime.tensor_spec import type_name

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
            yield f"{head} bfloat16 paged tree", replace(shape, dtype=torch.bfloat16, tree=64)
            yield f"{head} bfloat16 dense mask alibi", replace(dense, mask="boolean", alibi=True)
            yield f"{head} bfloat16 paged fp8", replace(shape, dtype=torch.bfloat16, fp8="kv", scales="tensors")
        for format in _CACHES.get(size, ()):
            yield f"{head} bfloat16 paged {format}", replace(shape, dtype=torch.bfloat16, formats=(format, format))
        if size in (64, 128):
            yield f"{head} float16 paged q4_1", replace(shape, formats=("q4_1", "q4_1"))
        if size == 128:
            yield f"{head} float16 paged fp8 tree", replace(shape, fp8="kv", scales="heads", tree=64)
            for format in ("q8_0", "q5_1"):
                yield f"{head} float16 paged {format}", replace(shape, formats=(format, format))
        if size in (128, 576):
            yield f"{head} float32 paged", replace(shape, dtype=torch.float32)
    for spec in (Rope(128), Rope(64, mode="normal"), Rope(128, mode="imrope", sections=(24, 20, 20))):
        yield f"d128 bfloat16 {spec.mode}", RopeCase((512, 32, 128), spec, torch.bfloat16)
    yield "d128 float16", WriteCase(size=128)
    yield "d128 bfloat16 neox over 2 GiB", WriteCase(Rope(128), torch.bfloat16, size=128, pages=4 * _HUGE_PAGES)
    yield "d512 bfloat16 normed", LayerWriteCase(Rope(512), torch.bfloat16)
    for format in ("", "q8_0"):
        latent = LayerWriteCase(Rope(64, mode="normal"), torch.bfloat16, latent=512, format=format)
        yield f"d576 bfloat16 latent {format}".strip(), latent
    yield "d576 float16 normal fp8", WriteCase(Rope(64, mode="normal"), fp8=True, latent=True, size=576)
    for format in ("q8_0", "q4_0", "q5_1"):
        yield f"d128 bfloat16 neox {format}", WriteCase(Rope(128), torch.bfloat16, format=format, size=128)
    for format in (format.name for format in FORMATS.values() if format.fused or format.name in ("f8_e4m3", "f16")):
        for rows in (1, 4, 32, 512):
            yield f"{format} bfloat16", LinearCase(format, rows, 4096, 4096, torch.bfloat16)
        yield f"{format} bfloat16 few rows", LinearCase(format, 4, 4096, 4096, torch.bfloat16, "gated", rounds="auto")
    for rows, inputs in ((2, 4096), (4, 4096), (4, 5120), (4, 14336)):
        case = LinearCase("q4_K", rows, 4096, inputs, fused="norm", second="q6_K", rounds="auto")
        yield f"q4_K q6_K float16 few rows {rows} x {inputs}", case
    yield "q6_K float16 few rows 4 x 17408", LinearCase("q6_K", 4, 4096, 17408, rounds="auto")
    for rows in (1, 4, 16, 64, 128):  # as Q, K and V are in Q4_K_M
        yield f"q4_K q6_K float16 norm {rows} rows", LinearCase("q4_K", rows, 4096, 4096, fused="norm", second="q6_K")
    for rows in (1, 512):
        yield f"q4_K float16 {rows} rows", LinearCase("q4_K", rows, 4096, 2048)
    for format in ("q4_K", "q6_K", "q8_0", "q5_0", "mxfp4", "q2_K", "f8_row", "f8_block"):
        yield f"{format} float16 8-bit", LinearCase(format, 512, 4096, 4096, fused="norm", rounds=True)
    for format, rows in product(("q6_K", "f8_row"), (160, 192, 224, 288, 2048)):
        yield (
            f"{format} bfloat16 {rows} rows",
            LinearCase(format, rows, 28672, 4096, torch.bfloat16, rounds=format == "f8_row"),
        )
    for format, inputs in product(("q4_K", "q6_K", "q8_0"), (4096, 5120, 14336, 17408)):
        yield (
            f"{format} float16 8-bit {inputs} inputs",
            LinearCase(format, 4096, 4096, inputs, fused="norm", rounds=True),
        )
    for format, outputs in product(("f8_row", "f8_block"), (4096, 28672)):
        yield (
            f"{format} bfloat16 8-bit {outputs} outputs",
            LinearCase(format, 64, outputs, 4096, torch.bfloat16, rounds=True),
        )
    yield "q8_0 float16 64 rows", LinearCase("q8_0", 64, 4096, 4096)
    for format, inputs in product(("q4_K", "q6_K", "q8_0", "iq3_s"), (5120, 6144, 17408)):
        fused: Literal["", "gated"] = "gated" if inputs < 8192 else ""
        yield f"{format} float16 {inputs} inputs", LinearCase(format, 1, 4096, inputs, fused=fused)
    for format, dtype in product(("q4_K", "q6_K", "iq4_xs"), (torch.float16, torch.bfloat16)):
        yield f"{format} {type_name(dtype)} 16 rows", LinearCase(format, 16, 28672, 4096, dtype)
        for outputs in (6144, 28672):
            gated = LinearCase(format, 16, outputs, 4096, dtype, "gated")
            yield f"{format} {type_name(dtype)} 16 rows x {outputs} gated", gated
    yield "iq3_s float16 4 rows", LinearCase("iq3_s", 4, 4096, 4096)  # the costliest to decode
    yield "q4_K bfloat16 norm", LinearCase("q4_K", 1, 4096, 4096, torch.bfloat16, "norm")
    yield "q6_K float16 gated", LinearCase("q6_K", 1, 4096, 4096, torch.float16, "gated")
    yield "q6_K float16 14336 inputs", LinearCase("q6_K", 1, 4096, 14336)
    yield "q6_K float32", LinearCase("q6_K", 32, 4096, 4096, torch.float32)
    yield "q6_K float16", EmbedCase("q6_K", 4096)
    yield "151936 tokens", SampleCase(151936)
    yield "a step", PrepareCase((NewTokens(100, 4),))
    yield "a step", AdvanceCase()
    yield from ((f"{count} experts", AssignCase("", ((0, 1),), 1.0, 2, {}, count)) for count in (128, 512))
    yield "vectors", FetchCase((1024,), 16)
    yield "d128 float16 sinks", MergeCase((1, 1), sinks=True)
    sparse = SparseCase(1, 2051, 2**17, 24, 2, 256, dtype=torch.bfloat16)
    yield from ((f"d256 bfloat16 {format}".strip(), replace(sparse, format=format)) for format in ("", "q8_0", "q4_0"))
    yield "d256 bfloat16 512 queries", replace(sparse, queries=512)
    yield "d128 float16", replace(sparse, size=128, dtype=torch.float16)
    yield "d576/512 bfloat16", replace(sparse, heads=64, kv_heads=1, size=576, latent=512)
    for queries in (1, 512):
        yield f"d128 bfloat16 {queries} queries", TopKeysCase(((queries, 2**17),), 512, 4, 4, 128, torch.bfloat16)
    for down, up in (("q4_K", "q5_0"), ("q6_K", "q8_0"), ("q4_0", "q4_0"), ("", "")):
        yield f"{down or 'bfloat16'} streams", StreamsCase(((down, 324),), up, 320, size=2560, tokens=1)
    yield "d128 bfloat16 weighted", TopKeysCase(((512, 2**17),), 512, 1, 64, 128, torch.bfloat16, is_weighted=True)
    yield "4 streams", SinkhornCase(4, 20)
    for rule in RULES:
        for size, dtype in ((64, torch.float16), (128, torch.bfloat16), (128, torch.float32), (256, torch.bfloat16)):
            yield f"d{size} {type_name(dtype)}", RecurrenceCase(rule, (64, 16, 32, size), dtype)
    delta = RecurrenceCase(DELTA, (64, 1, 16, 128), torch.bfloat16, slots=tuple(range(64)), values=(32, 128))
    yield "d128 bfloat16 slots", delta
    yield "d128 float16 packed", replace(delta, dtype=torch.float16, lengths=(8,) * 64)
    yield "d128 bfloat16 drafts", replace(delta, lengths=(4,) * 64, kept=(2,) * 64)
    mamba = RecurrenceCase(MAMBA2, (64, 1, 8, 128), torch.bfloat16, slots=tuple(range(64)), values=(64, 64))
    yield "d128/64 bfloat16 slots", mamba
    yield "d128/64 bfloat16 packed", replace(mamba, lengths=(8,) * 64)
    yield "bfloat16 10 taps", ConvolutionCase((512, 1), 10240, 10, head_size=0, dtype=torch.bfloat16)
    yield "bfloat16 bias", ConvolutionCase((512, 1), 6144, head_size=0, dtype=torch.bfloat16, biased=True)
    yield "d512 bfloat16 gate first", NormCase((4, 8, 512), ("weight", "gate"), torch.bfloat16, gates_first=True)
    yield "d128 float16 decode", ConvolutionCase((1, 1), 8192, head_size=128)
    yield "d128 bfloat16 packed", ConvolutionCase((512, 1), 8192, head_size=128, dtype=torch.bfloat16)
    yield "2816 bfloat16", NormCase((4, 2816), ("weight", "residual", "scale"), torch.bfloat16)
    yield "d128 float16 gate", NormCase((4, 32, 128), ("weight", "gate"))
    yield from _expert_cases()


def _expert_cases() -> Iterator[tuple[str, Case]]:
    base = ExpertCase("q4_K", 1, 128, 8, 1536, 2048, torch.bfloat16, bias=False, gate="silu")
    for format in (format.name for format in FORMATS.values() if format.fused or format.name in ("f8_e4m3", "f16")):
        for tokens in (1, 512):
            yield f"{format} bfloat16", replace(base, format=format, tokens=tokens)
    for tokens in (1, 64, 512, 2048):
        down = replace(base, tokens=tokens, outputs=2048, inputs=768, gate=None, own_inputs=True, mixed=True)
        yield f"q4_K float16 {tokens} tokens", replace(base, tokens=tokens, dtype=torch.float16)
        yield f"q6_K float16 mixed {tokens} tokens", replace(down, format="q6_K", dtype=torch.float16)
        yield (
            f"mxfp4 bfloat16 clamped {tokens} tokens",
            replace(base, format="mxfp4", tokens=tokens, outputs=5760, inputs=2880, bias=True, gate="clamped"),
        )
    yield "q6_K float32", replace(base, format="q6_K", dtype=torch.float32)
    yield "q4_K float16 8-bit", replace(base, tokens=2048, dtype=torch.float16, rounds=True)
    for format, tokens in product(("q4_K", "q6_K", "iq3_s"), (1024, 1792, 2560)):
        yield f"{format} bfloat16 {tokens} tokens", replace(base, format=format, tokens=tokens)
    yield "mxfp4 bfloat16 8192 tokens", replace(base, format="mxfp4", tokens=8192)
    yield "256 experts 1 token", RouteCase(Routing(256, 8), ("norm",), shared=True, inputs=2048, tokens=1)
    yield "512 experts", RouteCase(Routing(512, 10), shared=True, inputs=2048, dtype=torch.bfloat16)
    yield (
        "256 experts in groups",
        RouteCase(Routing(256, 8, "sigmoid", groups=8, chosen_groups=4), ("preference",), inputs=7168),
    )
