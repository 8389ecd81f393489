"""Decodes weights where they lie. Everything follows from the format's record.

A row is taken a span of 256 values at a time, and a span in pieces of 16 values for each lane of a register. A piece
is four registers of codes: lane l of register j has its values 4j to 4j + 3. So a lane's products sum in integers,
and one vector of scales serves the piece.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from tilewave.formats import lattice as lattices
from tilewave.formats.bits import Bits, Joined
from tilewave.formats.table import Format
from tilewave.kernels.cpu import primitives
from tilewave.kernels.cpu.fields import Lane, flags, gather, lane_of
from tilewave.kernels.cpu.layouts import Blocks
from tilewave.runtime.cpu import ir
from tilewave.runtime.cpu.arrays import Array, Lanes, array_at, local
from tilewave.runtime.cpu.ir import Value, where

SPAN = 256
LANE_VALUES = 16

# Each value's byte, and the factor that brings its digit to the front.
_TERNARY = [
    (byte, 3**digit)
    for first, end, digits in ((0, 32, 5), (32, 48, 5), (48, 52, 4))
    for digit in range(digits)
    for byte in range(first, end)
]


class Piece(NamedTuple):
    """A value is scale * (code - the coding's zero) - offset."""

    codes: list[Value]
    scales: Value
    offsets: Value | None


class Coding(NamedTuple):
    """Codes are levels plus `zero`, since the dot products of x86 take one unsigned operand."""

    zero: int
    largest: int  # or `primitives.SIGNED`


def coding(format: Format) -> Coding:
    if format.lattice:
        return Coding(max(format.lattice.levels), 2 * max(format.lattice.levels))
    if format.bits == 8 or (format.table and max(format.table) - min(format.table) > 127):
        return Coding(128, 255) if primitives.takes_any_unsigned_byte() else Coding(0, primitives.SIGNED)
    if format.table:
        return Coding(-min(format.table), max(format.table) - min(format.table))
    return Coding(format.zero, 2 if format.ternary else 2**format.bits - 1)


class Span:
    """`count` values, in whole blocks. Lanes beyond them have a scale of 0."""

    def __init__(self, blocks: Blocks, count: int = SPAN) -> None:
        self._format, self._blocks, self._count = blocks.layout.format, blocks, count
        self.coding = coding(self._format)

    def pieces(self) -> Iterator[Piece]:
        scales, offsets = self._factors()
        size = ir.isa().lanes * LANE_VALUES
        for start in range(0, self._count, size):
            firsts = range(start, start + size, LANE_VALUES)  # of each lane
            groups = [first // self._format.group for first in firsts]
            yield Piece(self._codes(firsts), scales[groups], None if offsets is None else offsets[groups])

    def store_floats(self, out: Array, start: Value | int) -> None:
        """The values, in the order in which they are stored."""
        width = ir.isa().lanes
        if self._format.float_codes:
            for first, values in self.scaled_fp8(width):
                out[Lanes(start + first, width)] = values
            return
        codes, scales, offsets = local(width, 4, dtype=torch.int32), local(width), local(width)
        for index, piece in enumerate(self.pieces()):
            words = ir.concatenate([vector.view("i32") for vector in piece.codes])
            codes.address.store(words[[part * width + lane for lane in range(width) for part in range(4)]])
            scales.address.store(piece.scales)
            if piece.offsets is not None:
                offsets.address.store(piece.offsets)
            for lane in ir.each(0, min(width, self._count // LANE_VALUES - index * width)):
                stored = codes.at(lane).load("i8", LANE_VALUES)
                levels = stored.to("i32", signed=self.coding.largest == primitives.SIGNED) - self.coding.zero
                values = levels.to("float") * scales[lane]
                place = Lanes(start + (lane + index * width) * LANE_VALUES, LANE_VALUES)
                out[place] = values if piece.offsets is None else values - offsets[lane]

    def scaled_fp8(self, width: int) -> Iterator[tuple[int, Value]]:
        """Each vector of a format with `float_codes`, and the place of its first value."""
        format = self._format
        assert format.low
        for start in range(0, self._count, format.block):
            block = self._blocks.after(start)
            codes = array_at(block.address(format.low.start), 0, dtype=torch.float8_e4m3fn)
            scale = block.address(format.scale_start).load("float")
            yield from ((start + first, codes[Lanes(first, width)] * scale) for first in range(0, format.block, width))

    def _gather(self, firsts: Sequence[int], *fields: Callable[[int], Lane]) -> list[Value]:
        """A vector for each field, which is given the index in its block of a lane's first value."""
        size = self._format.block
        return self._gather_lanes(
            [
                [(first // size, field(first % size) if first < self._count else {}) for first in firsts]
                for field in fields
            ]
        )

    def _gather_lanes(self, vectors: Sequence[Sequence[tuple[int, Lane]]]) -> list[Value]:
        """Each lane is a block's number, and places in that block."""
        blocks, results = self._blocks, [ir.constant(0, "i32", len(vector)) for vector in vectors]
        homes = [blocks.home(byte) for byte in range(self._format.size)]
        for plane, (address, size) in enumerate(zip(blocks.addresses, blocks.layout.sizes, strict=True)):
            here = [
                [
                    {
                        bit: 8 * (block * size + homes[place // 8][1]) + place % 8
                        for bit, place in lane.items()
                        if homes[place // 8][0] == plane
                    }
                    for block, lane in vector
                ]
                for vector in vectors
            ]
            if any(map(any, here)):
                parts = gather(address, self._count // self._format.block * size, here)
                results = [result | part for result, part in zip(results, parts, strict=True)]
        return results

    def _codes(self, firsts: range) -> list[Value]:
        format, zero = self._format, self.coding.zero
        if format.lattice:
            return self._lattice_codes(format.lattice, firsts)
        if format.ternary:
            return self._ternary_codes(firsts)
        assert format.low
        codes = self._bit_field(format.low, firsts, 0)
        if format.high:
            high = self._bit_field(format.high, firsts, format.low.width)
            codes = [low_bits | high_bits for low_bits, high_bits in zip(codes, high, strict=True)]
        if format.table:
            return [primitives.look_up([level + zero for level in format.table], vector) for vector in codes]
        return [vector ^ zero for vector in codes] if format.bits == 8 else codes

    def _bit_field(self, field: Bits, firsts: range, shift: int) -> list[Value]:
        """A piece's four registers of bytes, each with a number of the field from bit `shift` on."""

        def bytes_of(part: int) -> Callable[[int], Lane]:
            return lambda first: {
                8 * byte + bit: place
                for byte in range(4)
                for bit, place in enumerate(field.places(first + 4 * part + byte), shift)
            }

        if field.run >= 4 or field.width == 8:  # four neighbours lie in the four bytes of one word
            return [vector.view("i8") for vector in self._gather(firsts, *map(bytes_of, range(4)))]
        (bits,) = self._gather(firsts, lambda i: lane_of(p for n in range(LANE_VALUES) for p in field.places(i + n)))
        registers = [ir.constant(0, "i8", 4 * len(firsts))] * 4
        for part, bit in ((part, bit) for part in range(4) for bit in range(field.width)):
            is_set = flags(bits, [(4 * part + byte) * field.width + bit for byte in range(4)])
            registers[part] |= where(is_set, ir.constant(1 << bit + shift, "i8"), 0)
        return registers

    def _ternary_codes(self, firsts: range) -> list[Value]:
        def word_of(part: int) -> Callable[[int], Lane]:
            return lambda first: lane_of(lattices.at(_TERNARY[first + 4 * part][0], 0, 32))

        words = self._gather(firsts, *map(word_of, range(4)))
        registers = []
        for part, vector in enumerate(words):
            fractions = vector.view("i8") * [
                _TERNARY[first + 4 * part + byte][1] for first in firsts for byte in range(4)
            ]
            registers.append((fractions.to("i16", signed=False) * 3 >> 8).to("i8"))
        return registers

    def _lattice_codes(self, lattice: lattices.Lattice, firsts: range) -> list[Value]:
        def index_of(entry: int) -> Callable[[int], Lane]:
            return lambda i: lane_of(lattice.index(i // 32, i % 32 // lattice.entry + entry) + lattice.shared(i // 32))

        grid, zero = ir.table(_grid(lattice), "i32"), self.coding.zero
        indices = self._gather(firsts, *map(index_of, range(LANE_VALUES // lattice.entry)))
        registers = [(grid + index * 4).load("i32", len(firsts)).view("i8") for index in indices]
        if lattice.entry == 8:
            ranks = (nibbles & 15 for both in registers for nibbles in (both, both >> 4))
            registers = [primitives.look_up(lattice.levels, vector) for vector in ranks]
        if (signs_of := lattice.signs) is None:
            return [levels + zero for levels in registers]
        (signs,) = self._gather(
            firsts,
            lambda i: {**lane_of(signs_of(i // 32, i % 32 // 8)), **lane_of(signs_of(i // 32, i % 32 // 8 + 1), 8)},
        )
        if len(signs_of(0, 0)) == 7:
            parity = signs
            for distance in (4, 2, 1):
                parity ^= parity >> distance
            signs |= (parity & 0x0101) << 7
        return [
            where(flags(signs, range(4 * part, 4 * part + 4)), zero - levels, zero + levels)
            for part, levels in enumerate(registers)
        ]

    def _factors(self) -> tuple[Value, Value | None]:
        """The scale and the offset of each group of the span."""
        format, firsts = self._format, range(0, SPAN, self._format.group)
        count = len(firsts)
        if lattice := format.lattice:
            width = lattice.sub_bits
            (subs,) = self._gather(
                firsts, lambda i: lane_of(lattice.sub_scales(i // 32)[i % 32 // 16 * width :][:width])
            )
            return ir.fma(subs.to("float"), 2 * lattice.gain, lattice.gain) * self._halves(lattice.scale, firsts), None
        start = format.scale_start
        if format.exponent_scale:
            (exponents,) = self._gather(firsts, lambda _: lane_of(lattices.at(start)))
            bits = where(exponents < 2, exponents + 1 << 21, exponents - 1 << 23)
            return (bits & [-(first < self._count) for first in firsts]).view("float"), None
        if (field := format.subs) is None:
            scales = self._halves(lattices.at(start, 0, 16), firsts).spread(count)
            return scales, -self._halves(lattices.at(start + 2, 0, 16), firsts) if format.has_offset else None
        if format.has_offset:  # the scales and then the offsets share a vector
            pairs = [lane_of(field.places(2 * group + half)) for half in (0, 1) for group in range(count)]
            (subs,) = self._gather_lanes([[(0, lane) for lane in pairs]])
            both = subs.to("float") * self._blocks.address(start).load("half", 2).to("float")[[0] * count + [1] * count]
            return both[:count], both[count:]
        (subs,) = self._gather(firsts, lambda i: lane_of(field.places(i // format.group)))
        if format.float_subs:
            return where(subs.equals(0x7F), 0.0, ((subs & 0x7F) << 7).to("i16").view("half").to("float") * 128), None
        subs = subs - field.bias if isinstance(field, Joined) else subs.to("i8")
        return subs.to("float") * self._halves(lattices.at(start, 0, 16), firsts), None

    def _halves(self, places: Sequence[int], firsts: range) -> Value:
        """A float16 of each group's block, or a scalar if the span is one block."""
        if self._format.block < SPAN:
            return self._gather(firsts, lambda _: lane_of(places))[0].to("i16").view("half").to("float")
        if list(places) == lattices.at(places[0] // 8, 0, 16):
            return self._blocks.address(places[0] // 8).load("half").to("float")
        return self._gather([0], lambda _: lane_of(places))[0].to("i16").view("half").to("float")[0]


def _grid(lattice: lattices.Lattice) -> list[int]:
    """An entry of four has its levels in bytes. One of eight has ranks, the first four in the low nibbles."""
    entries = lattices.grid(lattice, torch.device("cpu")).tolist()
    if lattice.entry == 4:
        return entries
    return [sum((entry >> 4 * n & 15) << 8 * (n % 4) + 4 * (n // 4) for n in range(8)) for entry in entries]
