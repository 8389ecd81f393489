"""The `torch` back end of `rms_norm`."""

import torch
from torch.nn import functional

from tilewave.ops.norm.problem import Norm
from tilewave.runtime.tensor_spec import Tensors


def run(problem: Norm, tensors: Tensors) -> None:
    values = tensors["x"].to(torch.float32, copy=True)
    gates = getattr(functional, problem.gating)(tensors["gate"].float()) if problem.gate else 1
    if problem.gates_first:
        values *= gates
    if problem.epsilon is not None:
        values = functional.rms_norm(values, problem.x.shape[-1:], None, problem.epsilon)
    if problem.weight:
        values *= tensors["weight"]
    if problem.gate and not problem.gates_first:
        values *= gates
    if problem.residual:
        values += tensors["residual"]
    if problem.scale:
        values *= tensors["scale"]
    tensors["out"].copy_(values)
