"""`expert_linear`: each token times the weights of the experts that were chosen for it."""

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewave.formats.qtensor import Stored, unwrapped
from tilewave.ops.experts import eager
from tilewave.ops.experts.problem import GROUPING, Settings, check
from tilewave.ops.linear.problem import Gate
from tilewave.runtime.backends import Backend, Gluon, Llvm, Torch, Triton
from tilewave.runtime.dispatch import Op
from tilewave.runtime.library import Compiled
from tilewave.runtime.preference import Rounding
from tilewave.runtime.tensor_spec import Tensors

_BACKENDS: list[Backend] = [
    Gluon(f"{__name__}.hopper"),
    Triton(f"{__name__}.portable"),
    Llvm(f"{__name__}.cpu"),
    Torch(eager.run),
]
_EXPERT_LINEAR = Op("expert_linear", check, _BACKENDS)


def expert_linear(
    x: Tensor, weight: Stored, experts: Tensor, bias: Tensor | None = None, *, backend: str | None = None
) -> Tensor:
    """x [T, K] or [T, A, K] times `weight[experts]`, plus `bias[experts]` -> [T, A, N], in x's type.

    `weight` is [E, N, K], `bias` [E, N] and `experts` [T, A]. An expert outside 0 to E - 1 gives zeros.
    """
    if is_dynamo_compiling():
        return _COMPILED(x, weight, experts, bias, backend)
    return project_experts(x, weight, experts, bias, backend=backend)


def project_experts(
    x: Tensor,
    weight: Stored,
    experts: Tensor,
    bias: Tensor | None = None,
    *,
    more: Stored | None = None,
    rounds: Rounding = None,
    is_routed_early: bool = False,
    gate: Gate | None = None,
    routing_weights: Tensor | None = None,
    shared: Tensor | None = None,
    residual: Tensor | None = None,
    grouping: Tensors | None = None,
    backend: str | None = None,
) -> Tensor:
    """`expert_linear` with a layer's steps fused around it, which `problem.ExpertMatmul` describes.

    Calls with the same `experts` may have one `grouping`. The first fills it, and the others read it.
    """
    tensors: Tensors = {"x": x, "weight": unwrapped(weight), "experts": experts, **(grouping or {})}
    optional = {
        "more": unwrapped(more),
        "bias": bias,
        "routing_weights": routing_weights,
        "shared": shared,
        "residual": residual,
    }
    tensors |= {name: tensor for name, tensor in optional.items() if tensor is not None}
    results = _EXPERT_LINEAR(tensors, Settings(gate, rounds, is_routed_early), backend)
    if grouping is not None:
        grouping |= {name: results[name] for name in GROUPING if name in results}
    return results["out"]


def _allocate(x: Tensor, weight: Stored, experts: Tensor, **_: object) -> Tensor:
    return x.new_empty(*experts.shape, weight.shape[1])


_COMPILED = Compiled(expert_linear, ["out"], _allocate)
