"""The kernels that go before a matmul of several rows: the norm, and unpacking for the vendor's own matmul."""

import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, load_rows, row_start, store_rows
from tilewave.kernels.blocks import load_blocks
from tilewave.kernels.dequantize import Planes
from tilewave.kernels.numbers import decode
from tilewave.kernels.overlap import pdl_pass, pdl_wait


@triton.jit
def rms_norm(
    x: Rows, weight: Rows, out: Rows, epsilon: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    """A program takes one row, whole."""
    row, channels = tl.program_id(0) + tl.arange(0, 1), tl.arange(0, BLOCK)
    gains = load_rows(weight, row_start(weight, (row * 0,)), None, channels, SIZE)
    pdl_pass(USE_PDL)
    values = decode(load_rows(x, row_start(x, (row,)), None, channels, SIZE), tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + epsilon)
    store_rows(out, row_start(out, (row,)), row >= 0, channels, SIZE, values * decode(gains, tl.float32))


@triton.jit
def unpack(
    weight: Planes,
    out: Rows,
    first_row: tl.tensor,
    count: tl.tensor,
    units: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    across = tl.cdiv(units * 32, WIDTH)
    rows, first = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS), tl.program_id(0) % across * WIDTH
    decoded = load_blocks(weight, (first_row + rows,), rows < count, first, WIDTH, units * 32, tl.float32, True)
    store_rows(out, row_start(out, (rows,)), rows < count, first + tl.arange(0, WIDTH), units * 32, decoded)
