"""Puts a matmul's launches in order, for both kernel back ends: the norm, the matmul, and `finish` if needed."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
import triton.language as tl

from tilewave.kernels.addressing import rows
from tilewave.kernels.dequantize import stored
from tilewave.kernels.numbers import INTERPRETED
from tilewave.ops.linear import epilogue
from tilewave.ops.linear.eager import matmul
from tilewave.ops.linear.gemm import Work
from tilewave.ops.linear.problem import Matmul
from tilewave.ops.linear.prologue import INTERLEAVED_ROWS, Rounded, rms_norm, round_rows, unpack
from tilewave.ops.linear.tiles import MAX_SPLITS, Tile
from tilewave.runtime.launch import HostCall, Launch, Plan, ceil_div, options, power_of_two
from tilewave.runtime.tensor_spec import QTensorSpec, TensorSpec
from tilewave.target import Target

FP8, INTEGERS = "x in FP8", "x in 8-bit integers"

_MOST_ROUNDED_INPUTS = 2**15  # which one program holds
_UNPACKED_TILE = (4, 1024)
_UNPACKED_BYTES = 192 * 2**20


def fused(
    problem: Matmul, target: Target, tile: Tile, launch: Callable[[Any, Work], Launch], splits: int, rounding: str = ""
) -> Plan:
    """`launch` makes the matmul's own from the work and from x, which is `Rounded` if there is a `rounding`."""
    plan = Plan([])
    x: TensorSpec | Rounded
    if rounding:
        x = add_rounding(plan, problem.x, rounding, target, problem.norm, problem.epsilon)
    else:
        x = add_norm(plan, problem, target)
    return add_matmul(plan, problem, target, tile, partial(launch, x), splits)


