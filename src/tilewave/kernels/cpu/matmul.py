"""The inner loops of every matmul: some rows of one weight matrix times some tokens, into float32 sums.

One token meets each span as it is decoded. For several, a panel of rows is unpacked into the L1 cache, and tiles of
tokens pass over it. Vectors always run along the inputs, so neither side is transposed, and any count of tokens fits.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tilewave.formats.codec import FLOAT_TYPES
from tilewave.formats.table import Format, named
from tilewave.kernels.cpu import maths, primitives
from tilewave.kernels.cpu.activations import ROUNDED_SPAN_BYTES, StoredPiece, piece_bytes
from tilewave.kernels.cpu.layouts import Blocks, Layout
from tilewave.kernels.cpu.weights import LANE_VALUES, SPAN, Span, coding
from tilewave.runtime.cpu import ir
from tilewave.runtime.cpu.arrays import Array, Lanes, array_at, vectors
from tilewave.runtime.cpu.ir import Integer, Value, Variable, each, fma
from tilewave.runtime.cpu.tasks import Routine
from tilewave.runtime.launch import ceil_div

MOST_TOKENS, MOST_ROWS = 64, 256  # of one call
SUMS_WIDTH = MOST_ROWS + 16  # a panel's last rows may not exist

_PANEL_ROW_BYTES = 3072  # which holds 2048 rounded values, or 768 floats
_AHEAD = 4096  # bytes that weights are asked for before they are needed


class Call(NamedTuple):
    """The parameters of a routine that fills `sums` [tokens, SUMS_WIDTH]."""

    planes: Value  # for each, the address of its first row and the bytes to the next
    rows: Value
    inputs: Value
    x: Value  # a pointer to each token's activations
    tokens: Value
    sums: Value
    tiles: Value  # the routine for a panel

    def row(self, layout: Layout, number: Value) -> Blocks:
        planes = [self.planes + 16 * index for index in range(len(layout.sizes))]
        return Blocks(layout, [plane.load("ptr") + number * (plane + 8).load("i64") for plane in planes])


_CALL = ("ptr", "i64", "i64", "ptr", "i64", "ptr", "ptr")
_TILES = ("ptr", "i64", "ptr", "i64", "i64", "ptr")


class Loops(NamedTuple):
    one_token: Any
    several_tokens: Any
    tiles: Any


def loops(layout: Layout, inputs: int, tokens: range, *, rounds: bool) -> Loops:
    """The routines for calls with these counts of tokens. `rounds` is whether the activations are 8-bit."""
    format = layout.format
    constants = layout, inputs % SPAN if format.fused else 0, rounds
    several, one = Routine(_several_tokens, _CALL, constants), Routine(_one_token, _CALL, constants)
    if format.has_integers and not rounds:
        one = several
    if max(tokens) == 1 and one != several:
        return Loops(one, one, one)
    tiles = Routine(_tiles, _TILES, (format.name if rounds else None,))
    return Loops(one if 1 in tokens else several, several, tiles)


def multiply(routines: Loops, call: Call) -> None:
    ir.call(ir.where(call.tokens > 1, routines.several_tokens, routines.one_token), "void", 0, *call)


def spans(inputs: Value, tail: int) -> Iterator[tuple[Value, int]]:
    """A loop over the number and size of each span. Only a row's end has one of `tail` values."""
    whole = inputs // SPAN
    for index in each(0, whole):
        yield index, SPAN
    if tail:
        with ir.when(inputs % SPAN > 0):
            yield whole, tail


def plain_values(row: Blocks) -> Array:
    """Of a format that has no blocks."""
    return array_at(row.addresses[0], 0, dtype=FLOAT_TYPES[row.layout.format.name])


def _add_product(total: Variable, weights: StoredPiece, x: StoredPiece, format: Format) -> None:
    """What depends on x alone is shared by the rows of a tile."""
    assert x.extra is not None
    sums, (zero, largest) = x.extra.view("i32"), coding(format)
    products = primitives.dot(weights.codes, x.codes, largest, sums * -zero).to("float")
    total.value = fma(products, weights.scales * x.scales, total.value)
    if format.has_offset and weights.extra is not None:
        total.value = fma(weights.extra, sums.to("float") * -x.scales, total.value)


