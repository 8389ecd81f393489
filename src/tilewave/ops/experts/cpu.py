"""The `cpu` back end of `expert_linear`. Pairs are sorted into tiles of one expert, and one task covers them all."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tilewave.kernels.cpu.matmul import MOST_TOKENS
from tilewave.ops.experts.problem import MAX_EXPERTS, ExpertMatmul
from tilewave.ops.linear import cpu as linear
from tilewave.ops.linear.problem import Gate
from tilewave.runtime.cpu import ir
from tilewave.runtime.cpu.arrays import Array, local, vectors
from tilewave.runtime.cpu.ir import Value, Variable, each, when
from tilewave.runtime.cpu.tasks import CpuPlan, Records, Share, Task, over_rows
from tilewave.runtime.launch import ceil_div
from tilewave.runtime.tensor_spec import TensorSpec

_MOST_ITEMS = 4096


class Tiles(NamedTuple):
    order: Any  # the pairs, by expert
    table: Any  # [1 + tiles, 3]: each tile's expert, its first place in `order` and its pairs; row 0 counts the tiles


def declines(problem: ExpertMatmul) -> str:
    return next(filter(None, map(linear.declines_weight, problem.weights)), "")


def plan(problem: ExpertMatmul) -> CpuPlan:
    (tokens, chosen, outputs), x = problem.products.shape, problem.x
    if not problem.out.numel:
        return CpuPlan([])
    inputs_each = chosen if x.strides[1] else 1  # of a token
    x = replace(x, shape=(tokens, inputs_each, problem.inputs))
    counts = range(1, 2) if tokens == 1 else range(1, MOST_TOKENS + 1)
    before, weights = linear.operands(x, problem.weights, counts, problem.rounds)
    # One token's pairs stay apart even if it names an expert twice, so that it needs no loop for several tokens.
    most_tiles = problem.pairs if tokens == 1 else min(problem.pairs, problem.count + problem.pairs // MOST_TOKENS)
    tiles = Tiles(
        TensorSpec.new("pairs", [problem.pairs], torch.int32), TensorSpec.new("tiles", [1 + most_tiles, 3], torch.int32)
    )
    block = linear.outputs_of_an_item(weights, outputs, tokens, most_tiles, problem.gate is not None)
    items = min(most_tiles * ceil_div(outputs, block), _MOST_ITEMS)
    sizes, products = linear.Sizes(problem.inputs, outputs, block), problem.products
    arguments = items, sizes, tiles, inputs_each, problem.bias, problem.gate, products, weights
    tasks = [
        Task(group, 1, (problem.experts, problem.count, max(counts), tiles, products)),
        *before.tasks,
        Task(experts, items, arguments, linear.detail(before, block)),
    ]
    if not problem.routing_weights:
        return CpuPlan(tasks, [*before.scratch, *tiles])
    terms = products, problem.routing_weights, problem.shared, problem.residual
    tasks.append(over_rows(mix, tokens, chosen * outputs, *terms, problem.out))
    return CpuPlan(tasks, [*before.scratch, *tiles, products])


def group(item: Value, chosen: Array, count: Value, tile_size: Value, tiles: Tiles, products: Array) -> None:
    """A counting sort. A pair whose expert does not exist gets its zeros here."""
    places, (tokens, each_token) = local(MAX_EXPERTS, dtype=torch.int32), chosen.shape
    for expert in each(0, count):
        places[expert] = 0

    def exists(expert: Value) -> Value:
        return (expert >= 0) & (expert < count)

    for token in each(0, tokens):
        for slot in each(0, each_token):
            expert = chosen[token, slot]
            with when(exists(expert)):
                places[expert] += 1
            with when(~exists(expert)):
                for lanes in vectors(products.shape[2]):
                    products[token, slot, lanes] = 0.0
    start, tile = Variable(0), Variable(0)
    for expert in each(0, count):
        end = start.value + places[expert]
        places[expert] = start.value
        for first in each(start.value, end, tile_size):
            tile.value += 1
            for field, value in enumerate((expert, first, ir.minimum(end - first, tile_size))):
                tiles.table[tile.value, field] = value
        start.value = end
    tiles.table[0, 0] = tile.value
    for token in each(0, tokens):
        for slot in each(0, each_token):
            expert = chosen[token, slot]
            with when(exists(expert)):
                tiles.order[places[expert]] = token * each_token + slot
                places[expert] += 1


def experts(
    item: Value,
    items: Value,
    sizes: linear.Sizes,
    tiles: Tiles,
    inputs_each: Value,
    bias: Array | None,
    gate: Gate | None,
    products: Array,
    weights: Records,
) -> None:
    blocks, chosen = (sizes.outputs + sizes.block - 1) // sizes.block, products.shape[1]
    x_rows = local(MOST_TOKENS, dtype=torch.int64)
    for work in Share(tiles.table[0, 0] * blocks, items).of(item):
        expert, first, count = (tiles.table[1 + work // blocks, field] for field in range(3))
        for index in each(0, count):
            pair = tiles.order[first + index]
            x_rows[index] = ir.where(inputs_each > 1, pair, pair // chosen)
        block = linear.Block(weights, expert, x_rows, count, sizes, work % blocks, bias and bias[expert], gate)
        for index in each(0, count):
            pair = tiles.order[first + index]
            out = products[pair // chosen, pair % chosen]
            for lanes in vectors(block.count):
                out[lanes + block.first] = block.values(index, lanes)


def mix(
    item: Value, share: Share, products: Array, weights: Array, shared: Array | None, residual: Array | None, out: Array
) -> None:
    chosen = products.shape[1]
    for token in share.of(item):
        for lanes in vectors(out.shape[1], 4 * ir.isa().lanes):
            first = shared[token, lanes] * weights[token, chosen] if shared else ir.constant(0, "float", lanes.width)
            total = Variable(first)
            for slot in each(0, chosen):
                total.value = ir.fma(products[token, slot, lanes], weights[token, slot], total.value)
            out[token, lanes] = total.value + residual[token, lanes] if residual else total.value
