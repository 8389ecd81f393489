"""An `rms_norm` call, checked."""

from dataclasses import dataclass

from tilewave.runtime.dispatch import TensorSpecs
from tilewave.runtime.tensor_spec import FLOATS, TensorSpec


@dataclass(frozen=True)
class Norm:
    x: TensorSpec
    weight: TensorSpec | None
    epsilon: float | None
    gate: TensorSpec | None
    sigmoid: bool
    residual: TensorSpec | None
    scale: TensorSpec | None
    out: TensorSpec

    @property
    def results(self) -> list[TensorSpec]:
        return [self.out]


def check(buffers: TensorSpecs, settings: tuple[float | None, bool]) -> Norm:
    epsilon, sigmoid = settings
    x = buffers["x"].expect(FLOATS)
    weight, gate, residual, scale = map(buffers.get, ("weight", "gate", "residual", "scale"))
    return Norm(
        x=x,
        weight=weight and weight.expect(FLOATS, x.shape[-1]),
        epsilon=None if epsilon is None else float(epsilon),
        sigmoid=sigmoid,
        gate=gate and gate.expect(FLOATS, *x.shape),
        residual=residual and residual.expect(FLOATS, *x.shape),
        scale=scale and scale.one_element(),
        out=TensorSpec.new("out", x.shape, x.dtype),
    )
