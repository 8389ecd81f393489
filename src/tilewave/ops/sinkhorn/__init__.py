"""`sinkhorn`: makes small matrices doubly stochastic, for the mixing of residual streams."""

from torch import Tensor

from tilewave.ops.sinkhorn import eager
from tilewave.ops.sinkhorn.problem import check
from tilewave.runtime.backends import Backend, Llvm, Torch, Triton
from tilewave.runtime.dispatch import Op

_BACKENDS: list[Backend] = [Triton(f"{__name__}.portable"), Llvm(f"{__name__}.cpu"), Torch(eager.run)]
_SINKHORN = Op("sinkhorn", check, _BACKENDS)


def sinkhorn(logits: Tensor, rounds: int, epsilon: float, *, backend: str | None = None) -> Tensor:
    """Float32 [T, S, S]: each row's softmax plus `epsilon`, with columns and rows then divided by their sums in turn.

    Each of the `rounds` ends with the columns, and `epsilon` is added to every sum.
    """
    return _SINKHORN({"logits": logits}, (rounds, epsilon), backend)["out"]
