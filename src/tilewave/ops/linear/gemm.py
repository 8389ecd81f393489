"""The portable matmul on matrix instructions, and how both back ends share a matmul out among programs."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, load_columns, load_rows, row_start
from tilewave.kernels.blocks import load_blocks
from tilewave.kernels.numbers import operand, stored_operand
from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.linear.epilogue import Matrix, Output, gated, load_bias, load_residual, store, whole_vectors

BAND_ROWS = tl.constexpr(2304)


class Work(NamedTuple):
    """Axis 0 of the grid takes the tiles, and axis 1 the splits of the inputs."""

    units: tl.tensor  # of 32 inputs
    split_steps: tl.tensor
    parts: tl.tensor  # float32 [splits, rows, columns of the sums]
    deferred: tl.tensor  # whether the sums go to `parts`, for `finish`
    columns: tl.constexpr  # of a tile
    rows: tl.constexpr
    step: tl.constexpr


@triton.jit
def find_tile(work: Work, output: Output) -> tl.tuple:
    """The first row, and the index among the tiles of columns.

    Neighbours share weights, and find them in the cache. A band of rows meets all the columns before the next begins,
    so that its x stays there too.
    """
    down = tl.cdiv(output.rows, work.rows)
    if work.rows < 128:  # such a tile is for few rows, or for float32
        return tl.program_id(0) % down * work.rows, tl.program_id(0) // down
    else:
        BAND: tl.constexpr = BAND_ROWS // work.rows
        in_band = tl.num_programs(0) // down * BAND
        first, index = tl.program_id(0) // in_band * BAND, tl.program_id(0) % in_band
        height = tl.minimum(down - first, BAND)
        return (first + index % height) * work.rows, index // height


@triton.jit
def find_steps(work: Work) -> tl.tuple:
    first = tl.program_id(1) * work.split_steps
    return first, tl.minimum(first + work.split_steps, tl.cdiv(work.units * 32, work.step))


@triton.jit
def half_starts(work: Work, output: Output, tile: tl.tensor) -> tl.tuple:
    """The weight's first row for each half of a tile. One that applies the gate has gate rows, then their up rows."""
    gates = (output.gated != 0) & (work.deferred == 0)
    first = tile * tl.where(gates, work.columns // 2, work.columns)
    return first, first + tl.where(gates, output.columns, work.columns // 2)


@triton.jit
def weight_rows(matrix: Matrix, work: Work, output: Output, tile: tl.tensor, lines: tl.tensor) -> tl.tensor:
    """The weight's row for each of a tile's lines."""
    starts = half_starts(work, output, tile)
    HALF: tl.constexpr = work.columns // 2
    return tl.minimum(tl.where(lines < HALF, starts[0], starts[1] - HALF) + lines, matrix.columns - 1)


@triton.jit
def store_part(
    matrix: Matrix, work: Work, output: Output, rows: tl.tensor, columns: tl.tensor, sums: tl.tensor
) -> None:
    """`sums` is [rows, columns]."""
    width = whole_vectors(output, output.columns).to(tl.int64) * (1 + output.gated)
    starts = (
        work.parts + (tl.program_id(1) * output.rows.to(tl.int64) + rows) * width + whole_vectors(output, matrix.first)
    )
    inside = (rows < output.rows)[:, None] & (columns < whole_vectors(output, matrix.columns))[None, :]
    tl.store(starts[:, None] + columns[None, :], sums, inside)


@triton.jit
def apply_gate(sums: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """[lines, rows] -> [lines / 2, rows]"""
    gate, up = sums.reshape(2, sums.shape[0] // 2, sums.shape[1]).permute(1, 2, 0).split()
    return gated(gate, up, KIND)


@triton.jit
def store_tile(matrix: Matrix, output: Output, rows: tl.tensor, columns: tl.tensor, values: tl.tensor) -> None:
    """`values` is [rows, columns], and lacks only the residual."""
    count = whole_vectors(output, tl.minimum(matrix.columns, output.columns))
    inside = (rows < output.rows)[:, None] & (columns < count)[None, :]
    columns = (whole_vectors(output, matrix.first) + columns)[None, :]
    store(output, rows[:, None], columns, inside, values + load_residual(output, rows[:, None], columns, inside))


@triton.jit
def _multiply(matrix: Matrix, x: Rows, work: Work, output: Output, first_row: tl.tensor, tile: tl.tensor) -> None:
    dtype: tl.constexpr = x.base.dtype.element_ty
    rows, lines = first_row + tl.arange(0, work.rows), tl.arange(0, work.columns)
    tile_rows = weight_rows(matrix, work, output, tile, lines)
    starts, size = row_start(x, (rows,)), work.units * 32
    sums = tl.zeros([work.columns, work.rows], tl.float32)
    first_step, end_step = find_steps(work)
    for step in range(first_step, end_step):
        channels = tl.arange(0, work.step) + step * work.step
        part = load_columns(x, starts, rows < output.rows, channels, size)
        if not matrix.quantized:
            weights = stored_operand(
                load_rows(matrix.planes, row_start(matrix.planes, (tile_rows,)), None, channels, size), dtype
            )
        else:
            weights = load_blocks(matrix.planes, (tile_rows,), lines >= 0, step * work.step, work.step, size, dtype)
        sums = tl.dot(weights, operand(part, dtype), sums, input_precision="ieee")

    if work.deferred != 0:
        store_part(matrix, work, output, rows, tile * work.columns + lines, tl.trans(sums))
    else:
        sums += load_bias(output, matrix.first + tile_rows, lines >= 0)[:, None]
        if output.gated != 0:
            columns = tile * (work.columns // 2) + tl.arange(0, work.columns // 2)
            store_tile(matrix, output, rows, columns, tl.trans(apply_gate(sums, output.gate)))
        else:
            store_tile(matrix, output, rows, tile * work.columns + lines, tl.trans(sums))


@triton.jit
def gemm(matrices: tl.tuple, x: Rows, work: Work, output: Output, USE_PDL: tl.constexpr) -> None:
    pdl_wait(USE_PDL)
    first_row, tile = find_tile(work, output)
    for index in tl.static_range(len(matrices)):
        tiles = tl.cdiv(matrices[index].columns, work.columns)
        if (tile >= 0) & (tile < tiles):
            _multiply(matrices[index], x, work, output, first_row, tile)
        tile -= tiles
