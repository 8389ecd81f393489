"""Cases for `rms_norm`."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tilewave.ops.case import Random, Trial, nmse
from tilewave.ops.linear.cases import EPSILON, LIMITS
from tilewave.ops.norm import rms_norm
from tilewave.ops.norm.problem import Gating
from tilewave.runtime.tensor_spec import type_name


@dataclass(frozen=True)
class NormCase:
    shape: tuple[int, ...]
    given: tuple[str, ...] = ()  # of weight, gate, residual and scale
    dtype: torch.dtype = torch.float16
    gating: Gating = "silu"
    gates_first: bool = False  # and then each head has its own weight
    epsilon: float | None = EPSILON

    op = "rms_norm"

    @property
    def name(self) -> str:
        return ",".join(
            [
                type_name(self.dtype),
                "x".join(map(str, self.shape)),
                *self.given,
                *[self.gating] * (self.gating != "silu"),
                *["gate first"] * self.gates_first,
                *["no norm"] * (not self.epsilon),
            ]
        )

    def build(self, device: torch.device) -> Trial:
        random = Random(device)
        shapes = {
            "weight": self.shape[1 if self.gates_first else -1 :],
            "gate": self.shape,
            "residual": self.shape,
            "scale": (1,),
        }
        x = random.normal(*self.shape, dtype=self.dtype)
        given = {name: random.normal(*shapes[name], dtype=self.dtype) for name in self.given}

        def error(out: Tensor) -> float:
            values, others = x.cpu().double(), {name: tensor.cpu().double() for name, tensor in given.items()}
            want = values * others.get("weight", 1)
            if (gate := others.get("gate")) is not None:
                sigmoid = 1 / (1 + (-gate).exp())
                factors = {"silu": gate * sigmoid, "sigmoid": sigmoid, "relu": gate * (gate > 0)}[self.gating]
                want, values = want * factors, values * factors if self.gates_first else values
            if self.epsilon:
                want /= (values.square().mean(-1, keepdim=True) + self.epsilon).sqrt()
            return nmse(out, (want + others.get("residual", 0)) * others.get("scale", 1))

        return Trial(
            rms_norm,
            (x,),
            {"weight": None, "epsilon": self.epsilon, "gating": self.gating, "gates_first": self.gates_first, **given},
            error,
            LIMITS[self.dtype],
        )


def conformance() -> Iterator[NormCase]:
    yield NormCase((3, 2816), ("weight", "residual", "scale"), torch.bfloat16)
    yield NormCase((5, 3, 96), ("weight", "gate"))
    yield NormCase((5, 3, 96), ("gate",), gating="sigmoid", epsilon=None)
    yield NormCase((5, 3, 96), ("gate",), gating="relu", epsilon=None)
    yield NormCase((5, 3, 96), ("weight", "gate"), gates_first=True)
    yield NormCase((5, 2, 64), dtype=torch.float32)
