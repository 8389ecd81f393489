"""The kernels for more rows: a product on matrix instructions, and unpacking for the vendor's own product."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewave.runtime.blocks import Planes, load_blocks
from tilewave.runtime.device import (
    Rows,
    decode,
    elements,
    encode,
    follow_previous_kernel,
    load_rows,
    operand,
    row_start,
    store_rows,
)


class Output(NamedTuple):
    """One weight's columns of the result."""

    out: Rows
    bias: Rows  # one row; it repeats `out` if there is none
    rows: tl.tensor
    first: tl.tensor
    columns: tl.tensor
    biased: tl.constexpr
    accumulates: tl.constexpr


@triton.jit
def store_output(output: Output, rows: tl.tensor, columns: tl.tensor, sums: tl.tensor) -> None:
    inside = (rows < output.rows)[:, None] & (columns < output.columns)[None, :]
    pointers = elements(output.out, row_start(output.out, (rows,)), output.first + columns)
    if output.biased:
        biases = elements(output.bias, row_start(output.bias, (rows * 0,)), output.first + columns)
        sums += decode(tl.load(biases, inside, 0.0), tl.float32)
    if output.accumulates:
        sums += decode(tl.load(pointers, inside, 0.0), tl.float32)
    tl.store(pointers, encode(sums, output.out.base.dtype.element_ty), inside)


@triton.jit
def multiply(
    weight: Planes,
    x: Rows,
    output: Output,
    units: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program makes one tile. Neighbours take the other rows, and find the weights in the cache."""
    follow_previous_kernel(OVERLAP)
    dtype: tl.constexpr = x.base.dtype.element_ty
    tiles = tl.cdiv(output.rows, ROWS)
    rows = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) // tiles * COLUMNS + tl.arange(0, COLUMNS)
    starts, sums = row_start(x, (rows,)), tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, units * 32, STEP):
        part = load_rows(x, starts, rows < output.rows, first + tl.arange(0, STEP), units * 32)
        weights = load_blocks(weight, (columns,), columns < output.columns, first, STEP, units * 32, False)
        sums = tl.dot(operand(part, dtype), tl.trans(operand(weights, dtype)), sums, input_precision="ieee")
    store_output(output, rows, columns, sums)


@triton.jit
def unpack(
    weight: Planes,
    out: Rows,
    first_row: tl.tensor,
    count: tl.tensor,
    units: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    across = tl.cdiv(units * 32, WIDTH)
    rows, first = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS), tl.program_id(0) % across * WIDTH
    decoded = load_blocks(weight, (first_row + rows,), rows < count, first, WIDTH, units * 32, True)
    store_rows(out, row_start(out, (rows,)), rows < count, first + tl.arange(0, WIDTH), units * 32, decoded)
