"""Cases for `fetch`. The source is in planes, and the target has all of an expert in one row."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from tilewave.ops.case import Random, Trial
from tilewave.ops.fetch import fetch

_EXPERTS, _SLOTS = 7, 5
_ROWS, _TARGET_ROWS = [6, -1, 0, -1, -1, 3], [1, 2, 4, -1, -1, 0]


@dataclass(frozen=True)
class FetchCase:
    units: tuple[int, ...]  # of a row of each plane
    alignment: int

    op = "fetch"

    @property
    def name(self) -> str:
        return f"rows of {'+'.join(map(str, self.units))} x {self.alignment} bytes"

    def build(self, device: torch.device) -> Trial:
        random, sizes = Random(device), [units * self.alignment for units in self.units]
        source, target = (
            random.normal(count * sum(sizes)).view(torch.uint8)[::4].contiguous() for count in (_EXPERTS, _SLOTS)
        )
        starts, want = accumulate(self.units, initial=0), target.clone()
        planes = [
            (_EXPERTS * start, units, start, sum(self.units), units)
            for start, units in zip(starts, self.units, strict=False)
        ]

        def error(got: Tensor) -> float:
            sources, targets = source.split([_EXPERTS * n for n in sizes]), want.view(_SLOTS, -1).split(sizes, 1)
            for plane, cached in zip(sources, targets, strict=True):
                cached[[1, 4, 0]] = plane.view(_EXPERTS, -1)[[6, 0, 3]]
            return float(not torch.equal(got, want))

        lists = random.indices(planes, torch.int64), random.indices(_ROWS), random.indices(_TARGET_ROWS)
        return Trial(fetch, (source, target, *lists, self.alignment), {}, error, 0.0)


def conformance() -> Iterator[FetchCase]:
    yield FetchCase((9000, 1, 1024), 16)
    yield FetchCase((3, 101), 2)
