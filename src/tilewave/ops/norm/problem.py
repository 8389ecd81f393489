"""An `rms_norm` call, checked."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from tilewave.runtime.dispatch import TensorSpecs
from tilewave.runtime.tensor_spec import FLOATS, TensorSpec

Gating = Literal["silu", "sigmoid", "relu"]


class Settings(NamedTuple):
    epsilon: float | None
    gating: Gating = "silu"
    gates_first: bool = False


@dataclass(frozen=True)
class Norm:
    x: TensorSpec
    weight: TensorSpec | None
    epsilon: float | None
    gate: TensorSpec | None
    gating: Gating
    gates_first: bool
    residual: TensorSpec | None
    scale: TensorSpec | None
    out: TensorSpec

    @property
    def results(self) -> list[TensorSpec]:
        return [self.out]


def check(buffers: TensorSpecs, settings: Settings) -> Norm:
    epsilon, gating, gates_first = settings
    x = buffers["x"].expect(FLOATS)
    weight, gate, residual, scale = map(buffers.get, ("weight", "gate", "residual", "scale"))
    return Norm(
        x=x,
        weight=weight and weight.expect(FLOATS, *x.shape[1 if weight.ndim > 1 else -1 :]),
        epsilon=None if epsilon is None else float(epsilon),
        gating=gating,
        gates_first=gates_first,
        gate=gate and gate.expect(FLOATS, *x.shape),
        residual=residual and residual.expect(FLOATS, *x.shape),
        scale=scale and scale.one_element(),
        out=TensorSpec.new("out", x.shape, x.dtype),
    )
