"""Random weights in any fused format, made without quantizing."""

from collections.abc import Sequence
from math import floor, log2

import torch

from tilewave.formats.qtensor import QTensor, planes_of
from tilewave.formats.table import named


def random_blocks(shape: Sequence[int], format: str, device: torch.device, seed: int = 0, gain: float = 1.0) -> QTensor:
    """Random codes, with scales that keep a matmul about `gain` times as large as its input."""
    kind, tensor = named(format), QTensor.zeros(shape, format, device=device)
    if device.type == "meta":
        return tensor
    source, planes = torch.Generator(device).manual_seed(seed), planes_of(tensor)
    for plane in planes.values():
        plane.view(torch.uint8).random_(generator=source)
    if kind.float_subs:
        planes["subs"].view(torch.uint8).random_(1, 4, generator=source)
        return tensor
    if kind.subs:
        planes["subs"].view(torch.int8).random_(0 if kind.has_offset else -15, 16, generator=source)
    spread = max(map(abs, kind.table), default=2 ** max(kind.bits - 1, 0)) * (8 if kind.subs else 1)
    if kind.lattice:
        spread = max(kind.lattice.levels) * kind.lattice.gain * 2**kind.lattice.sub_bits
    spread *= shape[-1] ** 0.5 / gain
    if kind.exponent_scale:
        planes["scales"].random_(2, generator=source).add_(127 - floor(log2(spread)))
        return tensor
    factors = planes["scales"].view(torch.float16).uniform_(1 / spread, 2 / spread, generator=source)
    if kind.has_offset:  # which centres the values
        factors[..., 1::2] = factors[..., ::2] * (2**kind.bits - 1) / (2 if kind.subs else -2)
    return tensor
