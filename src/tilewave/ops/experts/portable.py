"""The `triton` back end of `expert_linear`."""

from dataclasses import replace
from math import gcd

from tilewave.kernels.addressing import entries, rows
from tilewave.kernels.dequantize import stored
from tilewave.kernels.numbers import INTERPRETED
from tilewave.ops.experts import planning
from tilewave.ops.experts.gemv import expert_gemv, mixing_gemv
from tilewave.ops.experts.grouped import grouped_gemm
from tilewave.ops.experts.problem import ExpertMatmul
from tilewave.ops.experts.rounded import rounded_grouped_gemm
from tilewave.ops.linear import epilogue, tiles
from tilewave.ops.linear.planning import add_rounding, rounding_for
from tilewave.ops.linear.portable import one_row, one_row_strip
from tilewave.ops.linear.row import GROUP
from tilewave.runtime.launch import Launch, Plan, ceil_div, options
from tilewave.runtime.tensor_spec import VECTOR_BYTES, QTensorSpec, TensorSpec
from tilewave.target import Target


def declines(problem: ExpertMatmul, target: Target) -> str:
    if isinstance(problem.weight, QTensorSpec) and not problem.weight.format.fused:
        return "a QTensor of a plain type has no fused kernel; use its values"
    return ""


def plan(problem: ExpertMatmul, target: Target) -> Plan:
    plan = Plan([])
    strip = pair_strip(problem, target)
    if strip and (whole := _mixing_strip(problem, target)):
        return Plan([_mixing_gemv(problem, target, whole)])
    if strip:
        plan.launches.append(_gemv(problem, target, strip))
    elif rounding := _rounding(problem, target):
        _add_rounded(plan, problem, rounding, target)
    else:
        _add_grouped(plan, problem, target)
    planning.add_mix(plan, problem, target)
    return plan


def pair_strip(problem: ExpertMatmul, target: Target) -> tiles.Strip | None:
    """None unless the one-row kernel serves. While few pairs have an expert in common, each reads its own."""
    few = problem.experts.shape[0] == 1 or 2 * problem.pairs <= problem.count
    in_vectors = problem.x.vector * problem.x.dtype.itemsize == VECTOR_BYTES
    if few and in_vectors and 0 < problem.pairs < 2**16 and problem.weight.numel:
        return one_row_strip(planning.one_pair(problem), target)
    return None


def _gemv(problem: ExpertMatmul, target: Target, strip: tiles.Strip) -> Launch:
    most = 1 if INTERPRETED else ceil_div(target.processors * strip.resident, problem.pairs)
    row = one_row(planning.one_pair(problem), target, strip)
    stack = planning.matrix(problem, problem.weight)
    operands = (stack, rows(problem.x), planning.choices(problem), row, planning.output(problem))
    settings = options(target, strip.threads // target.wave_size, resident=strip.resident)
    grid = (min(most, problem.weight.shape[1] // GROUP.value), problem.pairs)
    detail, step = "x in 8 bits, a pair at a time", strip.work(planning.one_pair(problem), GROUP.value)
    return Launch(
        "expert_gemv",
        expert_gemv,
        grid,
        (*operands, problem.is_routed_early, target.has_pdl),
        settings,
        detail,
        step=step,
    )


def _mixing_strip(problem: ExpertMatmul, target: Target) -> tiles.Strip | None:
    """None unless one pass over all of a token's inputs can give the weighted sum."""
    x, terms = problem.x, filter(None, (problem.experts, problem.routing_weights, problem.shared))
    if not problem.routing_weights or problem.gate or x.strides[1] != problem.inputs:
        return None
    is_contiguous = all(term.strides[1] == 1 for term in terms)
    return tiles.mixing_strip(x.shape[1] * problem.inputs, target) if is_contiguous else None


def _mixing_gemv(problem: ExpertMatmul, target: Target, strip: tiles.Strip) -> Launch:
    (tokens, chosen, inputs), pair = problem.x.shape, planning.one_pair(problem)
    x = replace(problem.x, shape=(tokens, chosen * inputs), strides=problem.x.strides[::2])
    joined = replace(pair, x=x, residual=problem.residual, out=problem.out)
    output = epilogue.output(joined)
    output = output._replace(bias=rows(problem.bias, vector=1)) if problem.bias else output
    terms = tuple(term and rows(term, vector=1) for term in (problem.routing_weights, problem.shared))
    operands = (planning.matrix(problem, problem.weight), rows(x), planning.choices(problem), terms)
    arguments = (*operands, one_row(joined, target, strip), output, chosen, target.has_pdl)
    most = 1 if INTERPRETED else ceil_div(target.processors * strip.resident, tokens)
    grid = (min(most, problem.weight.shape[1] // GROUP.value), tokens)
    settings = options(target, strip.threads // target.wave_size, resident=strip.resident)
    detail = "x in 8 bits, a token at a time"
    return Launch("mixing_gemv", mixing_gemv, grid, arguments, settings, detail, step=strip.work(joined, GROUP.value))


def _rounding(problem: ExpertMatmul, target: Target) -> str:
    """Its one tile must be mostly full to pay."""
    is_long = (problem.grouped_rows or problem.rows_each * 4 / 3) >= tiles.ROUNDED.rows
    return rounding_for([problem.weight], problem.x, target) if problem.rounds is True and is_long else ""


def _add_rounded(plan: Plan, problem: ExpertMatmul, rounding: str, target: Target) -> None:
    x, tile = problem.x, tiles.ROUNDED
    groups = planning.add_grouping(plan, problem, tile.rows, target)
    rounded = add_rounding(plan, x if x.strides[1] else replace(x, shape=(x.shape[0], 1, x.shape[2])), rounding, target)
    arguments = (rounded, *planning.tile_operands(problem, problem.weight, groups, tile), target.has_pdl)
    grid = (groups.order.shape[0] * ceil_div(problem.weight.shape[1], tile.columns),)
    settings, step = options(target, tile.warps, resident=tile.resident), tile.work([problem.weight], target)
    plan.launches.append(
        Launch("rounded_grouped_gemm", rounded_grouped_gemm, grid, arguments, settings, str(tile), True, step)
    )


def _add_grouped(plan: Plan, problem: ExpertMatmul, target: Target) -> None:
    x, weight, out = problem.x, problem.weight, problem.products
    tile = tiles.grouped(weight, x.dtype, problem.rows_each, problem.grouped_rows, target)
    groups = planning.add_grouping(plan, problem, tile.rows, target)
    outputs = out.shape[2]
    multiples = gcd(problem.inputs, 32), gcd(outputs, 8)
    by_pair = TensorSpec.new(out.name, (problem.pairs, outputs), out.dtype)
    operands = (
        rows(x),
        stored(weight),
        entries(problem.bias),
        rows(by_pair),
        planning.choices(problem),
        groups,
    )
    sizes = (problem.inputs // multiples[0], outputs // multiples[1], *multiples)
    shape = (isinstance(weight, QTensorSpec), problem.gate, tile.columns, tile.step, target.has_pdl)
    grid = (groups.order.shape[0] * ceil_div(weight.shape[1], tile.columns),)
    settings = options(target, tile.warps, tile.stages, tile.resident)
    arguments, is_half, step = operands + sizes + shape, x.dtype.itemsize == 2, tile.work([weight], target)
    plan.launches.append(Launch("grouped_gemm", grouped_gemm, grid, arguments, settings, str(tile), is_half, step))
