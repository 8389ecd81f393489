"""What lies between the two matmuls of a feed-forward network. The first one's kernel applies a `Gate` itself."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import silu

from tilewave.ops.linear.eager import gated
from tilewave.ops.linear.problem import Gate
from tilewave.ops.norm import squared_relu


@dataclass(frozen=True)
class Limited:
    """SwiGLU, with a limit on the size of both factors."""

    limit: float
    is_before_silu: bool = False  # for the gate


Activation = Gate | Limited | Literal["relu2"]


def fused(activation: Activation) -> Gate | None:
    return None if isinstance(activation, Limited) or activation == "relu2" else activation


def first_matrices(activation: Activation, size: int, *, is_joined: bool) -> dict[str, int]:
    """The names and outputs of the first matmul's weights."""
    if activation == "relu2":
        return {"up_proj": size}
    return {"gate_up_proj": 2 * size} if is_joined else {"gate_proj": size, "up_proj": size}


def activate(sums: Tensor, activation: Activation) -> Tensor:
    if isinstance(activation, Limited):
        (gate, up), limit = sums.chunk(2, -1), activation.limit
        gate = silu(gate.clamp(torch.finfo(gate.dtype).min, limit) if activation.is_before_silu else gate)
        return gate.clamp(-1, limit) * up.clamp(-limit, limit)  # SiLU is never under -1
    return squared_relu(sums) if activation == "relu2" else gated(sums, activation)