def add_matmul(
    plan: Plan, problem: Matmul, target: Target, tile: Tile, launch: Callable[[Work], Launch], splits: int
) -> Plan:
    deferred = splits > 1 or (problem.gated and len(problem.weights) > 1)
    parts = epilogue.parts(problem, splits if deferred else 0, torch.float32)
    split_steps = ceil_div(tile.steps(problem), splits)
    sizes = map(tl.constexpr, (tile.columns, tile.rows, tile.step))
    plan.launches.append(launch(Work(problem.inputs // 32, split_steps, parts, int(deferred), *sizes)))
    plan.scratch.append(parts)
    if deferred:
        plan.launches.append(_finish(problem, target, parts))
    return plan


def by_vendor(problem: Matmul, target: Target) -> Plan:
    """The vendor's matmul, on plain weights or on a bounded part of the others at a time."""
    plan = Plan([])
    x = add_norm(plan, problem, target)
    finishes = problem.bias or problem.gated or problem.residual
    sums = TensorSpec.new("sums", (problem.rows, problem.columns), x.dtype) if finishes else problem.out
    step = max(1, _UNPACKED_BYTES // (problem.inputs * x.dtype.itemsize))
    most = max(weight.shape[0] if isinstance(weight, QTensorSpec) else 0 for weight in problem.weights)
    unpacked = TensorSpec.new("unpacked", (min(step, most), problem.inputs), x.dtype)
    if most:
        plan.scratch.append(unpacked)
    for weight, column in zip(problem.weights, problem.first_columns, strict=True):
        if not isinstance(weight, QTensorSpec):
            plan.host_calls.append(HostCall(len(plan.launches), matmul, (x, weight, sums, column, weight.shape[0])))
            continue
        for first in range(0, weight.shape[0], step):
            count = min(step, weight.shape[0] - first)
            plan.launches.append(_unpack(weight, first, count, unpacked, target))
            plan.host_calls.append(HostCall(len(plan.launches), matmul, (x, unpacked, sums, column + first, count)))
    if finishes:
        plan.scratch.append(sums)
        plan.launches.append(_finish(problem, target, sums.unsqueeze(0)))
    return plan


def rounding_for(weights: list[TensorSpec], x: TensorSpec, target: Target) -> str:
    """What x can be rounded to for the chip's 8-bit matrix instructions: FP8, INTEGERS, or nothing."""
    has_layouts = not INTERPRETED and (target.family == "rdna4" or not target.is_amd)
    if not has_layouts or declines_types(x, weights) or x.shape[-1] > _MOST_ROUNDED_INPUTS:
        return ""
    formats = [weight.format for weight in weights if isinstance(weight, QTensorSpec)]
    if all(format.float_codes for format in formats):
        return FP8 if target.has_fp8 else ""
    return INTEGERS if all(format.has_integers and not format.lattice for format in formats) else ""


def add_rounding(
    plan: Plan, x: TensorSpec, rounding: str, target: Target, norm: TensorSpec | None = None, epsilon: float = 0.0
) -> Rounded:
    *leading, size = x.shape
    count, block = prod(leading), power_of_two(size)
    codes = TensorSpec.new("codes", (count, size), torch.int8)
    shape = 1 if rounding == FP8 else size // 32, count
    scales = TensorSpec.new("scales", shape, torch.float32)
    rounded = Rounded(codes, scales, count, tl.constexpr(rounding == FP8))
    gains = norm and rows(norm.unsqueeze(0))
    arguments = (rows(x), tuple(leading), gains, rounded, epsilon, size, block, target.has_pdl)
    warps = min(max(block // 32, 128), 1024) // target.wave_size
    plan.launches.append(Launch("round_rows", round_rows, (count,), arguments, options(target, warps), rounding))
    plan.scratch.extend([codes, scales])
    return rounded


def normed_x(problem: Matmul) -> TensorSpec:
    """What the matmul itself reads."""
    return TensorSpec.new("normed", problem.x.shape, problem.x.dtype) if problem.norm else problem.x


def add_norm(plan: Plan, problem: Matmul, target: Target, *, interleaves: bool = False) -> TensorSpec:
    x = normed_x(problem)
    if interleaves:
        x = TensorSpec.new(x.name, (INTERLEAVED_ROWS.value, problem.inputs + -problem.inputs % 128), x.dtype)
    if problem.norm:
        block = power_of_two(problem.inputs)
        operands = (rows(problem.x), rows(problem.norm.unsqueeze(0)), rows(x), problem.epsilon)
        warps = min(max(block // 16, 128), 1024) // target.wave_size
        arguments = (*operands, problem.inputs, block, interleaves, target.has_pdl)
        plan.launches.append(Launch("rms_norm", rms_norm, (problem.rows,), arguments, options(target, warps)))
        plan.scratch.append(x)
    return x


def _unpack(weight: TensorSpec, first: int, count: int, unpacked: TensorSpec, target: Target) -> Launch:
    (height, width), inputs = _UNPACKED_TILE, weight.shape[1]
    grid = (ceil_div(count, height) * ceil_div(inputs, width),)
    arguments = (stored(weight), rows(unpacked), first, count, inputs // 32, height, width, target.has_pdl)
    return Launch("unpack", unpack, grid, arguments, options(target, 4, resident=4), "before PyTorch's matmul")


def _finish(problem: Matmul, target: Target, parts: TensorSpec) -> Launch:
    splits, summed = parts.shape[0], parts.dtype == torch.float32
    block = 512 if summed else 2048
    grid = (problem.rows * ceil_div(problem.out.shape[1], block),)
    arguments = (parts, splits, epilogue.output(problem), MAX_SPLITS if summed else 1, block, target.has_pdl)
    return Launch("finish", epilogue.finish, grid, arguments, options(target, 4), f"{splits} splits")


def declines_types(x: TensorSpec, weights: list[TensorSpec]) -> str:
    """For the kernels in Gluon, as are the next two."""
    if x.dtype.itemsize != 2:
        return "it takes x in float16 or bfloat16"
    if not all(isinstance(weight, QTensorSpec) and weight.format.bits for weight in weights):
        return "it takes weights in blocks, but not tq1_0"
    return ""


def declines_layout(problem: Matmul) -> str:
    planes = [plane for weight in problem.weights for plane in code_planes(weight) if plane]
    return declines_rows([normed_x(problem), *planes])


def declines_rows(sources: list[TensorSpec]) -> str:
    for source in sources:
        in_vectors = source.aligned and source.vector * source.dtype.itemsize == 16 and source.strides[-1] == 1
        if not (in_vectors and source.numel and (source.strides[0] or source.shape[0] == 1)):
            return f"{source.name} is empty, or its rows are not contiguous and aligned to 16 bytes"
    return ""


def code_planes(weight: TensorSpec) -> tuple[TensorSpec, TensorSpec | None]:
    assert isinstance(weight, QTensorSpec)
    return weight.planes["low"], weight.planes.get("high")
