"""The `cpu` back end of `rms_norm`."""

from math import prod

from tilewave.kernels.cpu import maths
from tilewave.ops.norm.problem import Norm
from tilewave.runtime.cpu.arrays import Array, unravel, vectors
from tilewave.runtime.cpu.ir import Value
from tilewave.runtime.cpu.tasks import CpuPlan, Share, over_rows


def plan(problem: Norm) -> CpuPlan:
    x, scale = problem.x, problem.scale and problem.scale.for_each_head(1)
    arguments = x, problem.weight, problem.epsilon, problem.gate, problem.sigmoid, problem.residual, scale, problem.out
    return CpuPlan([over_rows(rms_norm, prod(x.shape[:-1]), x.shape[-1], *arguments)])


def rms_norm(
    item: Value,
    share: Share,
    x: Array,
    weight: Array | None,
    epsilon: Value | None,
    gate: Array | None,
    sigmoid: bool,
    residual: Array | None,
    scale: Array | None,
    out: Array,
) -> None:
    for index in share.of(item):
        row = unravel(index, x.shape[:-1])
        factor = 1.0 if epsilon is None else maths.inverse_rms(x[row], x.shape[-1], epsilon)
        for lanes in vectors(x.shape[-1]):
            values = x[row][lanes] * factor
            if weight:
                values *= weight[lanes]
            if gate:
                values *= (maths.sigmoid if sigmoid else maths.silu)(gate[row][lanes])
            if residual:
                values += residual[row][lanes]
            out[row][lanes] = values * scale[0] if scale else values
