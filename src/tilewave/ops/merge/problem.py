"""A `merge_attention` call, checked."""

from dataclasses import dataclass

import torch

from tilewave.errors import InvalidValueError
from tilewave.runtime.dispatch import TensorSpecs
from tilewave.runtime.tensor_spec import FLOATS, TensorSpec

MAX_PARTS = 128  # each part is a few kernel arguments, and those are limited


@dataclass(frozen=True)
class Merge:
    outs: list[TensorSpec]
    lses: list[TensorSpec]
    sinks: TensorSpec | None
    results: tuple[TensorSpec, TensorSpec]


def check(buffers: TensorSpecs, counts: tuple[int, int]) -> Merge:
    parts, lse_count = counts
    if parts != lse_count or parts > MAX_PARTS:
        raise InvalidValueError(
            f"outs has {parts} parts and lses {lse_count}; they must match, and be {MAX_PARTS} at most"
        )
    first = buffers["outs[0]"].expect(FLOATS)
    if first.ndim < 2:
        raise InvalidValueError(f"outs[0] has shape {list(first.shape)}; it must be [..., heads, value_size]")
    sinks = buffers.get("sinks")
    return Merge(
        outs=[buffers[f"outs[{index}]"].expect([first.dtype], *first.shape) for index in range(parts)],
        lses=[buffers[f"lses[{index}]"].expect([torch.float32], *first.shape[:-1]) for index in range(parts)],
        sinks=sinks and sinks.expect(FLOATS, first.shape[-2]),
        results=(
            TensorSpec.new("out", first.shape, first.dtype),
            TensorSpec.new("lse", first.shape[:-1], torch.float32),
        ),
    )
