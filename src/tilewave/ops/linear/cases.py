"""Cases for `linear`. The truth is a float64 matmul with the weights as PyTorch decodes them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from tilewave.formats.qtensor import Stored, quantize
from tilewave.formats.random import random_blocks
from tilewave.formats.table import FORMATS, named
from tilewave.ops.case import Random, Trial, nmse
from tilewave.ops.linear import linear, project
from tilewave.ops.linear.problem import Gate
from tilewave.ops.linear.reference import reference
from tilewave.runtime.tensor_spec import type_name

LIMITS = {torch.float16: 1e-6, torch.bfloat16: 1e-4, torch.float32: 1e-10}
ROUNDED_LIMIT = 2e-4  # with activations of 8 bits, which alone cost 3e-5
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

    op = "linear"

    @property
    def name(self) -> str:
        shape = f"{self.rows}x{self.inputs}x{self.outputs}"
        gate = "" if self.gate == "silu" else self.gate
        return ",".join(filter(None, [self.format, type_name(self.dtype), shape, self.fused, self.second, gate]))

    def build(self, device: torch.device) -> Trial:
        random = Random(device)
        weights = [
            random_weight((self.outputs, self.inputs), format, self.dtype, random)
            for format in (self.format, self.second)
            if format
        ]
        columns = self.outputs * len(weights)
        gate = self.gate if self.fused == "gated" else None
        x = random.normal(self.rows, self.inputs, dtype=self.dtype)
        bias, norm = (random.normal(size, dtype=self.dtype) for size in (columns, self.inputs))
        residual = random.normal(self.rows, columns // 2 if gate else columns, dtype=self.dtype)

        def error(out: Tensor) -> float:
            if not self.fused:
                return nmse(out, reference(x, weights, bias))
            return nmse(out, reference(x, weights, bias, norm, EPSILON, gate, residual))

        limit = (
            ROUNDED_LIMIT
            if self.rows == 1 and self.dtype.itemsize == 2 and named(self.format).fused
            else LIMITS[self.dtype]
        )
        if not self.fused and not isinstance(weights[0], Tensor):
            return Trial(linear, (x, weights[0], bias), {}, error, limit)
        step = {"norm": norm, "epsilon": EPSILON, "gate": gate, "residual": residual} if self.fused else {}
        return Trial(project, (x, weights, bias), step, error, limit)

    @property
    def operations(self) -> int:
        return 2 * self.rows * self.outputs * self.inputs

    @property
    def bytes_moved(self) -> int:
        activations = self.rows * (self.inputs + self.outputs) * self.dtype.itemsize
        return named(self.format).nbytes(self.outputs * self.inputs) + activations


def random_weight(shape: tuple[int, ...], format: str, dtype: torch.dtype, random: Random) -> Stored:
    if named(format).fused:
        return random_blocks(shape, format, random.device)
    values = random.normal(*shape, dtype=dtype)
    if format == "f8_e4m3":
        return quantize(values, format)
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
    yield LinearCase("q4_0", 1, fused="gated", second="q8_0")
    yield from (LinearCase("q8_0", rows, fused="gated", gate="gelu") for rows in (1, 5, 37))
    yield LinearCase("q4_0", 5, fused="gated", second="f16")
    yield from (LinearCase("f16", rows, fused="gated") for rows in (1, 40))
