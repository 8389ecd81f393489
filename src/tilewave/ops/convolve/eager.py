"""The `torch` back end of `convolve`."""

import torch
from torch.nn.functional import silu

from tilewave.ops.convolve.problem import UNIT_EPSILON, Convolution
from tilewave.runtime.tensor_spec import Tensors


def run(problem: Convolution, tensors: Tensors) -> None:
    x, weight, state = tensors["x"], tensors["weight"], tensors["state"]
    settings = problem.settings
    values = torch.zeros_like(x, dtype=torch.float32)
    for place, slot, kept in problem.sequences.each(tensors):
        history = torch.cat([state[slot], x[place]], 1)
        length = x[place].shape[1]
        values[place] += tensors.get("bias", 0)
        for tap, factors in enumerate(weight):
            values[place].addcmul_(history[:, tap : tap + length], factors)
        state[slot] = history[:, min(kept, length) :][:, : len(weight) - 1]
    if settings.silu:
        silu(values, inplace=True)
    if settings.unit_heads:
        heads = values[..., : settings.unit_heads * settings.head_size].unflatten(2, (-1, settings.head_size))
        heads *= (heads.square().sum(3, keepdim=True) + UNIT_EPSILON).rsqrt()
    tensors["out"].copy_(values)
