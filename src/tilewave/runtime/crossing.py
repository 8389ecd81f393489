"""Takes a step from one device to another. A CUDA graph holds one device's work, so a capture is cut there."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

# While a step is captured, this stands in for `cross`.
cutter: ContextVar[Callable[[Sequence[Tensor], torch.device], list[Tensor]] | None] = ContextVar("cutter", default=None)


def cross(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Copies of the tensors on that device, which runs every op from here to the next crossing."""
    if cut := cutter.get():
        return cut(tensors, device)
    return [tensor.to(device, copy=True) for tensor in tensors]
