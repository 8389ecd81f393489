"""The choices of tile that are tuned, each with a call that stands for its use. Those that matter most come first."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch

from tilewave.ops.attention.cases import AttentionCase
from tilewave.ops.case import Case
from tilewave.ops.experts.cases import ExpertCase
from tilewave.ops.linear.cases import LinearCase
from tilewave.ops.linear.tiles import UNPACK_ROWS
from tilewave.runtime import tuning
from tilewave.runtime.dispatch import explain
from tilewave.target import Target

KERNELS = {"decode": "decode", "prefill": "prefill", "linear": "gemm", "experts": "grouped_gemm"}  # by a slot's kind


class Slot(NamedTuple):
    name: str
    case: Case
    asked: tuning.Asked

    @property
    def kind(self) -> str:
        return self.name.split()[0]


def slots(target: Target) -> list[Slot]:
    found: dict[str, Slot] = {}
    for kind, case in _cases(target):
        trial = case.build(torch.device("meta"))
        with tuning.watching() as asked:
            explain(trial.function, *trial.args, **trial.kwargs, target=target.name, backend="triton")
        for name, choice in asked.items():
            if name.startswith(kind):
                found.setdefault(name, Slot(name, case, choice))
    return list(found.values())


def _cases(target: Target) -> Iterator[tuple[str, Case]]:
    half, wide = torch.float16, torch.bfloat16
    prompt = min(512, UNPACK_ROWS.get(target.family, 513) - 1)
    yield from _attention(128, half, "")
    for format in ("q4_K", "q6_K", "q8_0"):
        yield "linear", LinearCase(format, prompt, 14336, 4096)
    for (format, dtype), tokens in product((("q4_K", half), ("q6_K", half), ("mxfp4", wide)), (512, 2048)):
        yield "experts", ExpertCase(format, tokens, 128, 8, 1536, 2048, dtype, bias=False, gate="silu")
    for size, dtype, format in ((128, half, "q8_0"), (128, wide, ""), (64, wide, ""), (256, half, ""), (256, wide, "")):
        yield from _attention(size, dtype, format)
    for rows, format in product((16, 32, 64), ("q4_K", "q6_K")):
        yield "linear", LinearCase(format, rows, 14336, 4096)


def _attention(size: int, dtype: torch.dtype, format: str) -> Iterator[tuple[str, Case]]:
    for kind, lengths in (("decode", ((1, 4096),) * 16), ("prefill", ((1024, 4096),))):
        yield kind, AttentionCase("paged", lengths, 32, 8, size, size, dtype=dtype, formats=(format, format))
