"""An `elementwise` call, checked."""

from dataclasses import dataclass
from typing import Literal

from tilewave.runtime.dispatch import TensorSpecs
from tilewave.runtime.tensor_spec import FLOATS, TensorSpec

# With PyTorch's names and operands. `add` and `sub` have a third, by which the second is multiplied.
Formula = Literal["copy", "add", "sub", "mul", "div", "lerp", "exp", "sigmoid", "tanh", "silu", "gelu", "relu", "clamp"]


@dataclass(frozen=True)
class Elementwise:
    formula: Formula
    operands: tuple[TensorSpec | float, ...]
    out: TensorSpec

    @property
    def results(self) -> list[TensorSpec]:
        return [self.out]


def check(buffers: TensorSpecs, settings: tuple[Formula, tuple[float | None, ...]]) -> Elementwise:
    (formula, numbers), out = settings, buffers["out"].expect(FLOATS).writable()
    operands = (
        buffers[str(index)].expect(FLOATS).broadcast_to(out.shape) if number is None else number
        for index, number in enumerate(numbers)
    )
    return Elementwise(formula, tuple(operands), out)
