"""The `triton` back end of `linear`."""

from collections.abc import Iterator
from itertools import accumulate

import torch
import triton.language as tl

from tilewave.ops.linear.few_rows import COLUMNS, UNIT_WORDS, few_rows, round_activations
from tilewave.ops.linear.problem import FEW_ROWS, Product
from tilewave.ops.linear.tiles import Output, multiply, unpack
from tilewave.runtime.blocks import stored
from tilewave.runtime.buffer import Blocks, Buffer
from tilewave.runtime.device import rows
from tilewave.runtime.launch import Launch, Plan, ceil_div, options, power_of_two
from tilewave.target import Target

_ROUNDED_UNITS = 32
_TILE = (32, 32, 128)
_UNPACKED = (4, 1024)


def declines(problem: Product, target: Target) -> str:
    for weight in problem.weights:
        if not weight.format.fused:
            return f"{weight.format.name} has no fused kernel"
    return "" if problem.weights[0].shape[1] else "the weights have no inputs"


def plan(problem: Product, target: Target) -> Plan:
    count, units = problem.x.shape[0], problem.weights[0].shape[1] // 32
    if part := problem.settings.unpack:
        length, (height, width) = part.end - part.first, _UNPACKED
        grid = (ceil_div(length, height) * ceil_div(32 * units, width),)
        arguments = (stored(problem.weights[part.weight]), rows(problem.out), part.first, length, units, *_UNPACKED)
        detail = "before PyTorch's matrix product"
        return Plan([_launch("unpack", unpack, grid, arguments, target, 4, detail)])
    if count <= FEW_ROWS and problem.x.dtype.itemsize == 2:
        return _plan_few_rows(problem, target, units)
    launches = []
    for weight, output in _outputs(problem):
        grid = (ceil_div(count, _TILE[0]) * ceil_div(weight.shape[0], _TILE[1]),)
        is_half = problem.x.dtype.itemsize == 2
        tile = _TILE if is_half else (*_TILE[:2], 32)
        operands = (stored(weight), rows(problem.x), output, units, *tile)
        launches.append(_launch("multiply", multiply, grid, operands, target, 4, " x ".join(map(str, tile)), is_half))
    return Plan(launches)


def _plan_few_rows(problem: Product, target: Target, units: int) -> Plan:
    count, settings, norm = problem.x.shape[0], problem.settings, problem.norm
    rounded = Buffer.new("rounded", (count, units, UNIT_WORDS.value), torch.int32)
    source = (rows(problem.x), norm and rows(norm.unsqueeze(0)), float(settings.epsilon))
    arguments = (*source, rounded, units, settings.gated, _ROUNDED_UNITS)
    grid = (ceil_div(units, _ROUNDED_UNITS), count)
    launches = [_launch("round_activations", round_activations, grid, arguments, target, 4, "to 8 bits")]
    threads = min(max(power_of_two(units), target.wave_size), 128)
    for weight, output in _outputs(problem):
        operands = (stored(weight), rounded, output, units, threads, not target.is_amd)
        programs, warps = (count * ceil_div(weight.shape[0], COLUMNS.value),), threads // target.wave_size
        launches.append(_launch("few_rows", few_rows, programs, operands, target, warps, "integer dot products"))
    return Plan(launches, [rounded])


def _outputs(problem: Product) -> Iterator[tuple[Blocks, Output]]:
    out, bias = rows(problem.out, vector=1), problem.bias and rows(problem.bias.unsqueeze(0))
    flags = tl.constexpr(bias is not None), tl.constexpr(problem.accumulates)
    firsts = accumulate((weight.shape[0] for weight in problem.weights), initial=0)
    for weight, first in zip(problem.weights, firsts, strict=False):
        yield weight, Output(out, bias or out, problem.x.shape[0], first, weight.shape[0], *flags)


def _launch(
    name: str,
    kernel: object,
    grid: tuple[int, ...],
    arguments: tuple[object, ...],
    target: Target,
    warps: int,
    detail: str,
    multiplies: bool = False,
) -> Launch:
    settings = options(target, warps, resident=2 if kernel is multiply else 16 // warps)
    return Launch(name, kernel, grid, (*arguments, target.overlaps_launches), settings, detail, multiplies)
