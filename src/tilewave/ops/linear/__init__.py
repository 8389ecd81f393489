"""`linear`: activations times quantized weights."""

from collections.abc import Sequence

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewave.errors import InvalidTypeError
from tilewave.formats.qtensor import QTensor
from tilewave.ops.linear import eager
from tilewave.ops.linear.problem import FEW_ROWS, MANY_ROWS, Part, Settings, check, weight_name
from tilewave.runtime.dispatch import Op, Tensors
from tilewave.runtime.library import Compiled

_LINEAR = Op("linear", check, {"triton": "tilewave.ops.linear.portable"}, eager.run)


def linear(x: Tensor, weight: QTensor, bias: Tensor | None = None, *, backend: str | None = None) -> Tensor:
    """x [..., K] times a QTensor [N, K], plus `bias` [N] -> [..., N], in x's type."""
    if is_dynamo_compiling():
        return _COMPILED(x, weight, bias, backend)
    if not isinstance(x, Tensor) or x.ndim == 0:
        raise InvalidTypeError(f"x is {x!r:.60}; it must be a tensor of shape [..., inputs]")
    out = project(x.reshape(x.shape[:-1].numel(), x.shape[-1]), [weight], bias, backend=backend)
    return out.view(*x.shape[:-1], out.shape[1])


def project(
    x: Tensor,
    weights: Sequence[QTensor],
    bias: Tensor | None = None,
    *,
    norm: Tensor | None = None,
    epsilon: float = 0.0,
    gated: bool = False,
    add_to: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`linear` with a decoder's steps around it, which `problem.Product` describes. For few rows they are fused."""
    if (norm is not None or gated) and (len(x) > FEW_ROWS or x.itemsize != 2):
        x, norm, gated = eager.prepared(x, norm, epsilon, gated), None, False
    optional = {"bias": bias, "norm": norm, "out": add_to}
    tensors: Tensors = {"x": x, **{weight_name(index): weight for index, weight in enumerate(weights)}}
    tensors |= {name: tensor for name, tensor in optional.items() if tensor is not None}
    settings = Settings(len(weights), epsilon, gated)
    plain = all(isinstance(weight, QTensor) and weight.shape[0] for weight in weights) and not any(
        getattr(tensor, "requires_grad", False) for tensor in (x, bias)
    )
    if len(x) <= MANY_ROWS or x.itemsize != 2 or not plain:
        return _LINEAR(tensors, settings, backend)["out"]

    def unpack(part: Part) -> Tensor:
        return _LINEAR(dict(tensors), settings._replace(unpack=part), backend)["unpacked"]

    out = x.new_empty(len(x), sum(map(len, weights))) if add_to is None else add_to
    eager.in_parts(tensors | {"out": out}, settings, add_to is not None, unpack)
    return out


_COMPILED = Compiled(linear, ["out"], lambda x, weight, **_: x.new_empty(*x.shape[:-1], weight.shape[0]))
