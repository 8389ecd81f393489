"""Cases for `linear`. The truth is a float64 product with the weights as PyTorch decodes them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from tilewave.formats.qtensor import QTensor
from tilewave.formats.random import random_blocks
from tilewave.formats.table import FORMATS
from tilewave.ops.case import Random, Trial, nmse
from tilewave.ops.linear import linear, project
from tilewave.ops.linear.problem import FEW_ROWS
from tilewave.runtime.buffer import type_name

LIMITS = {torch.float16: 1e-6, torch.bfloat16: 1e-4, torch.float32: 1e-10}
ROUNDED_LIMIT = 2e-4  # with activations of 8 bits, which alone cost 3e-5


@dataclass(frozen=True)
class LinearCase:
    format: str
    rows: int
    outputs: int = 38
    inputs: int = 512
    dtype: torch.dtype = torch.float16
    fused: Literal["", "norm", "gated"] = ""  # a decoder's step, with a second weight and a residual

    op = "linear"

    @property
    def name(self) -> str:
        shape = f"{self.rows}x{self.inputs}x{self.outputs}"
        return ",".join(filter(None, [self.format, type_name(self.dtype), shape, self.fused]))

    def build(self, device: torch.device) -> Trial:
        random, names = Random(device), [self.format, "q8_0"] if self.fused else [self.format]
        weights = [random_blocks((self.outputs, self.inputs), name, device) for name in names]
        x = random.normal(self.rows, self.inputs * (2 if self.fused == "gated" else 1), dtype=self.dtype)
        bias, norm = (random.normal(size, dtype=self.dtype) for size in (self.outputs * len(names), self.inputs))
        residual = random.normal(self.rows, len(bias), dtype=self.dtype)
        before = residual.clone()

        def error(out: Any) -> float:
            want = _reference(x, weights, norm, self.fused) + bias.cpu()
            return nmse(out, want + before.cpu() if self.fused else want)

        limit = ROUNDED_LIMIT if self.rows <= FEW_ROWS and self.dtype.itemsize == 2 else LIMITS[self.dtype]
        if not self.fused:
            return Trial(linear, (x, weights[0], bias), {}, error, limit)
        step = {"norm": norm, "epsilon": 0.25} if self.fused == "norm" else {"gated": True}
        return Trial(project, (x, weights, bias), {**step, "add_to": residual}, error, limit)


def _reference(x: Tensor, weights: list[QTensor], norm: Tensor, fused: str) -> Tensor:
    x = x.cpu().double()
    if fused == "norm":
        x = x / (x.square().mean(1, keepdim=True) + 0.25).sqrt() * norm.cpu()
    elif fused == "gated":
        gate, up = x.chunk(2, 1)
        x = gate / (1 + (-gate).exp()) * up
    return x @ torch.cat([weight.to("cpu").dequantize(torch.float64) for weight in weights]).T


def conformance() -> Iterator[LinearCase]:
    for format in FORMATS.values():
        if format.fused:
            yield from (LinearCase(format.name, rows) for rows in (1, 37, 70))
    for rows in (3, 9, 70):
        yield LinearCase("q5_0", rows, inputs=4128, outputs=5, dtype=torch.bfloat16)
        yield LinearCase("q4_K", rows, dtype=torch.float32)
        yield LinearCase("q4_K", rows, fused="norm", dtype=torch.bfloat16)
        yield LinearCase("q6_K", rows, fused="gated", dtype=torch.bfloat16)
