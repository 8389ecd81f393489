"""The `triton` back end of `rms_norm`."""

from math import prod

import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, load_floats, row_start, rows, store_rows, unravel
from tilewave.kernels.numbers import scaled
from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.norm.problem import Norm
from tilewave.runtime.launch import Launch, Plan, ceil_div, options, power_of_two
from tilewave.target import Target


def plan(problem: Norm, target: Target) -> Plan:
    *leading, size = problem.x.shape
    block = power_of_two(size)
    step = max(1024 // block, 1)
    weight = problem.weight and problem.weight.unsqueeze(0)
    operands = (spec and rows(spec) for spec in (problem.x, weight, problem.gate, problem.residual, problem.out))
    sizes = (tuple(leading), prod(leading), size, block, step, target.has_pdl)
    warps = min(max(block // 16, 128), 1024) // target.wave_size
    arguments = (*operands, problem.scale, problem.epsilon, problem.sigmoid, *sizes)
    return Plan([Launch("norm", norm, (ceil_div(prod(leading), step),), arguments, options(target, warps))])


@triton.jit
def norm(
    x: Rows,
    weight: Rows,
    gate: Rows,
    residual: Rows,
    out: Rows,
    scale: tl.tensor,
    epsilon: tl.tensor,
    SIGMOID: tl.constexpr,
    leading: tl.tuple,
    count: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A program takes STEP rows, whole."""
    row, channels = tl.program_id(0) * STEP + tl.arange(0, STEP), tl.arange(0, BLOCK)
    pdl_wait(USE_PDL)
    place, valid = unravel(row, leading), row < count
    values = load_floats(x, place, valid, channels, SIZE)
    if epsilon is not None:
        values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + epsilon)
    if weight is not None:
        values *= load_floats(weight, (row * 0,), None, channels, SIZE)
    if gate is not None:
        gates = load_floats(gate, place, valid, channels, SIZE)
        values *= (1.0 if SIGMOID else gates) / (1 + tl.exp(-gates))
    if residual is not None:
        values += load_floats(residual, place, valid, channels, SIZE)
    store_rows(out, row_start(out, place), valid, channels, SIZE, scaled(values, scale))
