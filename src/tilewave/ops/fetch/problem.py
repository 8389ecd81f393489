"""A `fetch` call, checked."""

from dataclasses import dataclass

import torch

from tilewave.runtime.dispatch import TensorSpecs
from tilewave.runtime.tensor_spec import TensorSpec


@dataclass(frozen=True)
class Fetch:
    source: TensorSpec
    target: TensorSpec
    planes: TensorSpec
    rows: TensorSpec
    target_rows: TensorSpec
    alignment: int

    @property
    def results(self) -> list[TensorSpec]:
        return [self.target]


def check(buffers: TensorSpecs, alignment: int) -> Fetch:
    source, target = (buffers[name].expect([torch.uint8], "bytes") for name in ("source", "target"))
    rows = buffers["rows"].expect([torch.int32], "rows")
    planes = buffers["planes"].expect([torch.int64], "planes", 5)
    return Fetch(source, target, planes, rows, buffers["target_rows"].expect([torch.int32], rows.numel), alignment)
