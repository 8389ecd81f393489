"""Cases for `linear`. The truth is a float64 matmul with the weights as PyTorch decodes them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from tilewave.formats.codec import FLOAT_TYPES
from tilewave.formats.qtensor import QTensor, Stored, laid_out, quantize
from tilewave.formats.random import random_blocks
from tilewave.formats.table import FORMATS, named
from tilewave.ops.case import Random, Trial, nmse
from tilewave.ops.linear import linear, project
from tilewave.ops.linear.problem import Gate
from tilewave.ops.linear.reference import reference
from tilewave.ops.linear.tiles import ROTATED_ROWS
from tilewave.runtime.preference import Rounding
from tilewave.runtime.tensor_spec import type_name

LIMITS = {torch.float16: 1e-6, torch.bfloat16: 1e-4, torch.float32: 1e-10}
ROUNDED_LIMIT = 2e-4  # with activations of 8 bits, which alone cost 3e-5
ROTATED_LIMIT = 5e-4  # with both operands in 8 bits by the row, which costs 1.5e-4, and twice that through a gate
FP8_LIMIT = 2e-3  # with activations in FP8, which alone cost 7e-4, and twice that through a gate
EPSILON = 0.25  # large enough to matter


@dataclass(frozen=True)
class LinearCase:
    format: str
    rows: int
    outputs: int = 44
    inputs: int = 512
    dtype: torch.dtype = torch.float16
    fused: Literal["", "norm", "gated"] = ""  # a decoder's step: either has a norm and a residual
    second: str = ""  # the format of a second weight
    gate: Gate = "silu"
    rounds: Rounding = None
    in_planes: bool = False  # on a CPU too, as the weights of a GPU that lie in host memory are

    op = "linear"

    @property
    def name(self) -> str:
        shape = f"{self.rows}x{self.inputs}x{self.outputs}"
        gate = "" if self.gate == "silu" else self.gate
        return ",".join(
            filter(
                None,
                [
                    self.format,
                    type_name(self.dtype),
                    shape,
                    self.fused,
                    self.second,
                    gate,
                    {True: "8-bit", False: "16-bit", "auto": "auto", None: ""}[self.rounds],
                    "planes" * self.in_planes,
                ],
            )
        )

    def build(self, device: torch.device) -> Trial:
        random = Random(device)
        weights = [
            random_weight((self.outputs, self.inputs), format, self.dtype, random)
            for format in (self.format, self.second)
            if format
        ]
        weights = [laid_out(weight, is_raw=False) for weight in weights] if self.in_planes else weights
        columns = self.outputs * len(weights)
        gate = self.gate if self.fused == "gated" else None
        x = random.normal(self.rows, self.inputs, dtype=self.dtype)
        bias, norm = (random.normal(size, dtype=self.dtype) for size in (columns, self.inputs))
        residual = random.normal(self.rows, columns // 2 if gate else columns, dtype=self.dtype)

        def error(out: Tensor) -> float:
            if not self.fused:
                return nmse(out, reference(x, weights, bias))
            return nmse(out, reference(x, weights, bias, norm, EPSILON, gate, residual))

        limit = limit_for(self.format, self.dtype, self.rounds, is_one_row=self.rows == 1)
        if self.rounds and min(self.rows, columns) > ROTATED_ROWS:
            limit = max(limit, ROTATED_LIMIT)
        if not self.fused and self.rounds is None and not isinstance(weights[0], Tensor):
            return Trial(linear, (x, weights[0], bias), {}, error, limit)
        step = {"norm": norm, "epsilon": EPSILON, "gate": gate, "residual": residual} if self.fused else {}
        return Trial(project, (x, weights, bias), step | {"rounds": self.rounds}, error, limit)

    @property
    def operations(self) -> int:
        return 2 * self.rows * self.outputs * self.inputs

    @property
    def bytes_moved(self) -> int:
        activations = self.rows * (self.inputs + self.outputs) * self.dtype.itemsize
        return named(self.format).nbytes(self.outputs * self.inputs) + activations


def limit_for(format: str, dtype: torch.dtype, rounds: Rounding, *, is_one_row: bool) -> float:
    kind, is_half = named(format), dtype.itemsize == 2
    if kind.float_codes and rounds and is_half:
        return FP8_LIMIT
    return (
        ROUNDED_LIMIT
        if kind.has_integers and (rounds or (rounds is None and is_one_row and is_half))
        else LIMITS[dtype]
    )


def random_weight(shape: tuple[int, ...], format: str, dtype: torch.dtype, random: Random) -> Stored:
    if named(format).fused:
        return random_blocks(shape, format, random.device)
    values = random.normal(*shape, dtype=dtype)
    if format == "f8_e4m3":
        return quantize(values, format)
    if FLOAT_TYPES[format] != dtype and not values.is_meta:  # as a model keeps them on a CPU
        narrow = (values / shape[-1] ** 0.5).to(FLOAT_TYPES[format])
        return QTensor.from_ggml(narrow.view(torch.uint8), format, shape)
    return values if values.is_meta else values / shape[-1] ** 0.5


def conformance() -> Iterator[LinearCase]:
    for format in FORMATS.values():
        if format.fused or format.name == "f8_e4m3":
            yield from (LinearCase(format.name, rows) for rows in (1, 5, 70))
    for rows in (1, 3, 12, 37, 140):
        yield LinearCase("q5_0", rows, inputs=4128 if rows < 140 else 96, outputs=5, dtype=torch.bfloat16)
        yield LinearCase("q4_K", rows, fused="norm", second="q8_0", dtype=torch.bfloat16)
        yield LinearCase("q6_K", rows, fused="gated", dtype=torch.bfloat16)
    yield from (LinearCase("q4_K", rows, dtype=torch.float32) for rows in (3, 70))
    yield LinearCase("q8_0", 9, inputs=64, outputs=144, fused="gated")  # too few inputs to split
    yield LinearCase("q4_0", 9, inputs=64, fused="norm", second="q5_1")
    yield LinearCase("q4_0", 16, inputs=1184, fused="norm")  # which ends within an interleaved run of four units
    yield LinearCase("q4_0", 1, fused="gated", second="q8_0")
    yield from (LinearCase("q8_0", rows, fused="gated", gate="gelu") for rows in (1, 5, 37))
    yield LinearCase("q4_0", 5, fused="gated", second="f16")
    yield from (LinearCase("f16", rows, fused="gated") for rows in (1, 40))
    yield from (LinearCase("q4_K", 1, inputs=inputs, fused="norm") for inputs in (2304, 3072))  # one tail, and two
    yield LinearCase("q8_0", 1, inputs=1184, fused="gated")
    yield LinearCase("q4_K", 1, rounds=False)
    yield LinearCase("q4_K", 3, fused="norm", second="q6_K", rounds="auto", dtype=torch.bfloat16)
    yield LinearCase("q8_0", 4, inputs=1184, fused="gated", rounds="auto")
    yield LinearCase("iq3_s", 2, rounds="auto")
    yield LinearCase("q4_0", 4, inputs=16416, outputs=8, rounds="auto")  # with a tail
    for name in ("mxfp4", "f8_block"):
        yield from (LinearCase(name, rows, dtype=torch.bfloat16) for rows in (13, 37))
    for name in ("q4_K", "q6_K", "q8_0", "q5_0", "iq4_xs", "iq2_xs", "f8_row", "f8_block"):
        yield LinearCase(name, 70, rounds=True)
    yield from (LinearCase(name, 40, rounds=True) for name in ("f8_row", "f8_block"))
    yield LinearCase("q4_K", 140, fused="norm", second="q6_K", rounds=True, dtype=torch.bfloat16)
    yield LinearCase("q5_1", 70, inputs=96, outputs=144, fused="gated", rounds=True)
    yield LinearCase("f8_row", 140, inputs=128, outputs=144, fused="gated", rounds=True, dtype=torch.bfloat16)


def on_hopper() -> Iterator[LinearCase]:
    """The paths of the `hopper` back end that only large matmuls take."""
    long = LinearCase("q4_K", 2300, 2400, 1024, rounds=True)
    yield replace(long, inputs=4096, outputs=1200, fused="norm", second="q6_K")
    yield replace(long, format="q4_0", inputs=1056, fused="gated", dtype=torch.bfloat16, rounds="auto")
    yield replace(long, format="q8_0", inputs=8224, rows=2100, outputs=2376)
    yield LinearCase("q4_K", 224, 16896, 256, fused="gated")
    for format, rows in (("f8_row", 50), ("f8_row", 100), ("f8_row", 224), ("f8_block", 50)):
        yield LinearCase(format, rows, 16896, 512, torch.bfloat16, "gated", rounds=True)
    yield LinearCase("f8_row", 100, 256, 16384, torch.bfloat16, "norm", rounds=True)


def on_a_cpu() -> Iterator[LinearCase]:
    """The paths that only the `cpu` back end has. Rows end in a part of a span where the format allows."""
    wide = LinearCase("q4_K", 1, dtype=torch.float32)
    for format in FORMATS.values():
        inputs = 2304 + (max(format.block, 64) if format.fused else 41) % 256
        yield from (replace(wide, format=format.name, rows=rows, inputs=inputs, rounds=format.fused) for rows in (1, 5))
        yield replace(wide, format=format.name, rows=4, inputs=inputs)
        if format.fused:
            planar = replace(wide, format=format.name, inputs=256 + format.block % 256, in_planes=True)
            yield from (replace(planar, rounds=True), replace(planar, rows=2))
    for rows in (1, 2, 65, 200):
        yield replace(wide, rows=rows, second="iq3_s", fused="norm", rounds=True, in_planes=True)
        yield replace(wide, rows=rows, outputs=301, fused="gated", second="q6_K", rounds=True)
        yield replace(wide, format="q8_0", rows=rows, inputs=32, outputs=3, fused="norm", second="f32", rounds=True)
        yield replace(wide, format="f32", rows=rows, inputs=1001, outputs=18, fused="gated", gate="clamped")
