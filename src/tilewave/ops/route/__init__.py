"""`route`: chooses each token's experts, and the share of each in the result."""

from torch import Tensor

from tilewave.ops.route import eager
from tilewave.ops.route.problem import Routing, check
from tilewave.runtime.backends import Backend, Llvm, Torch, Triton
from tilewave.runtime.dispatch import Op

__all__ = ["Routing", "route"]


_BACKENDS: list[Backend] = [Triton(f"{__name__}.portable"), Llvm(f"{__name__}.cpu"), Torch(eager.run)]
_ROUTE = Op("route", check, _BACKENDS)


def route(
    x: Tensor,
    weight: Tensor,
    routing: Routing,
    *,
    bias: Tensor | None = None,
    preference: Tensor | None = None,
    gains: Tensor | None = None,
    norm: Tensor | None = None,
    epsilon: float = 0.0,
    backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """x [T, K] -> x after any RMS `norm`, the experts, int32 [T, A], and their weights, float32 [T, A].

    `problem.Route` has the formula.
    """
    optional = {"bias": bias, "preference": preference, "gains": gains, "norm": norm}
    tensors = {"x": x, "weight": weight} | {name: tensor for name, tensor in optional.items() if tensor is not None}
    results = _ROUTE(tensors, (routing, epsilon), backend)
    return results.get("out", x), results["experts"], results["routing_weights"]
