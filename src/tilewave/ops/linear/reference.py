"""`problem.Matmul` in float64, with the weights as PyTorch decodes them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewave.formats.qtensor import Stored, values_of
from tilewave.ops.linear.problem import Gate


def reference(
    x: Tensor,
    weights: Sequence[Stored],
    bias: Tensor,
    norm: Tensor | None = None,
    epsilon: float = 0.0,
    gate: Gate | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    x = x.double()
    if norm is not None:
        x = x / (x.square().mean(1, keepdim=True) + epsilon).sqrt() * norm
    sums = x @ torch.cat([values_of(weight, torch.float64) for weight in weights]).T + bias
    sums = gated(sums, gate)
    return sums if residual is None else sums + residual


def gated(sums: Tensor, kind: Gate | None) -> Tensor:
    if kind is None:
        return sums
    gate, up = sums.chunk(2, -1)
    if kind == "gelu":
        return gate / 2 * (1 + ((2 / torch.pi) ** 0.5 * (gate + 0.044715 * gate**3)).tanh()) * up
    if kind == "clamped":
        gate, up = gate.clamp(max=7), up.clamp(-7, 7)
        return gate / (1 + (-1.702 * gate).exp()) * (up + 1)
    return gate / (1 + (-gate).exp()) * up
