"""The `triton` back end of `expert_linear`."""

from math import gcd

from tilewave.kernels.addressing import entries, rows
from tilewave.kernels.dequantize import stored
from tilewave.kernels.numbers import INTERPRETED
from tilewave.ops.experts import planning
from tilewave.ops.experts.gemv import expert_gemv
from tilewave.ops.experts.grouped import grouped_gemm
from tilewave.ops.experts.problem import ExpertMatmul
from tilewave.ops.linear import tiles
from tilewave.ops.linear.gemv import GROUP
from tilewave.ops.linear.portable import one_row, one_row_strip
from tilewave.runtime.launch import Launch, Plan, ceil_div, options
from tilewave.runtime.tensor_spec import VECTOR_BYTES, QTensorSpec, TensorSpec
from tilewave.target import Target


def declines(problem: ExpertMatmul, target: Target) -> str:
    if isinstance(problem.weight, QTensorSpec) and not problem.weight.format.fused:
        return "a QTensor of a plain type has no fused kernel; use its values"
    return ""


def plan(problem: ExpertMatmul, target: Target) -> Plan:
    plan = Plan([])
    if strip := pair_strip(problem, target):
        plan.launches.append(_gemv(problem, target, strip))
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
    return Launch("expert_gemv", expert_gemv, grid, (*operands, target.has_pdl), settings, detail, step=step)


def _add_grouped(plan: Plan, problem: ExpertMatmul, target: Target) -> None:
    x, weight, out = problem.x, problem.weight, problem.products
    tile = tiles.grouped(weight, x.dtype, problem.rows_each, problem.grouped_rows, target)
    groups = planning.add_grouping(plan, problem, tile.rows, target)
    outputs = out.shape[2]
    multiples = gcd(problem.inputs, 32), gcd(outputs, 8)
    by_pair = TensorSpec.new(out.name, (problem.pairs, outputs), out.dtype)
    operands = (rows(x), stored(weight), entries(problem.bias), rows(by_pair), planning.choices(problem), groups)
    sizes = (problem.inputs // multiples[0], outputs // multiples[1], *multiples)
    shape = (isinstance(weight, QTensorSpec), problem.gate, tile.columns, tile.step, target.has_pdl)
    grid = (groups.order.shape[0] * ceil_div(weight.shape[1], tile.columns),)
    settings = options(target, tile.warps, tile.stages, tile.resident)
    arguments, is_half, step = operands + sizes + shape, x.dtype.itemsize == 2, tile.work([weight], target)
    plan.launches.append(Launch("grouped_gemm", grouped_gemm, grid, arguments, settings, str(tile), is_half, step))
