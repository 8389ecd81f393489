"""The kernels that go before a matmul of several rows: the norm, rounding to 8 bits, and unpacking the weights."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, load_floats, load_rows, row_start, store_rows, unravel
from tilewave.kernels.blocks import load_blocks
from tilewave.kernels.dequantize import Planes
from tilewave.kernels.numbers import ROUNDER, decode, encode
from tilewave.kernels.overlap import pdl_pass, pdl_wait, prefetch_gains

INTERLEAVED_ROWS = tl.constexpr(16)
INTERLEAVED_STRIDE = tl.constexpr(4 * INTERLEAVED_ROWS.value)  # in vectors, from one of a unit's to the next


class Rounded(NamedTuple):
    """FP8 with a scale for each row, or integers with one for each unit of 32. Codes are dealt as the weights' are."""

    codes: tl.tensor  # int8 [rows, inputs]
    scales: tl.tensor  # float32 [units, rows], or [1, rows] for FP8
    rows: tl.tensor
    fp8: tl.constexpr


@triton.jit
def interleaved(row: tl.tensor, unit: tl.tensor) -> tl.tensor:
    """The index of a unit's first vector of eight values, in an x that is [units / 4, vectors, rows, 4 units].

    A warp of `skinny_gemm` loads the same vector of four units in eight rows, and here those follow one another.
    """
    return ((unit & -4) * INTERLEAVED_ROWS + row) * 4 + (unit & 3)


@triton.jit
def rms_norm(
    x: Rows,
    weight: Rows,
    out: Rows,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A program takes one row, whole."""
    row, channels = tl.program_id(0) + tl.arange(0, 1), tl.arange(0, BLOCK)
    gains = load_rows(weight, row_start(weight, (row * 0,)), None, channels, SIZE)
    pdl_pass(USE_PDL)
    values = decode(load_rows(x, row_start(x, (row,)), None, channels, SIZE), tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + epsilon)
    values *= decode(gains, tl.float32)
    if INTERLEAVED:
        unit, vector = channels // 32, channels // 8 % 4
        places = 8 * (interleaved(tl.program_id(0), unit) + vector * INTERLEAVED_STRIDE) + channels % 8
        pointers = out.base + tl.max_contiguous(tl.multiple_of(places, 8), 8)[None, :]
        tl.store(pointers, encode(values, out.base.dtype.element_ty), (channels < SIZE)[None, :])
    else:
        store_rows(out, row_start(out, (row,)), row >= 0, channels, SIZE, values)


@triton.jit
def _load_dealt(x: Rows, place: tl.tuple, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """[units, 32]"""
    channels = tl.arange(0, BLOCK // 2) // 8 * 16 + tl.arange(0, BLOCK // 2) % 8
    channels = tl.max_contiguous(tl.multiple_of(channels, 8), 8)
    first, second = load_floats(x, place, None, channels, SIZE), load_floats(x, place, None, channels + 8, SIZE)
    return tl.join(first, second).reshape(BLOCK // 32, 32)


@triton.jit
def round_rows(
    x: Rows,
    leading: tl.tuple,
    norm: Rows,
    out: Rounded,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A program takes one row, whole, through the RMS norm if there is one. A NaN ends up in the scale."""
    row, units = tl.program_id(0), tl.arange(0, BLOCK // 32)
    if norm is not None:
        prefetch_gains(norm.base, SIZE, USE_PDL)
    pdl_pass(USE_PDL)
    values = _load_dealt(x, unravel(row + tl.arange(0, 1), leading), SIZE, BLOCK)
    if norm is not None:
        values *= tl.rsqrt(tl.sum(values * values) / SIZE + epsilon)
        values *= _load_dealt(norm, (tl.zeros([1], tl.int32),), SIZE, BLOCK)
    peaks, poison = tl.max(tl.abs(values), 1), tl.sum(values * 0.0, 1)
    if out.fp8:
        peak = tl.max(peaks)
        values *= tl.where(peak > 1e-35, 448 / peak, 0.0)
        codes = values.to(tl.float8e4nv).to(tl.int8, bitcast=True)
        tl.store(out.scales + row, peak / 448 + tl.sum(poison))
    else:
        whole = values * tl.where(peaks > 1e-35, 127 / peaks, 0.0)[:, None] + ROUNDER
        codes, scales = whole.to(tl.int32, bitcast=True).to(tl.int8), peaks / 127 + poison
        tl.store(out.scales + units.to(tl.int64) * out.rows + row, scales, units < SIZE // 32)
    channels = units[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(out.codes + row.to(tl.int64) * SIZE + channels, codes, channels < SIZE)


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
