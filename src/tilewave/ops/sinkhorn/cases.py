"""Cases for `sinkhorn`."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tilewave.ops.case import Random, Trial, nmse
from tilewave.ops.sinkhorn import sinkhorn

_EPSILON = 1e-3


@dataclass(frozen=True)
class SinkhornCase:
    size: int
    rounds: int

    op = "sinkhorn"

    @property
    def name(self) -> str:
        return f"{self.size}x{self.size},{self.rounds} rounds"

    def build(self, device: torch.device) -> Trial:
        logits = Random(device).normal(11, self.size, self.size)

        def error(out: Tensor) -> float:
            powers = logits.cpu().double().exp()
            want = powers / powers.sum(2, keepdim=True) + _EPSILON
            for axis in ([2, 1] * self.rounds)[1:]:
                want = want / (want.sum(axis, keepdim=True) + _EPSILON)
            return nmse(out, want)

        return Trial(sinkhorn, (logits, self.rounds, _EPSILON), {}, error, 1e-12)


def conformance() -> Iterator[SinkhornCase]:
    yield from (SinkhornCase(4, 20), SinkhornCase(3, 1), SinkhornCase(7, 2))
