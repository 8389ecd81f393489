"""The `torch` back end of the rotary embedding."""

import math

import torch
from torch import Tensor

from tilewave.ops.rope.problem import Rotate, Rotation
from tilewave.runtime.tensor_spec import Tensors


def run(problem: Rotate, tensors: Tensors) -> None:
    rotate(tensors["x"], tensors["out"], problem.rotation, angles(problem.rotation, tensors))


def angles(rotation: Rotation, tensors: Tensors) -> tuple[Tensor, Tensor]:
    """Cosines and sines, times the gain, as [..., T, 1, pairs]."""
    positions = tensors["positions"].as_strided(rotation.positions.shape, rotation.positions.strides)
    turns, axes = tensors["table"].unbind(-2)
    each = positions[0, ..., None] if len(positions) == 1 else positions.movedim(0, -1)[..., axes % len(positions)]
    angle = ((each * turns) >> 32).float().unsqueeze(-2) * ((-2 if rotation.inverse else 2) * math.pi / 2**32)
    cos, sin = angle.cos(), angle.sin()
    return (cos, sin) if rotation.gain == 1 else (cos * rotation.gain, sin * rotation.gain)


def rotate(x: Tensor, out: Tensor, rotation: Rotation, cos_sin: tuple[Tensor, Tensor]) -> None:
    (cos, sin), pairs, end = cos_sin, rotation.pairs, 2 * rotation.pairs
    first, second = (slice(0, end, 2), slice(1, end, 2)) if rotation.neighbours else (slice(pairs), slice(pairs, end))
    a, b = x[..., first], x[..., second]
    out[..., first], out[..., second] = torch.addcmul(a * cos, b, sin, value=-1), torch.addcmul(a * sin, b, cos)
    if end < x.shape[-1] and out is not x:
        out[..., end:] = x[..., end:]
