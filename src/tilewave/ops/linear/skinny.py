"""The kernel for up to 16 rows on NVIDIA, where a matmul is so short that its start and end weigh as much as its reads.

A program's warps share out the inputs, so no second kernel has to add up splits. Nothing passes through shared memory
but the sums. `mma` may take its inputs in any order, so a lane loads whole units, and the 32 values of x that match.
Every tensor here has one element for each thread.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewave.kernels.addressing import Rows, row_start
from tilewave.kernels.dequantize import Planes
from tilewave.kernels.levels import levels, round_factors, scale
from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.linear.by_thread import load_unit, load_words, threads
from tilewave.ops.linear.epilogue import Matrix, Output, gated, load_bias
from tilewave.ops.linear.gemm import Work, store_part, store_tile, weight_rows
from tilewave.ops.linear.prologue import INTERLEAVED_STRIDE, interleaved


@gluon.constexpr_function
def _mma_text(dtype: gl.dtype) -> str:
    kind = "bf16" if dtype == gl.bfloat16 else "f16"
    operands = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"
    return f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands};"


@gluon.jit
def _mma(a: gl.tuple, b: gl.tuple, sums: gl.tuple, dtype: gl.constexpr) -> gl.tuple:
    registers: gl.constexpr = "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f"
    return gl.inline_asm_elementwise(
        _mma_text(dtype), registers, a + b + sums, (gl.float32, gl.float32, gl.float32, gl.float32), True, 1
    )


@gluon.jit
def _load_units(planes: Planes, thread_rows: gl.tuple, unit: gl.tensor, work: Work) -> gl.tuple:
    loaded = ()  # type: gl.tuple
    for line in gl.static_range(len(thread_rows)):
        loaded = loaded + (load_unit(planes, (thread_rows[line],), unit, unit < work.units, True),)
    return loaded


@gluon.jit
def _load_x(
    x: Rows, work: Work, output: Output, line: gl.tensor, unit: gl.tensor, INTERLEAVED: gl.constexpr
) -> gl.tuple:
    """For each eight rows. Past the last unit the weights are zeros, and past the last row nothing is stored."""
    words = ()  # type: gl.tuple
    for eight in gl.static_range(work.rows // 8):
        if INTERLEAVED:
            starts = x.base.to(gl.pointer_type(gl.int32)) + 4 * interleaved(line, gl.minimum(unit, work.units - 1))
            words = words + (load_words(starts + 4 * interleaved(8 * eight, 0), None, 16, False, INTERLEAVED_STRIDE),)
        else:
            row = gl.minimum(line + 8 * eight, output.rows - 1)
            starts = row_start(x, (row,)).to(gl.pointer_type(gl.int32)) + 16 * gl.minimum(unit, work.units - 1)
            words = words + (load_words(starts, None, 16, False),)
    return words


@gluon.jit
def _words_of_quad(words: gl.tuple, QUAD: gl.constexpr) -> gl.tuple:
    """Those of a unit's words that the lane with this number would hold for wgmma."""
    return (words[QUAD], words[QUAD + 4]) if len(words) == 8 else (words[QUAD % len(words)],)


@gluon.jit
def _pair(
    planes: Planes, unit: gl.tuple, GROUP: gl.constexpr, QUAD: gl.constexpr, PAIR: gl.constexpr, dtype: gl.constexpr
) -> gl.tensor:
    low, high, factors = unit
    low_words = low if planes.entry > 0 else _words_of_quad(low, QUAD)
    pair = levels(planes, (low_words, _words_of_quad(high, QUAD), factors[1]), 0, GROUP, PAIR, QUAD, dtype)
    return scale(planes, pair, factors[0][GROUP % len(factors[0])], GROUP, dtype)


@gluon.jit
def _add_products(planes: Planes, loaded: gl.tuple, x: gl.tuple, sums: gl.tuple, dtype: gl.constexpr) -> gl.tuple:
    """A block of `mma` takes a line from each half of the tile. `x` and a block's sums go by eight rows."""
    BLOCKS: gl.constexpr = len(sums)
    added = ()  # type: gl.tuple
    for block in gl.static_range(BLOCKS):
        upper = (loaded[block][0], loaded[block][1], round_factors(planes, loaded[block][2], dtype))
        lower = (
            loaded[BLOCKS + block][0],
            loaded[BLOCKS + block][1],
            round_factors(planes, loaded[BLOCKS + block][2], dtype),
        )
        accumulators = sums[block]
        for quad in gl.static_range(4):
            for group in gl.static_range(2):
                a = (_pair(planes, upper, group, quad, 0, dtype), _pair(planes, lower, group, quad, 0, dtype))  # type: gl.tuple
                a = a + (_pair(planes, upper, group, quad, 1, dtype), _pair(planes, lower, group, quad, 1, dtype))
                updated = ()  # type: gl.tuple
                for eight in gl.static_range(len(x)):
                    b = (x[eight][8 * group + quad], x[eight][8 * group + 4 + quad])
                    updated = updated + (_mma(a, b, accumulators[eight], dtype),)
                accumulators = updated
        added = added + (accumulators,)
    return added


