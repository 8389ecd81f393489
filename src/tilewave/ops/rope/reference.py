"""The rotary embedding as the plain formula in float64. Reads only the fields of the spec."""

import math

import torch
from torch import Tensor

from tilewave.ops.rope.spec import Rope


def rotate(x: Tensor, positions: Tensor, spec: Rope) -> Tensor:
    """x [..., T, H, D] on the CPU; positions [..., T], or [axes, ..., T] with sections."""
    pairs = spec.dims if spec.mode == "vision" else spec.dims // 2
    pair = step = torch.arange(pairs)
    position = positions[..., None]
    if spec.sections is not None:
        sections = torch.tensor(spec.sections)
        ends, slot = sections.cumsum(0), pair % sections.sum()
        axis = torch.searchsorted(ends, slot, right=True)
        if spec.mode == "vision":
            step = slot - (ends - sections)[axis]
        if spec.mode == "imrope":
            axis = torch.where(slot < 3 * sections[slot % 3], slot % 3, 3)
        position = positions.movedim(0, -1)[..., axis % len(positions)]

    mix, gain = torch.zeros(pairs, dtype=torch.float64), spec.attn_factor
    if spec.ext_factor:
        turns = torch.tensor([spec.beta_fast, spec.beta_slow], dtype=torch.float64)
        low, high = spec.dims * (spec.original_context / (2 * math.pi * turns)).log() / (2 * math.log(spec.base))
        low, high = (low.floor(), high.ceil()) if spec.round_ramp else (low, high)
        low, high = low.clamp(min=0), high.clamp(max=spec.dims - 1)
        mix = spec.ext_factor * (1 - ((pair - low) / (high - low).clamp(min=0.001)).clamp(0, 1))
        gain *= 1 + 0.1 * math.log(1 / spec.freq_scale)
    factors = torch.tensor(spec.freq_factors or 1.0, dtype=torch.float64)
    angle = position * spec.base ** (-2 * step.double() / spec.dims) / factors * (spec.freq_scale * (1 - mix) + mix)

    first, second = (2 * pair, 2 * pair + 1) if spec.mode == "normal" else (pair, pair + pairs)
    out = x.to(torch.float64, copy=True)
    turned = torch.complex(out[..., first], out[..., second]) * gain * torch.exp(1j * angle[..., None, :])
    out[..., first], out[..., second] = turned.real, turned.imag
    return out
