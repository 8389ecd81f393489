"""`linear`: activations times quantized weights."""

from collections.abc import Sequence

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewave.errors import InvalidTypeError
from tilewave.formats.qtensor import QTensor, Stored, unwrapped
from tilewave.ops.linear import eager
from tilewave.ops.linear.problem import Gate, Settings, check, weight_name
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
_LINEAR = Op("linear", check, _BACKENDS)


def linear(x: Tensor, weight: QTensor, bias: Tensor | None = None, *, backend: str | None = None) -> Tensor:
    """x [..., K] times a QTensor [N, K], plus `bias` [N] -> [..., N], in x's type."""
    if is_dynamo_compiling():
        return _COMPILED(x, weight, bias, backend)
    if not isinstance(x, Tensor) or x.ndim == 0:
        raise InvalidTypeError(f"x is {x!r:.60}; it must be a tensor of shape [..., inputs]")
    if isinstance(weight, Tensor):
        raise InvalidTypeError("weight is a Tensor; it must be a QTensor (for a tensor, use PyTorch's linear)")
    out = project(x.reshape(x.shape[:-1].numel(), x.shape[-1]), [weight], bias, backend=backend)
    return out.view(*x.shape[:-1], out.shape[1])


def project(
    x: Tensor,
    weights: Sequence[Stored],
    bias: Tensor | None = None,
    *,
    norm: Tensor | None = None,
    epsilon: float = 0.0,
    gate: Gate | None = None,
    residual: Tensor | None = None,
    rounds: Rounding = None,
    backend: str | None = None,
) -> Tensor:
    """`linear` with a decoder's steps fused around it, which `problem.Matmul` describes."""
    tensors: Tensors = {"x": x, **{weight_name(index): unwrapped(weight) for index, weight in enumerate(weights)}}
    for name, tensor in (("bias", bias), ("norm", norm), ("residual", residual)):
        if tensor is not None:
            tensors[name] = tensor
    return _LINEAR(tensors, Settings(len(weights), epsilon, gate, rounds), backend)["out"]


_COMPILED = Compiled(linear, ["out"], lambda x, weight, **_: x.new_empty(*x.shape[:-1], weight.shape[0]))
