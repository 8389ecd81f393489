"""`elementwise`: stands in for PyTorch's small ops in a recorded step on a CPU, which then needs no Python."""

from collections.abc import Sequence

from torch import Tensor

from tilewave.ops.elementwise.problem import Formula, check
from tilewave.runtime.backends import Llvm
from tilewave.runtime.dispatch import Op

_ELEMENTWISE = Op("elementwise", check, [Llvm(f"{__name__}.cpu")])


def elementwise(formula: Formula, operands: Sequence[Tensor | float], out: Tensor, *, backend: str = "cpu") -> Tensor:
    """The operands broadcast to `out`, which may be one of them. The arithmetic is in float32."""
    tensors = {str(index): operand for index, operand in enumerate(operands) if isinstance(operand, Tensor)}
    numbers = tuple(None if isinstance(operand, Tensor) else float(operand) for operand in operands)
    return _ELEMENTWISE(tensors | {"out": out}, (formula, numbers), backend)["out"]