def _one_token(layout: Layout, tail: int, rounds: bool, *arguments: Value) -> None:
    call, format = Call(*arguments), layout.format
    x, sums = call.x.load("ptr"), array_at(call.sums, SUMS_WIDTH)
    ahead = ceil_div(_AHEAD, format.nbytes(SPAN)) * SPAN  # in values
    for number in each(0, call.rows):
        row, total = call.row(layout, number), Variable(maths.zeros(ir.isa().lanes * (1 if rounds else 4)))
        if rounds:
            for index, count in spans(call.inputs, tail):
                blocks = row.after(index * SPAN)
                blocks.after(ahead).prefetch(count)
                for place, piece in enumerate(Span(blocks, count).pieces()):
                    activations = StoredPiece.load(x + (index * ROUNDED_SPAN_BYTES + place * piece_bytes()))
                    _add_product(total, StoredPiece(*piece), activations, format)
        elif format.float_codes:
            for index, count in spans(call.inputs, tail):
                blocks, width = row.after(index * SPAN), total.value.lanes
                blocks.after(ahead).prefetch(count)
                for first, values in Span(blocks, count).scaled_fp8(width):
                    total.value = fma(values, array_at(x, 0)[Lanes(index * SPAN + first, width)], total.value)
        else:
            for lanes in vectors(call.inputs, total.value.lanes):
                row.after(lanes.start + ahead).prefetch(lanes.width)
                total.value = fma(
                    plain_values(row)[lanes], array_at(x, 0)[Lanes(lanes.start, lanes.width)], total.value
                )
        sums[number] = maths.across(total.value)


def _panel_rows() -> int:
    return min(ir.isa().registers // 4, ir.isa().lanes)


def _several_tokens(layout: Layout, tail: int, rounds: bool, *arguments: Value) -> None:
    call, height = Call(*arguments), _panel_rows()
    panel, sums = ir.stack(height * _PANEL_ROW_BYTES), array_at(call.sums, MOST_TOKENS, SUMS_WIDTH)
    span_bytes = ROUNDED_SPAN_BYTES if rounds else 4 * SPAN
    chunk = _PANEL_ROW_BYTES // span_bytes * SPAN
    for token in each(0, call.tokens):
        for column in each(0, call.rows, ir.isa().lanes):
            sums[token, Lanes(column, ir.isa().lanes)] = 0.0
    for start in each(0, call.inputs, chunk):
        count = ir.minimum(call.inputs - start, chunk)
        for first in each(0, call.rows, height):
            for row in each(0, height):
                blocks, next_panels = (
                    call.row(layout, number).after(start)
                    for number in (ir.minimum(first + row, call.rows - 1), first + row + height)
                )
                _unpack_row(blocks, next_panels, tail, rounds, count, panel + row * _PANEL_ROW_BYTES)
            offset = start // SPAN * span_bytes
            ir.call(call.tiles, "void", 0, panel, count, call.x, offset, call.tokens, sums.at(0, first))


def _unpack_row(row: Blocks, later: Blocks, tail: int, rounds: bool, count: Value, out: Value) -> None:
    floats = array_at(out, 0)
    if not row.layout.format.fused:
        for lanes in vectors(count):
            later.after(lanes.start).prefetch(1)
            floats[Lanes(lanes.start, lanes.width)] = plain_values(row)[lanes]
        return
    for index, size in spans(count, tail):
        span = Span(row.after(index * SPAN), size)
        later.after(index * SPAN).prefetch(size)
        if not rounds:
            span.store_floats(floats, index * SPAN)
            continue
        for number, piece in enumerate(span.pieces()):
            StoredPiece(*piece).store(out + (index * ROUNDED_SPAN_BYTES + number * piece_bytes()))


def _tiles(name: str | None, panel: Value, count: Value, x: Value, offset: Value, tokens: Value, out: Value) -> None:
    """Add the panel's products with every token to the sums. `name` is the format, if the activations are rounded."""
    width, height, sums = ir.isa().lanes, _panel_rows(), array_at(out, MOST_TOKENS, SUMS_WIDTH)
    step = piece_bytes() if name else 4 * width
    values = width * LANE_VALUES if name else width
    end = (count + (values - 1)) // values * step

    def tile(first: Integer, length: int) -> None:
        rows = [(x + 8 * (first + token)).load("ptr") + offset for token in range(length)]
        totals = [[Variable(maths.zeros()) for _ in range(height)] for _ in rows]
        for place in each(0, end, step):
            activations: list[Any] = [
                StoredPiece.load(row + place) if name else (row + place).load("float", width) for row in rows
            ]
            for row in range(height):
                address = panel + (place + row * _PANEL_ROW_BYTES)
                weights = StoredPiece.load(address) if name else address.load("float", width)
                for one, of_token in zip(activations, totals, strict=True):
                    if isinstance(weights, StoredPiece):
                        _add_product(of_token[row], weights, one, named(name))
                    else:
                        of_token[row].value = fma(weights, one, of_token[row].value)
        for token, of_token in enumerate(totals):
            sums[first + token, Lanes(0, height)] += maths.across_each([total.value for total in of_token])

    length = 2 if name else 3
    whole = tokens - tokens % length
    for first in each(0, whole, length):
        tile(first, length)
    for first in each(whole, tokens):
        tile(first, 1)
