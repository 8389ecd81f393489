"""The `hopper` back end of `linear`: weights are decoded in registers, straight into wgmma's left operand."""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tilewave.kernels.addressing import rows
from tilewave.ops.linear import epilogue, planning, portable, tiles
from tilewave.ops.linear.gemm import Work
from tilewave.ops.linear.hopper.kernel import CHUNK, gemm_hopper
from tilewave.ops.linear.hopper.skinny import skinny_gemm
from tilewave.ops.linear.problem import Matmul
from tilewave.runtime.launch import Launch, Plan, options
from tilewave.runtime.tensor_spec import QTensorSpec, TensorSpec
from tilewave.target import KIB, Target

_MATRICES = 3  # as many as Q, K and V


def declines(problem: Matmul, target: Target) -> str:
    if reason := declines_types(problem.x, problem.weights, target) or portable.declines(problem, target):
        return reason
    if portable.one_row_strip(problem, target):
        return "one row is faster on integer dot products"
    if len(problem.weights) > _MATRICES:
        return f"it takes up to {_MATRICES} weights"
    planes = [plane for weight in problem.weights for plane in code_planes(weight) if plane]
    return declines_layout([planning.normed_x(problem), *planes])


def declines_types(x: TensorSpec, weights: list[TensorSpec], target: Target) -> str:
    if target.capability != 90:
        return f"it needs sm_90, and this is {target.name}"
    if x.dtype.itemsize != 2:
        return "it takes x in float16 or bfloat16"
    if not all(isinstance(weight, QTensorSpec) and weight.format.bits for weight in weights):
        return "it takes weights in blocks, but not tq1_0"
    return ""


def declines_layout(sources: list[TensorSpec]) -> str:
    for source in sources:
        in_vectors = source.aligned and source.vector * source.dtype.itemsize == 16 and source.strides[-1] == 1
        if not (in_vectors and source.numel and (source.strides[0] or source.shape[0] == 1)):
            return f"{source.name} is empty, or its rows are not contiguous and aligned to 16 bytes"
    return ""


def plan(problem: Matmul, target: Target) -> Plan:
    if tile := tiles.skinny(problem, target):
        return _plan_skinny(problem, target, tile)
    tile, splits = tiles.wgmma(problem, target)

    def launch(x: TensorSpec, work: Work) -> Launch:
        sources = descriptors(x, problem.weights, tile) + [None] * 2 * (_MATRICES - len(problem.weights))
        operands = (epilogue.matrices(problem), work, epilogue.output(problem))
        arguments = (*sources, *operands, stages(tile, problem.weights, target))
        grid = (tile.count(problem), splits)
        return Launch("hopper_gemm", gemm_hopper, grid, arguments, kernel_options(tile, target), str(tile), True)

    return planning.fused(problem, target, tile, launch, splits)


def stages(tile: tiles.Tile, weights: list[TensorSpec], target: Target) -> int:
    """As many of the tile's as fit in shared memory."""
    bits = max(weight.format.bits for weight in weights if isinstance(weight, QTensorSpec))
    stage_bytes = tile.step * (tile.columns * bits // 8 + 2 * tile.rows)
    return max(2, min(tile.stages, (target.shared_bytes // tile.resident - 2 * KIB) // stage_bytes))


def kernel_options(tile: tiles.Tile, target: Target) -> dict[str, Any]:
    return options(target, tile.warps) | {"maxnreg": 2048 // ((tile.warps + 4) * tile.resident) // 8 * 8}


def descriptors(x: TensorSpec, weights: list[TensorSpec], tile: tiles.Tile) -> list[Any]:
    """Of x, and then of each weight's low and high codes."""
    return [_descriptor(x, tile.rows, CHUNK.value)] + [
        plane and _descriptor(plane, tile.columns // 2, plane.shape[1] * tile.step // x.shape[1])
        for weight in weights
        for plane in code_planes(weight)
    ]


def _plan_skinny(problem: Matmul, target: Target, tile: tiles.Tile) -> Plan:
    def launch(x: TensorSpec, work: Work) -> Launch:
        arguments = (epilogue.matrices(problem), rows(x), work, epilogue.output(problem), tile.stages)
        settings = options(target, tile.warps, resident=tile.resident)
        return Launch("skinny_gemm", skinny_gemm, (tile.count(problem),), arguments, settings, str(tile), True)

    return planning.fused(problem, target, tile, launch, splits=1)


def code_planes(weight: TensorSpec) -> tuple[TensorSpec, TensorSpec | None]:
    assert isinstance(weight, QTensorSpec)
    return weight.planes["low"], weight.planes.get("high")


def _descriptor(spec: TensorSpec, rows: int, width: int) -> Any:
    """TMA gives zeros for whatever a box holds beyond the tensor."""
    size = width * spec.dtype.itemsize
    layout = gl.NVMMASharedLayout(min(size, 128) if size > 16 else 0, 8 * spec.dtype.itemsize)
    return TensorDescriptor(
        spec, list(spec.shape), [spec.strides[0] or spec.shape[1] + -spec.shape[1] % 8, 1], [rows, width], layout
    )