@gluon.jit
def _total(sums: gl.tuple, EIGHT: gl.constexpr) -> gl.tensor:
    """[those eight rows, lines of a half, half], over all warps."""
    blocks = ()  # type: gl.tuple
    for index in gl.static_range(len(sums)):
        accumulator = sums[index][EIGHT]
        blocks = blocks + (gl.join(gl.join(accumulator[0], accumulator[1]), gl.join(accumulator[2], accumulator[3])),)
    both = blocks[0] if len(sums) == 1 else gl.join(blocks[0], blocks[len(sums) - 1])
    by_axis = both.reshape(gl.num_warps(), 8, 4, 2, 2, len(sums)).permute(0, 2, 3, 5, 1, 4)
    layout: gl.constexpr = gl.BlockedLayout(
        [gl.num_warps(), 1, 1, 2], [1, 4 // len(sums), 8 * len(sums), 1], [1, gl.num_warps(), 1, 1], [3, 2, 1, 0]
    )
    return gl.sum(gl.convert_layout(by_axis.reshape(gl.num_warps(), 8, 8 * len(sums), 2), layout), 0)


@gluon.jit
def _finish(
    matrix: Matrix, work: Work, output: Output, tile: gl.tensor, totals: gl.tensor, FIRST_ROW: gl.constexpr
) -> None:
    first, second = totals.split()
    rows = FIRST_ROW + gl.arange(0, 8, gl.SliceLayout(1, first.type.layout))
    lines = gl.arange(0, first.shape[1], gl.SliceLayout(0, first.type.layout))
    columns = tile * work.columns + lines
    if work.deferred != 0:
        store_part(matrix, work, output, rows, columns, first)
        store_part(matrix, work, output, rows, columns + first.shape[1], second)
    else:
        first += load_bias(output, matrix.first + weight_rows(matrix, work, output, tile, lines), lines >= 0)[None, :]
        second += load_bias(
            output, matrix.first + weight_rows(matrix, work, output, tile, lines + first.shape[1]), lines >= 0
        )[None, :]
        if output.gated != 0:
            store_tile(matrix, output, rows, tile * first.shape[1] + lines, gated(first, second, output.gate))
        else:
            store_tile(matrix, output, rows, columns, first)
            store_tile(matrix, output, rows, columns + first.shape[1], second)


@gluon.jit
def _multiply(
    matrix: Matrix,
    planes: Planes,
    x: Rows,
    work: Work,
    output: Output,
    tile: gl.tensor,
    STAGES: gl.constexpr,
    INTERLEAVED: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    STEP: gl.constexpr = work.step // 32
    dtype: gl.constexpr = x.base.dtype.element_ty
    thread = threads()
    line, unit = thread % 32 // 4, thread // 32 * 4 + thread % 4
    thread_rows, loaded, sums = (), (), ()  # type: gl.tuple, gl.tuple, gl.tuple
    for eight in gl.static_range(work.columns // 8):
        thread_rows = thread_rows + (weight_rows(matrix, work, output, tile, line + 8 * eight),)
    for stage in gl.static_range(STAGES):
        loaded = loaded + (_load_units(planes, thread_rows, unit + stage * STEP, work),)
    pdl_wait(USE_PDL)  # the weights are on their way while x is still being made

    zero = gl.zeros_like(thread).to(gl.float32)
    for _ in gl.static_range(work.columns // 16):
        sums = sums + (((zero, zero, zero, zero),) * (work.rows // 8),)
    for first in range(0, work.units, STAGES * STEP):
        coming = ()  # type: gl.tuple
        for stage in gl.static_range(STAGES):
            current = unit + (first + stage * STEP)
            x_words = _load_x(x, work, output, line, current, INTERLEAVED)
            sums = _add_products(planes, loaded[stage], x_words, sums, dtype)
            coming = coming + (_load_units(planes, thread_rows, current + STAGES * STEP, work),)
        loaded = coming
    for eight in gl.static_range(work.rows // 8):
        _finish(matrix, work, output, tile, _total(sums, eight), 8 * eight)


@gluon.jit
def skinny_gemm(
    matrices: gl.tuple,
    x: Rows,
    work: Work,
    output: Output,
    STAGES: gl.constexpr,
    INTERLEAVED: gl.constexpr,
    USE_PDL: gl.constexpr,
) -> None:
    tile = gl.program_id(0)
    for index in gl.static_range(len(matrices)):
        tiles = gl.cdiv(matrices[index].columns, work.columns)
        if (tile >= 0) & (tile < tiles):
            _multiply(matrices[index], matrices[index].planes, x, work, output, tile, STAGES, INTERLEAVED, USE_PDL)
        tile -= tiles
