"""Takes a step from one device to another. A CUDA graph holds one device's work, so a capture is cut there."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial

import torch
from torch import Tensor

from tilewave.runtime.cpu import recording

# While a step is captured, this ends its CUDA graph and begins one on a device. Replays make a call between the two.
cutter: ContextVar[Callable[[Callable[[], None], torch.device], None] | None] = ContextVar("cutter", default=None)


def cross(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Copies of the tensors on that device, which runs every op from here to the next crossing."""
    if not (cut := cutter.get()):
        return [tensor.to(device, copy=True) for tensor in tensors]
    copies: list[Tensor] = []
    cut(partial(_copy, copies, list(tensors)), device)
    copies += [torch.empty_like(tensor, device=device) for tensor in tensors]
    return list(copies)


def on_host(compute: Callable[[Tensor], Tensor], given: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`compute(given)` in Python, even when the step is replayed. The host waits for all that comes before it."""
    out = torch.empty(shape, dtype=dtype, device=given.device)

    def call() -> None:
        with recording.recording_into(None):
            out.copy_(compute(given.cpu()))

    if cut := cutter.get():
        cut(call, given.device)
    elif not given.is_meta:
        if recorded := recording.current():
            recorded.catch_up()
            recorded.parts.append(call)
        call()
    return out


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking=True)
