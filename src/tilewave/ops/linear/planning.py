"""Puts a matmul's launches in order, for both kernel back ends: the norm, the matmul, and `finish` if needed."""

from collections.abc import Callable

import torch
import triton.language as tl

from tilewave.kernels.addressing import rows
from tilewave.kernels.dequantize import stored
from tilewave.ops.linear import epilogue
from tilewave.ops.linear.eager import matmul
from tilewave.ops.linear.gemm import Work
from tilewave.ops.linear.problem import Matmul
from tilewave.ops.linear.prologue import rms_norm, unpack
from tilewave.ops.linear.tiles import MAX_SPLITS, Tile
from tilewave.runtime.launch import HostCall, Launch, Plan, ceil_div, options, power_of_two
from tilewave.runtime.tensor_spec import QTensorSpec, TensorSpec
from tilewave.target import Target

_UNPACKED_TILE = (4, 1024)
_UNPACKED_BYTES = 192 * 2**20


def fused(
    problem: Matmul, target: Target, tile: Tile, launch: Callable[[TensorSpec, Work], Launch], splits: int
) -> Plan:
    """`launch` makes the matmul's own from x and the work."""
    plan = Plan([])
    x = _normed(problem, target, plan)
    deferred = splits > 1 or (problem.gated and len(problem.weights) > 1)
    parts = epilogue.parts(problem, splits if deferred else 0, torch.float32)
    split_steps = ceil_div(tile.steps(problem), splits)
    sizes = map(tl.constexpr, (tile.columns, tile.rows, tile.step))
    plan.launches.append(launch(x, Work(problem.inputs // 32, split_steps, parts, int(deferred), *sizes)))
    plan.scratch.append(parts)
    if deferred:
        plan.launches.append(_finish(problem, target, parts))
    return plan


def by_vendor(problem: Matmul, target: Target) -> Plan:
    """The vendor's matmul, on plain weights or on a bounded part of the others at a time."""
    plan = Plan([])
    x = _normed(problem, target, plan)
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


def normed_x(problem: Matmul) -> TensorSpec:
    """What the matmul itself reads."""
    return TensorSpec.new("normed", problem.x.shape, problem.x.dtype) if problem.norm else problem.x


def _normed(problem: Matmul, target: Target, plan: Plan) -> TensorSpec:
    x = normed_x(problem)
    if problem.norm:
        block = power_of_two(problem.inputs)
        operands = (rows(problem.x), rows(problem.norm.unsqueeze(0)), rows(x), problem.epsilon)
        warps = min(max(block // 16, 128), 1024) // target.wave_size
        arguments = (*operands, problem.inputs, block, target.has_pdl)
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
