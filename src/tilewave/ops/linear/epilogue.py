"""Where a matmul's sums go: through the bias, the gate and the residual, at once or after their splits are added."""

from math import gcd
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, row_start, rows
from tilewave.kernels.dequantize import Planes, stored
from tilewave.kernels.numbers import decode, encode
from tilewave.kernels.overlap import pdl_pass
from tilewave.ops.linear.problem import CLAMP, CLAMPED_SLOPE, Matmul
from tilewave.runtime.tensor_spec import QTensorSpec, TensorSpec

_CLAMP = tl.constexpr(CLAMP)
_CLAMPED_SLOPE = tl.constexpr(CLAMPED_SLOPE)


class Matrix(NamedTuple):
    """One of the weights."""

    planes: Planes  # or Rows
    columns: tl.tensor
    first: tl.tensor  # its place among the columns of the sums
    quantized: tl.constexpr


class Output(NamedTuple):
    """The switches are run-time values, so that a model's matmuls share their binaries."""

    out: tl.tensor  # [rows, columns], contiguous
    rows: tl.tensor
    columns: tl.tensor
    bias: Rows  # this and the next repeat `out` where they are absent
    residual: Rows
    has_bias: tl.tensor
    has_residual: tl.tensor
    gated: tl.tensor
    gate: tl.constexpr
    vector: tl.constexpr  # elements, which divide every weight's columns


def matrices(problem: Matmul) -> tuple[Matrix, ...]:
    pairs = zip(problem.weights, problem.first_columns, strict=True)
    return tuple(
        Matrix(stored(weight), weight.shape[0], first, tl.constexpr(isinstance(weight, QTensorSpec)))
        for weight, first in pairs
    )


def output(problem: Matmul) -> Output:
    out = problem.out
    vector = gcd(8, out.shape[1], *problem.first_columns)
    residual = problem.residual or out
    return Output(
        out=out,
        rows=problem.rows,
        columns=out.shape[1],
        bias=rows(problem.bias.unsqueeze(0) if problem.bias else out, vector=1),
        residual=rows(residual, vector=gcd(vector, residual.vector)),
        has_bias=int(problem.bias is not None),
        has_residual=int(problem.residual is not None),
        gated=int(problem.gated),
        gate=tl.constexpr(problem.gate or "silu"),
        vector=tl.constexpr(vector),
    )


def parts(problem: Matmul, splits: int, dtype: torch.dtype) -> TensorSpec:
    """Scratch for sums that `finish` completes."""
    return TensorSpec.new("parts", (splits, problem.rows, problem.columns), dtype)


@triton.jit
def whole_vectors(output: Output, count: tl.tensor) -> tl.tensor:
    """The same count, in a form that shows the compiler that it is whole vectors."""
    return count // output.vector * output.vector


@triton.jit
def load_bias(output: Output, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    pointers = output.bias.base + columns.to(tl.int64) * output.bias.channel_stride
    return decode(tl.load(pointers, inside & (output.has_bias != 0), 0.0), tl.float32)


@triton.jit
def load_residual(output: Output, rows: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """`rows` and `columns` broadcast together, here and in `store`."""
    pointers = row_start(output.residual, (rows,)) + columns.to(tl.int64) * output.residual.channel_stride
    return decode(tl.load(pointers, inside & (output.has_residual != 0), 0.0), tl.float32)


@triton.jit
def store(output: Output, rows: tl.tensor, columns: tl.tensor, inside: tl.tensor, values: tl.tensor) -> None:
    pointers = output.out + rows.to(tl.int64) * whole_vectors(output, output.columns) + columns
    tl.store(pointers, encode(values, output.out.dtype.element_ty), inside)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "silu":
        return gate / (1 + tl.exp(-gate)) * up
    elif KIND == "gelu":  # (1 + tanh(z)) / 2 is the sigmoid of 2z
        return gate / (1 + tl.exp(-1.5957691216057308 * gate * (1 + 0.044715 * gate * gate))) * up
    else:  # with `where`, a NaN stays one
        gate = tl.where(gate > _CLAMP, _CLAMP, gate)
        up = tl.where(up > _CLAMP, _CLAMP, tl.where(up < -_CLAMP, -_CLAMP, up))
        return gate / (1 + tl.exp(-gate * _CLAMPED_SLOPE)) * (up + 1)


@triton.jit
def _total(
    starts: tl.tensor, stride: tl.tensor, splits: tl.tensor, inside: tl.tensor, MAX_SPLITS: tl.constexpr
) -> tl.tensor:
    total = decode(tl.load(starts, inside, 0.0), tl.float32)
    for split in tl.static_range(1, MAX_SPLITS):
        total += tl.load(starts + split * stride, inside & (split < splits), 0.0)
    return total


@triton.jit
def finish(
    parts: tl.tensor,
    splits: tl.tensor,
    output: Output,
    MAX_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Add up `parts` [splits, rows, columns of the sums] in a fixed order, and complete BLOCK outputs of a row."""
    pdl_pass(USE_PDL)
    count = whole_vectors(output, output.columns)
    blocks = tl.cdiv(count, BLOCK)
    row, columns = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < count
    width = count.to(tl.int64) * (1 + output.gated)
    starts, stride = parts + row * width + columns, output.rows * width
    residual = load_residual(output, row, columns, inside)
    values = load_bias(output, columns, inside) + _total(starts, stride, splits, inside, MAX_SPLITS)
    is_up = inside & (output.gated != 0)
    up = load_bias(output, count + columns, is_up) + _total(starts + count, stride, splits, is_up, MAX_SPLITS)
    if output.gated != 0:
        values = gated(values, up, output.gate)
    store(output, row, columns, inside, values + residual)
