"""The `torch` back end of `linear`: a bounded part of the weights is unpacked at a time, for PyTorch's own product."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from tilewave.formats.qtensor import QTensor
from tilewave.ops.linear.problem import Part, Product, Settings, weight_name
from tilewave.runtime.dispatch import Tensors

_UNPACKED_BYTES = {"cpu": 2**22, "cuda": 192 * 2**20}  # what a CPU's cache holds; on a GPU, few launches matter more


def run(problem: Product, tensors: Tensors) -> None:
    x, settings = tensors["x"], problem.settings
    weights = [tensors[weight_name(index)] for index in range(settings.weights)]

    def unpack(part: Part) -> Tensor:
        return weights[part.weight][part.first : part.end].dequantize(x.dtype)

    if settings.unpack:
        tensors["unpacked"].copy_(unpack(settings.unpack))
    else:
        in_parts(tensors, settings, problem.accumulates, unpack)


def prepared(x: Tensor, norm: Tensor | None, epsilon: float, gated: bool) -> Tensor:
    if gated:
        gate, up = x.chunk(2, -1)
        return silu(gate).mul_(up)
    return x if norm is None else rms_norm(x, norm.shape, norm, epsilon)


def in_parts(tensors: Tensors, settings: Settings, accumulate: bool, unpack: Callable[[Part], Tensor]) -> None:
    weights: Sequence[QTensor] = [tensors[weight_name(index)] for index in range(settings.weights)]
    x, out, column = prepared(tensors["x"], tensors.get("norm"), settings.epsilon, settings.gated), tensors["out"], 0
    step = max(1, _UNPACKED_BYTES.get(x.device.type, 2**26) // max(x.shape[1] * x.itemsize, 1))
    for index, weight in enumerate(weights):
        for first in range(0, len(weight), step):
            values = unpack(Part(index, first, min(first + step, len(weight))))
            own = out[:, column : column + len(values)]
            torch.addmm(own, x, values.T, beta=int(accumulate), out=own)
            column += len(values)
    if "bias" in tensors:
        out += tensors["bias"]
