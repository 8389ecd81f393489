"""The `cpu` back end of `rms_norm`."""

from math import prod

from tilewave.kernels.cpu import maths
from tilewave.ops.norm.problem import Gating, Norm
from tilewave.runtime.cpu import ir
from tilewave.runtime.cpu.arrays import Array, unravel, vectors
from tilewave.runtime.cpu.ir import Value
from tilewave.runtime.cpu.tasks import CpuPlan, Share, over_rows

_GATINGS = {"silu": maths.silu, "sigmoid": maths.sigmoid, "relu": lambda gates: ir.maximum(0.0, gates)}


def plan(problem: Norm) -> CpuPlan:
    x, scale = problem.x, problem.scale and problem.scale.for_each_head(1)
    arguments = (
        x,
        problem.weight,
        problem.epsilon,
        problem.gate,
        problem.gating,
        problem.gates_first,
        problem.residual,
        scale,
        problem.out,
    )
    return CpuPlan([over_rows(rms_norm, prod(x.shape[:-1]), x.shape[-1], *arguments)])


def rms_norm(
    item: Value,
    share: Share,
    x: Array,
    weight: Array | None,
    epsilon: Value | None,
    gate: Array | None,
    gating: Gating,
    gates_first: bool,
    residual: Array | None,
    scale: Array | None,
    out: Array,
) -> None:
    size = x.shape[-1]
    for index in share.of(item):
        row = unravel(index, x.shape[:-1])
        source = x[row]
        if gate and gates_first:
            for lanes in vectors(size):
                out[row][lanes] = source[lanes] * _GATINGS[gating](gate[row][lanes])
            source = out[row]
        factor = 1.0 if epsilon is None else maths.inverse_rms(source, size, epsilon)
        for lanes in vectors(size):
            values = source[lanes] * factor
            if weight:
                values *= weight[row[-1], lanes] if len(weight.shape) > 1 else weight[lanes]
            if gate and not gates_first:
                values *= _GATINGS[gating](gate[row][lanes])
            if residual:
                values += residual[row][lanes]
            out[row][lanes] = values * scale[0] if scale else values
