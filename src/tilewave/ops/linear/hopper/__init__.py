"""The `hopper` back end of `linear`: weights are decoded in registers, straight into wgmma's left operand."""

from dataclasses import replace
from functools import partial
from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tilewave.ops.linear import epilogue, planning, portable, tiles
from tilewave.ops.linear.gemm import Work
from tilewave.ops.linear.hopper.kernel import CHUNK, gemm_hopper
from tilewave.ops.linear.hopper.rotation import add_rotation
from tilewave.ops.linear.problem import MOST_FUSED_WEIGHTS, Matmul
from tilewave.runtime.launch import Launch, Plan, options
from tilewave.runtime.tensor_spec import FP8, QTensorSpec, TensorSpec
from tilewave.target import KIB, Target


def declines(problem: Matmul, target: Target) -> str:
    if reason := declines_types(problem.x, problem.weights, target) or portable.declines(problem, target):
        return reason
    if portable.one_row_strip(problem, target):
        return "one row is faster on integer dot products"
    if len(problem.weights) > MOST_FUSED_WEIGHTS:
        return f"it takes up to {MOST_FUSED_WEIGHTS} weights"
    return planning.declines_layout(problem)


def declines_types(x: TensorSpec, weights: list[TensorSpec], target: Target) -> str:
    return (
        planning.declines_types(x, weights) if target.capability == 90 else f"it needs sm_90, and this is {target.name}"
    )


def plan(problem: Matmul, target: Target) -> Plan:
    if problem.rows <= tiles.SKINNY_ROWS_BESIDE_WGMMA and (tile := portable.skinny_tile(problem, target)):
        return portable.plan_skinny(problem, target, tile)
    rounding = planning.rounding_for(problem.weights, problem.x, target) if problem.rounds else ""
    if rounding == planning.INTEGERS and tiles.rotates(problem):
        return _plan_rotated(problem, target)
    in_fp8 = rounding == planning.FP8 and problem.rounds is True and problem.rows > tiles.FP8_ROWS
    tile, splits = tiles.wgmma(problem, target, in_fp8)

    def launch(x: Any, work: Work) -> Launch:
        if in_fp8:
            return _launch(
                "hopper_fp8_gemm", problem, target, tile, splits, replace(x.codes, dtype=FP8), x.scales, work
            )
        return _launch("hopper_gemm", problem, target, tile, splits, x, None, work)

    return planning.fused(problem, target, tile, launch, splits, planning.FP8 if in_fp8 else "")


def _plan_rotated(problem: Matmul, target: Target) -> Plan:
    plan = Plan([])
    rotated, x = add_rotation(plan, problem, target)
    tile, splits = tiles.wgmma(rotated, target, in_bytes=True)
    launch = partial(_launch, "hopper_int8_gemm", rotated, target, tile, splits, x.codes, x.scales)
    return planning.add_matmul(plan, rotated, target, tile, launch, splits)


def _launch(
    name: str,
    problem: Matmul,
    target: Target,
    tile: tiles.Tile,
    splits: int,
    x: TensorSpec,
    scales: TensorSpec | None,
    work: Work,
) -> Launch:
    sources = descriptors(x, problem.weights, tile) + [None] * 2 * (MOST_FUSED_WEIGHTS - len(problem.weights))
    operands = (epilogue.matrices(problem), work, epilogue.output(problem), scales)
    arguments = (*sources, *operands, stages(tile, problem.weights, x, target))
    grid = (tile.count(problem), splits)
    return Launch(name, gemm_hopper, grid, arguments, kernel_options(tile, target), str(tile), True)


def stages(tile: tiles.Tile, weights: list[TensorSpec], x: TensorSpec, target: Target) -> int:
    """As many of the tile's as fit in shared memory."""
    bits = max(weight.format.bits for weight in weights if isinstance(weight, QTensorSpec))
    stage_bytes = tile.step * (tile.columns * bits // 8 + x.dtype.itemsize * tile.rows)
    return max(2, min(tile.stages, (target.shared_bytes // tile.resident - 2 * KIB) // stage_bytes))


def kernel_options(tile: tiles.Tile, target: Target) -> dict[str, Any]:
    """The copier counts as a whole warpgroup. A program of two warpgroups can use no more than half the registers."""
    resident = max(tile.resident, 8 // tile.warps)
    return options(target, tile.warps) | {"maxnreg": 2048 // ((tile.warps + 4) * resident) // 8 * 8}


def descriptors(x: TensorSpec, weights: list[TensorSpec], tile: tiles.Tile) -> list[Any]:
    """Of x for each part of a tile's rows, and then of each weight's low and high codes."""
    parts = [_descriptor(x, rows, CHUNK.value) for rows in (256, 128, 64, 32, 16) if tile.rows & rows]
    return [*parts, None, None][:3] + [
        plane and _descriptor(plane, tile.columns // 2, plane.shape[1] * tile.step // x.shape[1])
        for weight in weights
        for plane in planning.code_planes(weight)
    ]


def _descriptor(spec: TensorSpec, rows: int, width: int) -> Any:
    """TMA gives zeros for whatever a box holds beyond the tensor."""
    size = width * spec.dtype.itemsize
    layout = gl.NVMMASharedLayout(min(size, 128) if size > 16 else 0, 8 * spec.dtype.itemsize)
    return TensorDescriptor(
        spec, list(spec.shape), [spec.strides[0] or spec.shape[1] + -spec.shape[1] % 8, 1], [rows, width], layout
    )
