"""The kernels that round x and the weights to 8-bit integers with one scale for each row, for a long matmul.

wgmma has no place for a scale within a row, and a single scale would lose the small values beside a large one. So each
SPAN inputs of both operands first go through the same Hadamard transform. That spreads a large value over all of them,
and leaves the products as they were.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from tilewave.formats.table import named
from tilewave.kernels.addressing import Rows, load_floats, rows
from tilewave.kernels.blocks import load_blocks
from tilewave.kernels.dequantize import Planes, stored
from tilewave.kernels.numbers import ROUNDER
from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.linear.problem import Matmul
from tilewave.ops.linear.prologue import Rounded
from tilewave.runtime.launch import Launch, Plan, ceil_div, options, power_of_two
from tilewave.runtime.tensor_spec import QTensorSpec, TensorSpec
from tilewave.target import Target

SPAN = tl.constexpr(512)  # the transform is one of 32 and then one of 16
_FORMAT = replace(named("f8_row"), name="i8_row")  # whose planes it shares


def add_rotation(plan: Plan, problem: Matmul, target: Target) -> tuple[Matmul, Rounded]:
    """The same matmul with one matrix of integers, and its x. Both have zeros up to a whole SPAN."""
    width, block = ceil_div(problem.inputs, SPAN.value) * SPAN.value, max(power_of_two(problem.inputs), 4096)
    x, weights = (_scratch(name, count, width) for name, count in (("x", problem.rows), ("weights", problem.columns)))
    plan.scratch.extend([x.codes, x.scales, weights.codes, weights.scales])
    sizes, warps = (problem.inputs, width, block, target.has_pdl), min(block // 1024, 16)
    settings = options(target, warps, resident=max(2**15 // block, 1))

    for weight, first in zip(problem.weights, problem.first_columns, strict=True):
        arguments = (stored(weight), weights, first, *sizes)
        plan.launches.append(
            Launch("rotate_weights", rotate_weights, (weight.shape[0],), arguments, settings, "", True)
        )
    operands = (rows(problem.x), problem.norm and rows(problem.norm.unsqueeze(0)), x, problem.epsilon)
    detail = "x and the weights in 8-bit integers"
    plan.launches.append(Launch("rotate_rows", rotate_rows, (problem.rows,), operands + sizes, settings, detail, True))

    low = TensorSpec.new(weights.codes.name, (problem.columns, width // 4), torch.int32)
    planes = {"low": low, "scales": TensorSpec.new(weights.scales.name, (problem.columns, 1), torch.int32)}
    matrix = QTensorSpec("rotated", (problem.columns, width), low.strides, low.dtype, format=_FORMAT, planes=planes)
    return replace(problem, x=x.codes, weights=[matrix], norm=None), x


def _scratch(name: str, count: int, width: int) -> Rounded:
    codes = TensorSpec.new(f"codes of {name}", (count, width), torch.int8)
    return Rounded(codes, TensorSpec.new(f"scales of {name}", (1, count), torch.float32), count, tl.constexpr(False))


@triton.jit
def _hadamard(SIZE: tl.constexpr) -> tl.tensor:
    """Entries of 1/8 and -1/8. Some rows have their signs turned, or the inputs' mean would land in one output."""
    row, column = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    bits = (row & column) ^ (row & (row >> 1) & 5)
    for shift in tl.static_range(3):
        bits ^= bits >> (4 >> shift)
    return tl.where((bits & 1) == 0, 0.125, -0.125).to(tl.float16)


@triton.jit
def _store_rotated(out: Rounded, row: tl.tensor, values: tl.tensor, gain: tl.tensor, WIDTH: tl.constexpr) -> None:
    """`values` is float16 [1, inputs], and stands for `gain` times as much."""
    BLOCK: tl.constexpr = values.shape[1]
    mixed = tl.dot(values.reshape(BLOCK // 32, 32), _hadamard(32), out_dtype=tl.float16)
    turned = mixed.reshape(BLOCK // SPAN, 16, 32).permute(0, 2, 1).reshape(BLOCK // 16, 16)
    rotated = tl.dot(turned, _hadamard(16), out_dtype=tl.float16)
    peak = tl.max(tl.abs(rotated)).to(tl.float32)
    codes = (
        (rotated.to(tl.float32) * tl.where(peak > 0, 127 / peak, 0.0) + ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
    )
    channels = tl.arange(0, BLOCK // 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out.codes + row.to(tl.int64) * WIDTH + channels, codes, channels < WIDTH)
    tl.store(out.scales + row, peak * (64 / SPAN**0.5 / 127) * gain)


@triton.jit
def rotate_weights(
    weight: Planes,
    out: Rounded,
    first: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A program takes one row, whole, here and below."""
    pdl_wait(USE_PDL)
    row = tl.program_id(0) + tl.arange(0, 1)
    values = load_blocks(weight, (row,), row >= 0, 0, BLOCK, SIZE, tl.float16, True)
    _store_rotated(out, first + tl.program_id(0), values, 1.0, WIDTH)


@triton.jit
def rotate_rows(
    x: Rows,
    norm: Rows,
    out: Rounded,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Through the RMS norm, if there is one. A NaN ends up in the scale."""
    row, channels = tl.program_id(0) + tl.arange(0, 1), tl.arange(0, BLOCK)
    pdl_wait(USE_PDL)  # the matmul reads its weights before it waits, so they must be complete when it begins
    values = load_floats(x, (row,), None, channels, SIZE)
    if norm is None:
        gain = 1 + tl.sum(values * 0.0)
    else:
        gain = tl.rsqrt(tl.sum(values * values) / SIZE + epsilon)
        values *= load_floats(norm, (row * 0,), None, channels, SIZE)
    peak = tl.maximum(tl.max(tl.abs(values)), 1e-35)
    _store_rotated(out, tl.program_id(0), (values * (1024 / peak)).to(tl.float16), gain * (peak / 1024), WIDTH)
