"""The `triton` back end of `rms_norm`."""

from math import prod

import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, load_floats, row_start, rows, store_rows, unravel
from tilewave.kernels.numbers import scaled
from tilewave.kernels.overlap import pdl_wait, prefetch_gains
from tilewave.ops.norm.problem import Norm
from tilewave.runtime.launch import Launch, Plan, ceil_div, options, power_of_two
from tilewave.target import Target


def plan(problem: Norm, target: Target) -> Plan:
    *leading, size = problem.x.shape
    block = power_of_two(size)
    step = max(1024 // block, 1)
    by_head = problem.weight is not None and problem.weight.ndim > 1
    weight = problem.weight if by_head else problem.weight and problem.weight.unsqueeze(0)
    operands = (spec and rows(spec) for spec in (problem.x, weight, problem.gate, problem.residual, problem.out))
    sizes = (tuple(leading), prod(leading), size, block, step, target.has_pdl)
    warps = min(max(block // 16, 128), 1024) // target.wave_size
    arguments = (*operands, problem.scale, problem.epsilon, problem.gating, problem.gates_first, by_head, *sizes)
    return Plan([Launch("norm", norm, (ceil_div(prod(leading), step),), arguments, options(target, warps))])


@triton.jit
def _activated(gates: tl.tensor, GATING: tl.constexpr) -> tl.tensor:
    if GATING == "relu":
        return tl.where(gates < 0, 0.0, gates)
    else:
        return (1.0 if GATING == "sigmoid" else gates) / (1 + tl.exp(-gates))


@triton.jit
def norm(
    x: Rows,
    weight: Rows,
    gate: Rows,
    residual: Rows,
    out: Rows,
    scale: tl.tensor,
    epsilon: tl.tensor,
    GATING: tl.constexpr,
    GATES_FIRST: tl.constexpr,
    BY_HEAD: tl.constexpr,
    leading: tl.tuple,
    count: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A program takes STEP rows, whole."""
    row, channels = tl.program_id(0) * STEP + tl.arange(0, STEP), tl.arange(0, BLOCK)
    if weight is not None:
        prefetch_gains(weight.base, SIZE, USE_PDL)
    pdl_wait(USE_PDL)
    place, valid = unravel(row, leading), row < count
    values = load_floats(x, place, valid, channels, SIZE)
    if GATES_FIRST:
        values *= _activated(load_floats(gate, place, valid, channels, SIZE), GATING)
    if epsilon is not None:
        values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + epsilon)
    if weight is not None:
        values *= load_floats(weight, (row % leading[-1] if BY_HEAD else row * 0,), None, channels, SIZE)
    if gate is not None and not GATES_FIRST:
        values *= _activated(load_floats(gate, place, valid, channels, SIZE), GATING)
    if residual is not None:
        values += load_floats(residual, place, valid, channels, SIZE)
    store_rows(out, row_start(out, place), valid, channels, SIZE, scaled(values, scale))
