"""The epilogue in Gluon, for a tile of sums [lines, rows] as matrix instructions leave it."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewave.ops.linear.epilogue import Matrix, Output, load_bias
from tilewave.ops.linear.gemm import Work, apply_gate, store_part, store_tile, weight_rows


class Place(NamedTuple):
    """Of a program's tile."""

    first_row: gl.tensor
    tile: gl.tensor  # among those of the matrix's columns
    first_line: gl.tensor  # the matrix's first row in the sources
    order: gl.tensor  # None, or the output's row for each row of x, which is negative if it has none
    row_scales: gl.tensor  # None, or those of x in 8 bits


@gluon.constexpr_function
def _in_vectors(width: int, warps: int) -> gl.BlockedLayout:
    """Of [rows, width], with neighbouring lanes on neighbouring runs of eight."""
    across = min(width // 8, 32)
    return gl.BlockedLayout([1, 8], [32 // across, across], [warps, 1], [1, 0])


@gluon.constexpr_function
def _halvings(width: int, until: int) -> int:
    return (width // until).bit_length() - 1


@gluon.jit
def cut(x: gl.tensor, WIDTH: gl.constexpr) -> gl.tuple:
    """[lines, a multiple of WIDTH] in pieces of WIDTH, each of which stays in its threads."""
    pieces = (x,)
    for _ in gl.static_range(_halvings(x.shape[1], WIDTH)):
        finer = ()
        for index in gl.static_range(len(pieces)):
            first, second = pieces[index].reshape(x.shape[0], 2, pieces[index].shape[1] // 2).permute(0, 2, 1).split()
            finer = finer + (first, second)  # type: ignore[assignment]
        pieces = finer  # type: ignore[assignment]
    return pieces


@gluon.jit
def _store(matrix: Matrix, work: Work, output: Output, place: Place, sums: gl.tensor, PART: gl.constexpr) -> None:
    """Turn [columns, rows] round through shared memory, a piece at a time, so that the stores are whole vectors."""
    ROWS: gl.constexpr = min(sums.shape[1], 1024 * gl.num_warps() // sums.shape[0])
    layout: gl.constexpr = _in_vectors(sums.shape[0], gl.num_warps())
    columns = place.tile * sums.shape[0] + gl.arange(0, sums.shape[0], gl.SliceLayout(0, layout))
    pieces = cut(sums, ROWS)
    for index in gl.static_range(len(pieces)):
        values = gl.convert_layout(pieces[index].permute(1, 0), layout)
        rows = place.first_row + index * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
        if place.order is not None:
            rows = gl.load(place.order + rows)
            rows = gl.where(rows < 0, output.rows, rows)
        if PART and work.deferred != 0:
            store_part(matrix, work, output, rows, columns, values)
        else:
            store_tile(matrix, output, rows, columns, values)


@gluon.jit
def finish_tile(matrix: Matrix, work: Work, output: Output, place: Place, totals: gl.tensor) -> None:
    lines = gl.arange(0, work.columns, gl.SliceLayout(1, totals.type.layout))
    biased = (lines >= 0) & (work.deferred == 0)
    totals += load_bias(output, matrix.first + weight_rows(matrix, work, output, place.tile, lines), biased)[:, None]
    if (output.gated != 0) & (work.deferred == 0):
        _store(matrix, work, output, place, apply_gate(totals, output.gate), False)
    else:
        _store(matrix, work, output, place, totals, True)
