"""The `hopper` back end of `expert_linear`: x is gathered into its tiles, and `linear`'s kernel multiplies each."""

from dataclasses import replace

from tilewave.kernels.addressing import rows
from tilewave.ops.experts import planning, portable
from tilewave.ops.experts.grouped import Groups
from tilewave.ops.experts.hopper.kernel import expert_gemm_hopper, gather
from tilewave.ops.experts.problem import ExpertMatmul
from tilewave.ops.linear import hopper, tiles
from tilewave.ops.linear.planning import code_planes, declines_rows
from tilewave.runtime.launch import Launch, Plan, ceil_div, options
from tilewave.runtime.tensor_spec import QTensorSpec, TensorSpec
from tilewave.target import Target

_GATHERED = (16, 512)  # rows and inputs that a program copies


def declines(problem: ExpertMatmul, target: Target) -> str:
    if reason := hopper.declines_types(problem.x, [problem.weight], target):
        return reason
    if portable.pair_strip(problem, target):
        return "a few pairs are faster on integer dot products"
    count, columns, _ = problem.weight.shape
    assert isinstance(problem.weight, QTensorSpec)
    for plane in problem.weight.planes.values():
        if count > 1 and plane.strides[0] != columns * plane.strides[1]:
            return "each expert's rows must follow the last one's"
    return declines_rows(list(filter(None, code_planes(_all_rows(problem.weight)))))


def plan(problem: ExpertMatmul, target: Target) -> Plan:
    plan, weight = Plan([]), _all_rows(problem.weight)
    tile = tiles.grouped_wgmma(weight, problem.rows_each, problem.grouped_rows)
    groups = planning.add_grouping(plan, problem, tile.rows, target)
    count = groups.order.shape[0]
    x = TensorSpec.new("gathered", (count * tile.rows, problem.inputs), problem.x.dtype)
    plan.scratch.append(x)
    plan.launches.append(_gather(problem, groups, x, target))

    operands = planning.tile_operands(problem, weight, groups, tile)
    arguments = (*hopper.descriptors(x, [weight], tile), *operands, hopper.stages(tile, [weight], x, target))
    grid = (count * ceil_div(problem.weight.shape[1], tile.columns),)
    settings = hopper.kernel_options(tile, target)
    plan.launches.append(Launch("hopper_grouped_gemm", expert_gemm_hopper, grid, arguments, settings, str(tile), True))
    planning.add_mix(plan, problem, target)
    return plan


def _gather(problem: ExpertMatmul, groups: Groups, out: TensorSpec, target: Target) -> Launch:
    arguments = (rows(problem.x), rows(out), planning.choices(problem), groups, problem.inputs // 32, *_GATHERED)
    grid = (out.shape[0] // _GATHERED[0], ceil_div(problem.inputs, _GATHERED[1]))
    return Launch("gather", gather, grid, arguments, options(target, 4, resident=4))


def _all_rows(stack: TensorSpec) -> TensorSpec:
    """[E, N, K] as [E x N, K]."""
    if isinstance(stack, QTensorSpec):
        stack = replace(stack, planes={name: _all_rows(plane) for name, plane in stack.planes.items()})
    return replace(stack, shape=(stack.shape[0] * stack.shape[1], *stack.shape[2:]), strides=stack.strides[1:])
