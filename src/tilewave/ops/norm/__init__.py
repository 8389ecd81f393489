"""`rms_norm`: for the norms of a model that no matmul or cache write takes in."""

from torch import Tensor

from tilewave.ops.norm import eager
from tilewave.ops.norm.problem import Gating, Settings, check
from tilewave.runtime.backends import Backend, Llvm, Torch, Triton
from tilewave.runtime.dispatch import Op

_BACKENDS: list[Backend] = [Triton(f"{__name__}.portable"), Llvm(f"{__name__}.cpu"), Torch(eager.run)]
_RMS_NORM = Op("rms_norm", check, _BACKENDS)


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    epsilon: float | None,
    *,
    gate: Tensor | None = None,
    gating: Gating = "silu",
    gates_first: bool = False,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """(the norm of x [T, D] or [T, heads, D], times `weight` and the activated `gate`, plus `residual`) times `scale`.

    `weight` is [D] or [heads, D]. With `gates_first`, the gate acts before the norm. No `epsilon` means no norm.
    """
    optional = {"weight": weight, "gate": gate, "residual": residual, "scale": scale}
    tensors = {"x": x} | {name: tensor for name, tensor in optional.items() if tensor is not None}
    return _RMS_NORM(tensors, Settings(epsilon, gating, gates_first), backend)["out"]


def times_sigmoid(x: Tensor, gate: Tensor) -> Tensor:
    """In one launch, which overlaps its neighbours' as PyTorch's cannot."""
    return rms_norm(x, None, None, gate=gate, gating="sigmoid")


def squared_relu(x: Tensor) -> Tensor:
    """In one launch too."""
    return rms_norm(x, None, None, gate=x, gating="relu")
