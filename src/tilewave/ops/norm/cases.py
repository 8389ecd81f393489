"""Cases for `rms_norm`."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tilewave.ops.case import Random, Trial, nmse
from tilewave.ops.linear.cases import EPSILON, LIMITS
from tilewave.ops.norm import rms_norm
from tilewave.runtime.tensor_spec import type_name


@dataclass(frozen=True)
class NormCase:
    shape: tuple[int, ...]
    given: tuple[str, ...] = ()  # of weight, gate, residual and scale
    dtype: torch.dtype = torch.float16
    sigmoid: bool = False
    epsilon: float | None = EPSILON

    op = "rms_norm"

    @property
    def name(self) -> str:
        return ",".join(
            [
                type_name(self.dtype),
                "x".join(map(str, self.shape)),
                *self.given,
                *["sigmoid"] * self.sigmoid,
                *["no norm"] * (not self.epsilon),
            ]
        )

    def build(self, device: torch.device) -> Trial:
        random = Random(device)
        shapes = {"weight": self.shape[-1:], "gate": self.shape, "residual": self.shape, "scale": (1,)}
        x = random.normal(*self.shape, dtype=self.dtype)
        given = {name: random.normal(*shapes[name], dtype=self.dtype) for name in self.given}

        def error(out: Tensor) -> float:
            values, others = x.cpu().double(), {name: tensor.cpu().double() for name, tensor in given.items()}
            want = values * others.get("weight", 1)
            if self.epsilon:
                want /= (values.square().mean(-1, keepdim=True) + self.epsilon).sqrt()
            if "gate" in others:
                want *= (1 if self.sigmoid else others["gate"]) / (1 + (-others["gate"]).exp())
            return nmse(out, (want + others.get("residual", 0)) * others.get("scale", 1))

        return Trial(
            rms_norm,
            (x,),
            {"weight": None, "epsilon": self.epsilon, "sigmoid": self.sigmoid, **given},
            error,
            LIMITS[self.dtype],
        )


def conformance() -> Iterator[NormCase]:
    yield NormCase((3, 2816), ("weight", "residual", "scale"), torch.bfloat16)
    yield NormCase((5, 3, 96), ("weight", "gate"))
    yield NormCase((5, 3, 96), ("gate",), sigmoid=True, epsilon=None)
    yield NormCase((5, 2, 64), dtype=torch.float32)
