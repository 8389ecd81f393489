"""The `triton` back end of `linear`."""

from typing import Any

import triton.language as tl

from tilewave.kernels.addressing import rows
from tilewave.kernels.numbers import INTERPRETED
from tilewave.ops.linear import epilogue, planning, tiles
from tilewave.ops.linear.gemm import Work, gemm
from tilewave.ops.linear.gemv import gemv
from tilewave.ops.linear.problem import Matmul
from tilewave.ops.linear.rounded import rounded_gemm
from tilewave.ops.linear.row import GROUP, Row
from tilewave.ops.linear.skinny import skinny_gemm
from tilewave.runtime.launch import Launch, Plan, options, power_of_two
from tilewave.runtime.tensor_spec import FP8, VECTOR_BYTES, QTensorSpec, format_name
from tilewave.target import Target


def declines(problem: Matmul, target: Target) -> str:
    if problem.inputs % 32 and any(weight.dtype == FP8 for weight in problem.weights):
        return "FP8 weights have a fused kernel only for a multiple of 32 inputs"
    if any(isinstance(weight, QTensorSpec) and not weight.format.fused for weight in problem.weights):
        return "a QTensor of a plain type has no fused kernel; use its values"
    return "" if problem.inputs else "the weights have no inputs"


def plan(problem: Matmul, target: Target) -> Plan:
    rounding = planning.rounding_for(problem.weights, problem.x, target) if tiles.rounds(problem) else ""
    if not rounding and _vendor_is_faster(problem, target):
        return planning.by_vendor(problem, target)
    if strip := one_row_strip(problem, target):
        return Plan([_gemv(problem, target, strip)])
    if few_rows := skinny_tile(problem, target):
        return plan_skinny(problem, target, few_rows)
    tile, splits = tiles.portable(problem, target, rounding)

    def launch(x: Any, work: Work) -> Launch:
        operands = (epilogue.matrices(problem), x if rounding else rows(x), work, epilogue.output(problem))
        settings = options(target, tile.warps, tile.stages, tile.resident)
        grid, step = (tile.count(problem), splits), tile.work(problem.weights, target)
        arguments, is_half = (*operands, target.has_pdl), problem.x.dtype.itemsize == 2
        name, kernel = ("rounded_gemm", rounded_gemm) if rounding else ("gemm", gemm)
        return Launch(name, kernel, grid, arguments, settings, str(tile), is_half, step)

    return planning.fused(problem, target, tile, launch, splits, rounding)


def skinny_tile(problem: Matmul, target: Target) -> tiles.Tile | None:
    """None unless the kernel for a few rows serves. It is in Gluon, with NVIDIA's `mma`."""
    if target.is_amd or INTERPRETED or planning.declines_types(problem.x, problem.weights):
        return None
    return None if planning.declines_layout(problem) else tiles.skinny(problem, target)


def plan_skinny(problem: Matmul, target: Target, tile: tiles.Tile) -> Plan:
    plan, interleaves = Plan([]), tiles.interleaves(problem)
    x = planning.add_norm(plan, problem, target, interleaves=interleaves)

    def launch(work: Work) -> Launch:
        operands = (epilogue.matrices(problem), rows(x), work, epilogue.output(problem))
        arguments = (*operands, tile.stages, interleaves, target.has_pdl)
        settings, step = options(target, tile.warps, resident=tile.resident), tile.work(problem.weights, target)
        return Launch("skinny_gemm", skinny_gemm, (tile.count(problem),), arguments, settings, str(tile), True, step)

    return planning.add_matmul(plan, problem, target, tile, launch, splits=1)


def _vendor_is_faster(problem: Matmul, target: Target) -> bool:
    if all(weight.dtype == problem.x.dtype for weight in problem.weights):
        return problem.rows > tiles.PLAIN_ROWS or problem.inputs % 32 > 0 or problem.x.dtype.itemsize == 4
    unpacks = problem.x.dtype.itemsize == 2 and all(weight.dtype != FP8 for weight in problem.weights)
    return unpacks and problem.rows >= tiles.UNPACK_ROWS.get(target.family, 2**31)


def one_row_strip(problem: Matmul, target: Target) -> tiles.Strip | None:
    """None unless the one-row kernel serves."""
    vectors = (problem.x, problem.norm) if problem.norm else (problem.x,)
    in_words = all(vector.aligned and vector.strides[-1] == 1 and vector.dtype.itemsize == 2 for vector in vectors)
    takes_more = target.is_amd and problem.rounds and problem.x.vector * problem.x.dtype.itemsize == VECTOR_BYTES
    if (
        not 1 <= problem.rows <= (tiles.GEMV_ROWS_ON_AMD if takes_more else 1)
        or problem.rounds is False
        or not in_words
        or not problem.quantized
        or (problem.gated and len(problem.weights) > 1)
    ):
        return None
    for weight in problem.weights:
        assert isinstance(weight, QTensorSpec)
        contiguous = all(plane.strides[0] == plane.shape[1] for plane in weight.planes.values())
        if not contiguous or not weight.format.has_integers or weight.shape[0] % GROUP.value:
            return None
    return tiles.strip(
        problem.inputs, problem.weights, target, is_lean=not problem.norm, rows=power_of_two(problem.rows)
    )


def one_row(problem: Matmul, target: Target, strip: tiles.Strip, *, prefetches: bool = False) -> Row:
    return Row(
        x=problem.x,
        norm=problem.norm or problem.x,
        epsilon=problem.epsilon,
        units=tl.constexpr(problem.inputs // 32),
        normed=tl.constexpr(problem.norm is not None),
        gated=tl.constexpr(problem.gated),
        biased=tl.constexpr(problem.bias is not None),
        residual=tl.constexpr(problem.residual is not None),
        threads=tl.constexpr(strip.threads),
        tails=tl.constexpr(strip.tails),
        prefetches=tl.constexpr(prefetches),
        nvidia=tl.constexpr(not target.is_amd),
        count=tl.constexpr(strip.rows),
        stride=tl.constexpr(problem.x.strides[0] if strip.rows > 1 else 0),
    )


def _gemv(problem: Matmul, target: Target, strip: tiles.Strip) -> Launch:
    most = 2 if INTERPRETED else target.processors * strip.resident  # the interpreter runs one after another
    sizes = [sum(plane.ptr_range() for plane in weight.planes.values()) for weight in problem.weights]  # type: ignore[attr-defined]
    shares = (max(most * size // max(sum(sizes), 1), 1) for size in sizes)
    programs = tuple(
        min(share, weight.shape[0] // GROUP.value) for share, weight in zip(shares, problem.weights, strict=True)
    )
    is_crowded = strip.tails > 0 or (problem.gated and format_name(problem.weights[0]) == "q6_K")  # in its registers
    row = one_row(problem, target, strip, prefetches=target.has_pdl and not is_crowded)
    arguments = (epilogue.matrices(problem), programs, row, epilogue.output(problem), target.has_pdl)
    # With tails, ptxas would fill any limit on registers and then spill a few.
    settings = options(target, strip.threads // target.wave_size, resident=None if strip.tails else strip.resident)
    detail = "x in 8 bits, integer dot products"
    return Launch("gemv", gemv, (sum(programs),), arguments, settings, detail, step=strip.work(problem, GROUP.value))
