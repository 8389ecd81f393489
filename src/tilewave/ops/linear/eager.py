"""The `torch` back end of `linear`: a bounded part of the weights is unpacked at a time, for PyTorch's own matmul."""

from collections.abc import Iterator
from math import gcd

import torch
from torch import Tensor
from torch.nn.functional import gelu, rms_norm, silu

from tilewave.formats.qtensor import Stored, values_of
from tilewave.ops.linear.problem import CLAMP, CLAMPED_SLOPE, Gate, Matmul
from tilewave.runtime.tensor_spec import Tensors

_UNPACKED_BYTES = {"cpu": 2**22, "cuda": 192 * 2**20}  # what a CPU's cache holds; on a GPU, few launches matter more


def run(problem: Matmul, tensors: Tensors) -> None:
    x = tensors["x"]
    if problem.norm:
        x = rms_norm(x, (problem.inputs,), tensors["norm"], problem.epsilon)
    sums = x.new_empty(problem.rows, problem.columns) if problem.gated else tensors["out"]
    first = 0
    for weight in problem.weights:
        for values in _parts(tensors[weight.name], x):
            matmul(x, values, sums, first, len(values))
            first += len(values)
    if problem.bias:
        sums += tensors["bias"]
    if problem.gate:
        tensors["out"] = gated(sums, problem.gate)
    if problem.residual:
        tensors["out"] += tensors["residual"]


def gated(halves: Tensor, kind: Gate) -> Tensor:
    gate, up = halves.chunk(2, -1)
    if kind == "clamped":
        gate = gate.clamp(max=CLAMP)
        return gate * (gate * CLAMPED_SLOPE).sigmoid() * (up.clamp(-CLAMP, CLAMP) + 1)
    return (silu(gate) if kind == "silu" else gelu(gate, approximate="tanh")) * up


def _parts(weight: Stored, x: Tensor) -> Iterator[Tensor]:
    if isinstance(weight, Tensor) and weight.dtype == x.dtype:
        yield weight
        return
    step = max(1, _UNPACKED_BYTES.get(x.device.type, 2**26) // max(x.shape[1] * x.itemsize, 1))
    for first in range(0, len(weight), step):
        yield values_of(weight[first : first + step], x.dtype)


def matmul(x: Tensor, values: Tensor, sums: Tensor, first: int, count: int) -> None:
    """Fill `count` columns of `sums`, from `first`, with x times the leading rows of `values`."""
    columns = sums[:, first : first + count]
    if x.is_cpu and len(x) == 1 and count == len(values) and (parts := gcd(count, 64)) > 1:
        # BLAS keeps a matrix-vector matmul on one thread, and shares out a batch of them.
        columns.copy_(torch.bmm(x.expand(parts, 1, -1), values.unflatten(0, (parts, -1)).mT).view(1, -1))
    else:
        torch.mm(x, values[:count].T, out=columns)
