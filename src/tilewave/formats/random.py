"""Random weights in any fused format, made without quantizing."""

from collections.abc import Sequence
from math import floor, log2, prod

import torch

from tilewave.formats.qtensor import QTensor, laid_out, over_blocks, planes_of
from tilewave.formats.table import named

_DISTINCT_BLOCKS = 8191  # on a CPU, which draws slowly. It is a prime, so that rows seldom repeat


def random_blocks(shape: Sequence[int], format: str, device: torch.device, seed: int = 0, gain: float = 1.0) -> QTensor:
    """Random codes, with scales that keep a matmul about `gain` times as large as its input."""
    kind, gain = named(format), gain / shape[-1] ** 0.5
    if device.type != "cpu" or kind.row_scale:
        return laid_out(_in_planes(shape, format, device, seed, gain), is_raw=device.type == "cpu")
    count = prod(shape) // kind.block
    distinct = _in_planes([min(count, _DISTINCT_BLOCKS), kind.block], format, device, seed, gain).to_ggml()
    return over_blocks(distinct.repeat(-(-count // _DISTINCT_BLOCKS), 1)[:count], kind, shape)


def _in_planes(shape: Sequence[int], format: str, device: torch.device, seed: int, deviation: float) -> QTensor:
    kind, tensor = named(format), QTensor.zeros(shape, format, device=device)
    if device.type == "meta":
        return tensor
    source, planes = torch.Generator(device).manual_seed(seed), planes_of(tensor)
    for plane in planes.values():
        plane.view(torch.uint8).random_(generator=source)
    if kind.float_codes:  # with no NaN, and a deviation of about 90
        codes, scales = planes["low"].view(torch.uint8), planes["scales"].view(torch.float32)
        codes.bitwise_and_(0x9F).add_(0x50)
        scales.uniform_(deviation / 120, deviation / 60, generator=source)
        if kind.row_scale:
            scales[..., 1:] = scales[..., :1]
        return tensor
    if kind.float_subs:
        planes["subs"].view(torch.uint8).random_(1, 4, generator=source)
        return tensor
    if kind.subs:
        planes["subs"].view(torch.int8).random_(0 if kind.has_offset else -15, 16, generator=source)
    spread = max(map(abs, kind.table), default=2 ** max(kind.bits - 1, 0)) * (8 if kind.subs else 1)
    if kind.lattice:
        spread = max(kind.lattice.levels) * kind.lattice.gain * 2**kind.lattice.sub_bits
    spread /= deviation
    if kind.exponent_scale:
        planes["scales"].random_(2, generator=source).add_(127 - floor(log2(spread)))
        return tensor
    factors = planes["scales"].view(torch.float16).uniform_(1 / spread, 2 / spread, generator=source)
    if kind.has_offset:  # which centres the values
        factors[..., 1::2] = factors[..., ::2] * (2**kind.bits - 1) / (2 if kind.subs else -2)
    return tensor
