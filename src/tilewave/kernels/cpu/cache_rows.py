"""Reads and writes one head of one token in a KV cache of any format. `formats/codec.py` describes the planes."""

from collections.abc import Sequence

from tilewave.formats.codec import DEALT
from tilewave.formats.table import Format
from tilewave.kernels.cpu import maths, primitives
from tilewave.runtime.cpu import ir
from tilewave.runtime.cpu.arrays import Array, Lanes, QuantizedArray, vectors
from tilewave.runtime.cpu.ir import Integer, Value, each, where

Cache = Array | QuantizedArray

_BLOCK = 32
_DEALT = [half + value for half in (0, 16) for value in DEALT]


def prefetch(cache: Cache, row: Sequence[Value], size: int) -> None:
    if isinstance(cache, Array):
        primitives.prefetch(cache.at(*row), size * cache.dtype.itemsize, level=2)
        return
    for name, plane in cache.planes.items():
        primitives.prefetch(plane.at(*row), size * cache.format.low_bits // 8 if name == "low" else 1, level=2)


def read(cache: Cache, row: Sequence[Value], size: int, out: Array) -> None:
    """`out` gets whole registers, which end in zeros."""
    if isinstance(cache, Array):
        width = ir.isa().lanes
        for start in range(0, size, width):
            count = None if start + width <= size else ir.constant(size - start, "i64")
            out[Lanes(start, width)] = cache[(*row, Lanes(start, width, count))]
        return
    format = cache.format
    for block in each(0, size // _BLOCK):
        dealt = _unpacked(_place(cache, "low", row, block), format.low_bits)
        if format.high:
            dealt |= _unpacked(_place(cache, "high", row, block), format.high_bits) << format.low_bits
        levels = (dealt[[_DEALT.index(value) for value in range(_BLOCK)]] - format.zero).to("float")
        factors = _place(cache, "scales", row, block)
        values = levels * factors.load("half").to("float")
        out[Lanes(block * _BLOCK, _BLOCK)] = (
            values + (factors + 2).load("half").to("float") if format.has_offset else values
        )


def write(values: Array, size: Integer, cache: Cache, row: Sequence[Value]) -> None:
    if isinstance(cache, Array):
        for lanes in vectors(size):
            cache[(*row, lanes)] = values[lanes]
        return
    format = cache.format
    for block in each(0, size // _BLOCK):
        codes, factors = _encoded(values[Lanes(block * _BLOCK, _BLOCK)], format)
        dealt = codes[_DEALT]
        _place(cache, "low", row, block).store(_packed(dealt, format.low_bits))
        if format.high:
            _place(cache, "high", row, block).store(_packed(dealt >> format.low_bits, format.high_bits))
        for index, factor in enumerate(factors):
            (_place(cache, "scales", row, block) + 2 * index).store(factor.to("half"))


def _place(cache: QuantizedArray, plane: str, row: Sequence[Value], block: Value) -> Value:
    elements = {"low": cache.format.low_bits, "high": cache.format.high_bits, "scales": 1}[plane]
    return cache.planes[plane].at(*row, block * elements)


def _unpacked(address: Value, width: int) -> Value:
    packed = address.load("i8", 4 * width)
    return ir.concatenate([packed >> shift & 2**width - 1 for shift in range(0, 8, width)])


def _packed(codes: Value, width: int) -> Value:
    packed = ir.constant(0, "i8", 4 * width)
    for layer in range(8 // width):
        packed |= (codes[4 * width * layer : 4 * width * (layer + 1)] & 2**width - 1) << width * layer
    return packed


def _first_where(x: Value, is_wanted: Value) -> Value:
    """The first of the lanes that are wanted."""
    lanes = ir.constant(range(x.lanes), "i32")
    first = maths.across(where(is_wanted, lanes, x.lanes - 1), ir.minimum)
    return ir.instruction("float", 0, f"extractelement {x}, {first}")


def _encoded(x: Value, format: Format) -> tuple[Value, list[Value]]:
    """The codes, and the scale and any offset. Each step rounds as `codec.encode` does, and a NaN spoils the scale."""
    most, offsets = 2**format.bits - 1, []
    if format.has_offset:
        offsets = [_first_where(x, x.equals(maths.across(x, ir.minimum)))]
        x -= offsets[0]
    sizes = abs(x).view("i32")
    largest = maths.across(sizes, ir.maximum)
    if format.zero:
        scale = (_first_where(x, sizes.equals(largest)) + 0.0) / -format.zero
    else:
        scale = largest.view("float") / (most if format.has_offset else 127)
    x *= where(scale.equals(0.0), 0.0, 1.0 / scale)
    if format.bits == 8:
        x = ir.minimum(ir.maximum(x, -127.0), 127.0)
        whole = x.to("i32")
        codes = whole + (2.0 * (x - whole.to("float"))).to("i32")
    else:
        codes = ir.minimum(ir.maximum(x + (format.zero + 0.5), 0.0), most).to("i32")
    return codes.to("i8"), [scale, *offsets]
