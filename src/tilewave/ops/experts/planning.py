"""What both kernel back ends of `expert_linear` plan alike: the grouping before a matmul, and the mix after it."""

from dataclasses import replace
from typing import Any

import torch
import triton.language as tl

from tilewave.kernels.addressing import entries, rows
from tilewave.kernels.dequantize import stored
from tilewave.ops.experts.grouped import Choices, Groups, group
from tilewave.ops.experts.mix import mix
from tilewave.ops.experts.problem import GROUPING, ExpertMatmul
from tilewave.ops.linear import epilogue
from tilewave.ops.linear.gemm import Work
from tilewave.ops.linear.problem import Matmul
from tilewave.ops.linear.tiles import Tile
from tilewave.runtime.launch import Launch, Plan, ceil_div, options
from tilewave.runtime.tensor_spec import QTensorSpec, TensorSpec
from tilewave.target import Target

_GROUP_BLOCK = 2048
_MIX_BLOCK = 512


def choices(problem: ExpertMatmul) -> Choices:
    return Choices(entries(problem.experts), problem.pairs, problem.experts.shape[1], problem.count)


def one_pair(problem: ExpertMatmul) -> Matmul:
    """The first pair's product with the first expert. Kernels aim it at the others."""
    x, out = problem.x, problem.products
    return Matmul(
        x=replace(x, shape=(1, problem.inputs), strides=(0, x.strides[2])),
        weights=[_first(problem.weight)],
        bias=problem.bias and _first(problem.bias),
        norm=None,
        epsilon=0.0,
        gate=problem.gate,
        residual=None,
        out=TensorSpec.new(out.name, (1, out.shape[2]), out.dtype),
        rounds=problem.rounds,
    )


def matrix(problem: ExpertMatmul, weight: TensorSpec) -> epilogue.Matrix:
    """All the experts' `weight`, with the columns of one."""
    return epilogue.Matrix(stored(weight), problem.weight.shape[1], 0, tl.constexpr(True))


def output(problem: ExpertMatmul) -> epilogue.Output:
    """With a row for each pair, and a bias for each expert."""
    all_pairs = epilogue.output(one_pair(problem))._replace(rows=problem.pairs)
    return all_pairs._replace(bias=rows(problem.bias, vector=1)) if problem.bias else all_pairs


def tile_operands(problem: ExpertMatmul, weight: TensorSpec, groups: Groups, tile: Tile) -> tuple[Any, ...]:
    """Those of a kernel that runs one of `linear`'s on each tile."""
    sizes = map(tl.constexpr, (tile.columns, tile.rows, tile.step))
    work = Work(problem.inputs // 32, ceil_div(problem.inputs, tile.step), None, tl.constexpr(0), *sizes)
    return matrix(problem, weight), choices(problem), groups, work, output(problem)


def add_grouping(plan: Plan, problem: ExpertMatmul, tile_rows: int, target: Target) -> Groups:
    """An earlier call's grouping serves if its tiles have that many rows, which another back end's may not."""
    count = problem.pairs // tile_rows + problem.count + 1
    prefix = "" if problem.grouped_rows in (0, tile_rows) else "own "
    order = TensorSpec.new(prefix + GROUPING[0], (count, tile_rows), torch.int32)
    tile_experts = TensorSpec.new(prefix + GROUPING[1], (count,), torch.int32)
    groups = Groups(order, tile_experts, tl.constexpr(tile_rows))
    if problem.grouped_rows != tile_rows:
        (plan.scratch if problem.grouped_rows else plan.kept).extend([order, tile_experts])
        arguments = (choices(problem), groups, _GROUP_BLOCK, target.has_pdl)
        plan.launches.append(Launch("group", group, (problem.count + 1,), arguments, options(target, 8, resident=2)))
    return groups


def add_mix(plan: Plan, problem: ExpertMatmul, target: Target) -> None:
    if problem.routing_weights:
        tokens, chosen, size = problem.products.shape
        shared, residual = (spec and rows(spec) for spec in (problem.shared, problem.residual))
        operands = (rows(problem.products), entries(problem.routing_weights), shared, residual, rows(problem.out))
        arguments = (*operands, chosen, size, _MIX_BLOCK, target.has_pdl)
        plan.scratch.append(problem.products)
        plan.launches.append(Launch("mix", mix, (tokens, ceil_div(size, _MIX_BLOCK)), arguments, options(target, 2)))


def _first(stack: TensorSpec) -> TensorSpec:
    """`stack[0]`"""
    if isinstance(stack, QTensorSpec):
        stack = replace(stack, planes={name: _first(plane) for name, plane in stack.planes.items()})
    return replace(stack, shape=stack.shape[1:], strides=stack.strides[1:])
