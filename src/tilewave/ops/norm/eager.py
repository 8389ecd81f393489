"""The `torch` back end of `rms_norm`."""

import torch
from torch.nn.functional import rms_norm, silu

from tilewave.ops.norm.problem import Norm
from tilewave.runtime.tensor_spec import Tensors


def run(problem: Norm, tensors: Tensors) -> None:
    values = tensors["x"].to(torch.float32, copy=True)
    if problem.epsilon is not None:
        values = rms_norm(values, problem.x.shape[-1:], None, problem.epsilon)
    if problem.weight:
        values *= tensors["weight"]
    if problem.gate:
        values *= (torch.sigmoid if problem.sigmoid else silu)(tensors["gate"].float())
    if problem.residual:
        values += tensors["residual"]
    if problem.scale:
        values *= tensors["scale"]
    tensors["out"].copy_(values)
