"""The kernel for one row, which is bound by reading the weights. On AMD it takes a few rows too, one after another.

Unpacking to floats cannot keep up with memory. So x is rounded to 8 bits in units of 32, as ggml does. A thread keeps
its units of x in registers, and takes a unit of weights through eight 4-byte dot products.

Threads come in powers of two, so the units beyond them lie in tails. There a quarter of the threads take each of a
group's four rows.

Every word and column has a tensor of its own, one element a thread. In a 2-D tile, loads of different widths would get
different layouts, and meet through shared memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewave.kernels.addressing import row_start, unhoisted
from tilewave.kernels.dequantize import (
    Planes,
    share_grid,
    ternary_quad,
    ternary_word,
)
from tilewave.kernels.numbers import INTERPRETED, decode
from tilewave.kernels.overlap import pdl_wait, prefetch
from tilewave.ops.linear.dot_products import add_products
from tilewave.ops.linear.epilogue import Matrix, Output, gated, load_bias, load_residual, store
from tilewave.ops.linear.row import GROUP, Row, apart, round_row

SPAN = tl.constexpr(64 if INTERPRETED else 1)  # groups in one tensor; the interpreter's time goes by operations
SLOTS = tl.constexpr(8)  # groups whose sums fill 32 lanes
SHARED_GRID_BITS = tl.constexpr(2)  # of an index, beyond eight; larger grids would crowd programs out of shared memory


class Mixing(NamedTuple):
    """A token whose x is the inputs of its experts, end to end. So one pass gives their weighted sum."""

    experts: tl.tensor  # the token's, and so are the next two
    routing_weights: tl.tensor
    shared: tl.tensor
    count: tl.tensor  # of all the experts
    chosen: tl.constexpr
    has_shared: tl.constexpr


@triton.jit
def _load_apart(pointers: tl.tensor, mask: tl.tensor, ONCE: tl.constexpr) -> tl.tuple:
    return apart(tl.load(pointers, mask[:, :, None], 0, eviction_policy="evict_first" if ONCE else ""))


@triton.jit
def _load_words(start: tl.tensor, units: tl.tuple, mask: tl.tensor, BITS: tl.constexpr) -> tl.tuple:
    """`units` is a pair of counts that add up to the place in the plane."""
    pointers = (start + units[0] * BITS + units[1] * BITS)[:, :, None] + tl.arange(0, min(BITS, 4))[None, None, :]
    if BITS == 8:
        return _load_apart(pointers, mask, False) + _load_apart(pointers + 4, mask, True)
    else:
        return _load_apart(pointers, mask, True)


@triton.jit
def _find_piece(row: Row, mixing: Mixing, PIECE: tl.constexpr) -> tl.tuple:
    """The first piece is a unit for each thread, and the others are the tails.

    A piece is its units of x, whether they exist, their weights' place in a stack, their units there, and their gain.
    """
    QUARTER: tl.constexpr = row.threads // GROUP
    thread = tl.arange(0, row.threads)[None, :]
    unit = thread if PIECE == 0 else row.threads + (PIECE - 1) * QUARTER + thread % QUARTER
    if mixing is None:
        return unit, unit < row.units, (), unit, tl.full(unit.shape, 1.0, tl.float32)
    else:
        EACH: tl.constexpr = row.units // mixing.chosen
        expert = tl.load(mixing.experts + unit // EACH, unit < row.units, -1)
        inside = (expert >= 0) & (expert < mixing.count)
        return unit, inside, (expert,), unit % EACH, tl.load(mixing.routing_weights + unit // EACH, inside, 0.0)


@triton.jit
def _tail_line(row: Row) -> tl.tensor:
    return tl.arange(0, row.threads)[None, :] // (row.threads // GROUP)


@triton.jit
def _load_ternary(
    planes: Planes, place: tl.tuple, first_block: tl.tensor, unit: tl.tensor, inside: tl.tensor
) -> tl.tuple:
    """A unit's eight quads. Its codes are spread over the block, so they are gathered here and now."""
    last, quads = tl.load(row_start(planes.high, place) + first_block + unit // 8, inside, 0), ()
    for quad in tl.static_range(8):
        word = tl.load(row_start(planes.low, place) + first_block * 12 + ternary_word(unit, quad), inside, 0)
        quads = quads + (ternary_quad(word, last, unit, quad),)  # type: ignore[assignment]
    return quads


@triton.jit
def _first_row(row: Row, group: tl.tensor) -> tl.tensor:
    """With a gate, a group has two gate rows and their up rows."""
    return group.to(tl.int64) * (GROUP // 2 if row.gated else GROUP)


@triton.jit
def _line_offset(row: Row, output: Output, line: tl.tensor) -> tl.tensor:
    """From a group's first row."""
    return tl.cast(line % 2 * output.columns + line // 2 if row.gated else line, tl.int64)


@triton.jit
def _load_line(planes: Planes, piece: tl.tuple, rows: tl.tuple, exists: tl.tensor, UNITS: tl.constexpr) -> tl.tuple:
    """The low words, the high words and the factors. A matrix's planes are contiguous, with UNITS in a row.

    `rows` is the group's first and the line's offset. They stay apart, since only the first changes in a loop.
    """
    inside, place = piece[1] & exists, piece[2]
    first, unit = rows[0] * UNITS, rows[1] * UNITS + piece[3]
    if planes.ternary:
        low = _load_ternary(planes, place, (rows[0] + rows[1]) * (UNITS // 8), piece[3], inside)
    else:
        low = _load_words(row_start(planes.low, place), (unit, first), inside, planes.low_bits)
    high = low
    if planes.high_bits > 0:
        high = _load_words(row_start(planes.high, place), (unit, first), inside, planes.high_bits)
    BLOCKS: tl.constexpr = UNITS // planes.units
    block = rows[1] * BLOCKS + piece[3] // planes.units
    scales = tl.load(row_start(planes.scales, place) + block + rows[0] * BLOCKS, inside, 0)
    subs = tl.load(row_start(planes.subs, place) + unit + first, inside, 0) if planes.groups > 0 else scales
    return low, high, (scales, subs)


@triton.jit
def _load_group(
    planes: Planes,
    row: Row,
    output: Output,
    pieces: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    UNITS: tl.constexpr,
) -> tl.tuple:
    """Each of a group's rows for the first piece, and then one for each tail."""
    group, loaded = tl.arange(0, SPAN)[:, None] + first, ()  # type: tl.tensor, tl.tuple
    for slot in tl.static_range(GROUP + row.tails):
        offset = _line_offset(row, output, slot if slot < GROUP else _tail_line(row))
        piece = pieces[0 if slot < GROUP else slot - GROUP + 1]
        piece = piece[:3] + (unhoisted(piece[3], first, row.threads == 256 and row.gated),)
        loaded = loaded + (_load_line(planes, piece, (_first_row(row, group), offset), group < end, UNITS),)
    return loaded


@triton.jit
def _prefetch_group(planes: Planes, row: Row, output: Output, group: tl.tensor, end: tl.tensor) -> None:
    if group < end:
        unit = tl.minimum(tl.arange(0, row.threads), row.units - 1)
        for line in tl.static_range(GROUP):
            weight_row = _first_row(row, group) + _line_offset(row, output, line)
            prefetch(planes.low.base + (weight_row * row.units + unit) * planes.low_bits)


@triton.jit
def _among_lanes(values: tl.tensor, COUNT: tl.constexpr, APART: tl.constexpr) -> tl.tensor:
    """Each lane gets the sum of COUNT lanes that are APART from each other."""
    by_lane = values.reshape(SPAN, values.shape[1] // (COUNT * APART), COUNT, APART)
    return tl.sum(by_lane, 2, keep_dims=True).broadcast_to(by_lane.shape).reshape(values.shape)


@triton.jit
def _warp_sums(sums: tl.tuple) -> tl.tensor:
    """A group's sums over 32 lanes, each row's in a quarter of them. Parting the rows early halves the shuffles."""
    lane = tl.arange(0, sums[0].shape[1])[None, :]
    halved = [_among_lanes(partial, 2, 16) for partial in sums]
    even = _among_lanes(tl.where((lane & 16) == 0, halved[0], halved[2]), 2, 8)
    odd = _among_lanes(tl.where((lane & 16) == 0, halved[1], halved[3]), 2, 8)
    return _among_lanes(tl.where((lane & 8) == 0, even, odd), SLOTS, 1)


@triton.jit
def _mixed_in(mixing: Mixing, row: Row, output: Output, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """The experts' biases and the shared expert, by their routing weights."""
    total = tl.zeros(columns.shape, tl.float32)
    for index in tl.static_range(mixing.chosen if row.biased else 0):
        expert = tl.load(mixing.experts + index)
        pointers = row_start(output.bias, (expert,)) + columns.to(tl.int64) * output.bias.channel_stride
        bias = tl.load(pointers, inside & (expert >= 0) & (expert < mixing.count), 0.0)
        total += decode(bias, tl.float32) * tl.load(mixing.routing_weights + index)
    if mixing.has_shared:
        shared = decode(tl.load(mixing.shared + columns, inside, 0.0), tl.float32)
        total += shared * tl.load(mixing.routing_weights + mixing.chosen)
    return total


@triton.jit
def _group_sums(planes: Planes, row: Row, loaded: tl.tuple, grid: tl.tensor, x: tl.tuple, group: tl.tensor) -> tl.tuple:
    """Each thread's products with each of a group's rows."""
    of_tails, sums = tl.zeros([SPAN, row.threads], tl.float32), ()  # type: tl.tensor, tl.tuple
    for tail in tl.static_range(row.tails):
        of_tails = add_products(of_tails, planes, loaded[GROUP + tail], grid, x[1 + tail], row.nvidia)
    for line in tl.static_range(GROUP):
        is_own = unhoisted(_tail_line(row), group, row.threads == 512 and planes.high_bits > 0) == line
        sums = sums + (add_products(tl.where(is_own, of_tails, 0.0), planes, loaded[line], grid, x[0], row.nvidia),)
    return sums


@triton.jit
def _completed(
    row: Row, output: Output, kept: tl.tensor, factor: tl.tensor, bias: tl.tensor, columns: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """A run's outputs, from the sums that the warps kept."""
    totals = tl.sum(kept.reshape(SPAN, row.threads // 32, GROUP, SLOTS), 1).permute(2, 0, 1) * factor
    if row.gated:
        gate, up = totals.reshape(columns.shape[0], 2).split()
        if row.biased:
            up += load_bias(output, output.columns + columns, inside)
        return gated(gate + bias, up, output.gate)
    else:
        return totals.reshape(columns.shape[0]) + bias


@triton.jit
def multiply(
    matrix: Matrix,
    row: Row,
    output: Output,
    program: tl.tensor,
    programs: tl.tensor,
    USE_PDL: tl.constexpr,
    mixing: Mixing = None,  # type: ignore[assignment]
) -> None:
    UNITS: tl.constexpr = row.units if mixing is None else row.units // mixing.chosen
    groups = matrix.columns // GROUP
    first = program * (groups // programs) + tl.minimum(program, groups % programs)
    end = first + groups // programs + (program < groups % programs).to(tl.int32)
    pieces = ()  # type: tl.tuple
    for piece in tl.static_range(1 + row.tails):
        pieces = pieces + (_find_piece(row, mixing, piece),)
    loaded = _load_group(matrix.planes, row, output, pieces, first, end, UNITS)
    if row.prefetches and not INTERPRETED and not matrix.planes.ternary:  # more would delay the kernel before
        _prefetch_group(matrix.planes, row, output, first + 1, end)
    grid = None
    if matrix.planes.entry > 0 and matrix.planes.own_bits <= SHARED_GRID_BITS and row.nvidia and not INTERPRETED:
        grid = share_grid(matrix.planes, row.threads)
    pdl_wait(USE_PDL)  # the weights are on their way while x is still being made
    DEALT: tl.constexpr = matrix.planes.entry == 0 and not matrix.planes.ternary
    rounded = (round_row(row, pieces, DEALT),) * row.count
    if row.count > 1:
        # No launch has a third axis. Its index keeps this a loop, or all rows' values would be in registers at once.
        for later in range(1, row.count + tl.program_id(2)):
            x = row.x + tl.minimum(later, output.rows - 1) * row.stride
            rounded = rounded[1:] + (round_row(Row(x, *row[1:]), pieces, DEALT),)

    WIDTH: tl.constexpr = GROUP // 2 if row.gated else GROUP  # outputs of a group
    for start in range(first, end, SLOTS * SPAN):
        outputs = tl.arange(0, SLOTS * SPAN * WIDTH) + start * WIDTH
        inside, columns = outputs < end * WIDTH, matrix.first + outputs
        if mixing is None:
            bias = load_bias(output, columns, inside) if row.biased else 0.0
        else:
            bias = _mixed_in(mixing, row, output, columns, inside)
        IS_ADDED_EARLY: tl.constexpr = row.residual and not row.gated and row.count == 1
        if IS_ADDED_EARLY:
            bias += load_residual(output, outputs * 0, columns, inside)

        # Each warp keeps its sums for a run of groups, one a lane, so warps meet only once for the run.
        kept = (tl.zeros([SPAN, row.threads], tl.float32),) * row.count
        for group in range(start, tl.minimum(start + SLOTS * SPAN, end), SPAN):
            sums = [_group_sums(matrix.planes, row, loaded, grid, one[0], group) for one in rounded]
            loaded = _load_group(matrix.planes, row, output, pieces, group + SPAN, end, UNITS)
            is_own, updated = tl.arange(0, row.threads)[None, :] % SLOTS * SPAN == group - start, ()  # type: tl.tensor, tl.tuple
            for index in tl.static_range(row.count):
                updated = updated + (tl.where(is_own, _warp_sums(sums[index]), kept[index]),)
            kept = updated

        for index in tl.static_range(row.count):
            values = _completed(row, output, kept[index], rounded[index][1], bias, columns, inside)
            is_stored = inside & (index < output.rows) if index > 0 else inside
            if row.residual and not IS_ADDED_EARLY:
                values += load_residual(output, outputs * 0 + index, columns, is_stored)
            store(output, outputs * 0 + index, columns, is_stored, values)


@triton.jit
def gemv(matrices: tl.tuple, programs: tl.tuple, row: Row, output: Output, USE_PDL: tl.constexpr) -> None:
    """Each matrix has its count of `programs`, and each of those a run of its columns."""
    program = tl.program_id(0)
    for index in tl.static_range(len(matrices)):
        if (program >= 0) & (program < programs[index]):
            multiply(matrices[index], row, output, program, programs[index], USE_PDL)
        program -= programs[index]
