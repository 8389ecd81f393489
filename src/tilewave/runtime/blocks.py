"""Device functions that decode and encode every fused format. `formats/codec.py` describes the planes.

They count in units of 32 values, whatever the format's own block is.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewave.runtime.buffer import Blocks, Buffer
from tilewave.runtime.device import Rows, row_start, rows


class Planes(NamedTuple):
    """A plane that the format lacks repeats `low`, and is never read."""

    low: Rows
    high: Rows
    scales: Rows
    subs: Rows
    low_bits: tl.constexpr
    high_bits: tl.constexpr
    zero: tl.constexpr
    table: tl.constexpr  # the levels of 16 codes as one integer, a byte each; or 0
    has_offset: tl.constexpr
    exponent_scale: tl.constexpr
    units: tl.constexpr  # in a block
    groups: tl.constexpr  # in a unit, each with its own sub-scale; 0 if the format has none


def stored(buffer: Buffer) -> Any:
    """Describe a buffer of either kind to a kernel: as Planes, or as Rows."""
    if not isinstance(buffer, Blocks):
        return rows(buffer)
    format, planes = buffer.format, buffer.planes
    widths = (field.width if field else 0 for field in (format.low, format.high))
    table = sum((level & 255) << 8 * code for code, level in enumerate(format.table))
    constants = (*widths, format.zero, table, format.has_offset, format.exponent_scale, format.block // 32)
    groups = 32 // format.group if format.subs else 0
    parts = (rows(planes.get(name, planes["low"])) for name in Planes._fields[:4])
    return Planes(*parts, *map(tl.constexpr, (*constants, groups)))


@triton.constexpr_function
def all_ones(bits: int) -> int:
    return (1 << bits) - 1


@triton.constexpr_function
def table_word(table: int, index: int) -> int:
    """Four levels of a table, as a signed 32-bit number."""
    return (((table >> 32 * index) + 2**31) & 0xFFFFFFFF) - 2**31


@triton.jit
def look_up(planes: Planes, codes: tl.tensor) -> tl.tensor:
    first = tl.where((codes & 4) == 0, table_word(planes.table, 0), table_word(planes.table, 1))
    second = tl.where((codes & 4) == 0, table_word(planes.table, 2), table_word(planes.table, 3))
    return (tl.where(codes < 8, first, second) << (24 - 8 * (codes & 3))) >> 24


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def load_factors(planes: Planes, place: tl.tuple, units: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """The scales and the offsets of [rows, units]: each a tuple with one tensor for each group of a unit."""
    word = tl.load(row_start(planes.scales, place)[:, None] + (units // planes.units)[None, :], mask, 0).to(tl.int32)
    if planes.exponent_scale:
        scale = tl.where(word < 2, (word + 1) << 21, (word - 1) << 23).to(tl.float32, bitcast=True)
    else:
        scale = _half(word)
    offset = _half(word >> 16)
    if planes.groups == 0:
        return (scale,), (offset,)
    else:
        subs = tl.load(row_start(planes.subs, place)[:, None] + units[None, :], mask, 0).to(tl.int32)
        scales, offsets = (), ()
        for group in tl.static_range(planes.groups):
            own = subs >> (group * (16 if planes.has_offset else 8))
            scales = scales + (scale * own.to(tl.int8).to(tl.float32),)  # type: ignore[assignment]
            offsets = offsets + (-offset * ((own >> 8) & 255).to(tl.float32),)  # type: ignore[assignment]
        return scales, offsets


@triton.jit
def word_pointers(plane: Rows, place: tl.tuple, units: tl.tensor, BITS: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """[rows, units, the first COUNT words of each unit]"""
    return row_start(plane, place)[:, None, None] + (units[:, None] * BITS + tl.arange(0, COUNT)[None, :])[None, :, :]


@triton.jit
def _load_codes(
    plane: Rows, place: tl.tuple, units: tl.tensor, mask: tl.tensor, BITS: tl.constexpr, ONCE: tl.constexpr
) -> tl.tensor:
    pointers = word_pointers(plane, place, units, BITS, BITS)
    words = tl.load(pointers, mask[:, :, None], 0, eviction_policy="evict_first" if ONCE else "")
    # Joining, unlike broadcasting, keeps a word's codes in the thread that loaded it.
    for halving in tl.static_range(3):
        if (4 // 2**halving) >= BITS:
            words = tl.join(words, words >> (4 // 2**halving))
    words = tl.join(words, words >> 16)
    codes = (tl.join(words, words >> 8) & all_ones(BITS)).reshape(mask.shape[0], mask.shape[1], BITS, 8 // BITS, 4)
    return codes.permute(0, 1, 3, 2, 4).reshape(mask.shape[0], mask.shape[1], 32)


@triton.jit
def _per_value(factors: tl.tuple) -> tl.tensor:
    if len(factors) == 1:
        return factors[0][:, :, None]
    else:
        return tl.where(tl.arange(0, 32)[None, None, :] < 16, factors[0][:, :, None], factors[1][:, :, None])


@triton.jit
def load_blocks(
    planes: Planes,
    place: tl.tuple,
    valid: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    end: tl.tensor,
    ONCE: tl.constexpr,
) -> tl.tensor:
    """Float32 [rows, WIDTH channels from `first`], with zeros in rows that are not `valid` and channels from `end`."""
    units = tl.arange(0, WIDTH // 32) + first // 32
    mask = valid[:, None] & (units < end // 32)[None, :]
    codes = _load_codes(planes.low, place, units, mask, planes.low_bits, ONCE)
    if planes.high_bits > 0:
        codes |= _load_codes(planes.high, place, units, mask, planes.high_bits, ONCE) << planes.low_bits
    # A small integer put in the low bits of 2^23 becomes a float by one subtraction. Converting is four times slower.
    if planes.table != 0:
        levels = look_up(planes, codes).to(tl.float32)
    elif planes.low_bits == 8:
        levels = (codes ^ 0x4B000080).to(tl.float32, bitcast=True) - (8388608.0 + 128)
    else:
        levels = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + planes.zero)
    scales, offsets = load_factors(planes, place, units, mask)
    decoded = levels * _per_value(scales)
    if planes.has_offset:
        decoded += _per_value(offsets)
    return decoded.reshape(valid.shape[0], WIDTH)


@triton.jit
def _first_where(x: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """The first chosen value of each unit, with the sign of a zero kept."""
    index = tl.arange(0, 32)[None, None, :]
    first = tl.min(tl.where(chosen, index, 32), 2, keep_dims=True)
    bits = tl.sum(tl.where(index == first, x.to(tl.int32, bitcast=True), 0), 2, keep_dims=True)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _half_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)


@triton.jit
def _store_codes(
    plane: Rows, place: tl.tuple, units: tl.tensor, mask: tl.tensor, BITS: tl.constexpr, codes: tl.tensor
) -> None:
    layered = (codes & all_ones(BITS)).reshape(mask.shape[0], mask.shape[1], 8 // BITS, BITS, 4)
    layered <<= (tl.arange(0, 8 // BITS)[:, None, None] * BITS + tl.arange(0, 4)[None, None, :] * 8)[
        None, None, :, :, :
    ]
    tl.store(word_pointers(plane, place, units, BITS, BITS), tl.sum(tl.sum(layered, 4), 2), mask[:, :, None])


@triton.jit
def store_blocks(planes: Planes, place: tl.tuple, valid: tl.tensor, END: tl.constexpr, x: tl.tensor) -> None:
    """Encode float32 [rows, channels] in a cache format. The bytes are ggml's if multiply-adds are not fused."""
    MOST: tl.constexpr = all_ones(planes.low_bits + planes.high_bits)
    units = tl.arange(0, x.shape[1] // 32)
    mask = valid[:, None] & (units < END // 32)[None, :]
    x = x.reshape(x.shape[0], units.shape[0], 32)
    if planes.has_offset:
        offset = _first_where(x, x == tl.min(x, 2, keep_dims=True))
        x -= offset
        scale = tl.div_rn(tl.abs(tl.max(x, 2, keep_dims=True)), MOST * 1.0)
        word = _half_bits(scale) | (_half_bits(offset) << 16)
    else:
        peak = tl.max(tl.abs(x), 2, keep_dims=True)
        if planes.zero == 0:
            scale = tl.div_rn(peak, 127.0)
        else:
            scale = tl.where(peak == 0, 0.0, _first_where(x, tl.abs(x) == peak)) * (-1.0 / planes.zero)
        word = _half_bits(scale)
    x *= tl.where(scale == 0, 0.0, tl.div_rn(1.0, scale))
    if planes.low_bits == 8:
        codes = x.to(tl.int32) + (2 * (x - x.to(tl.int32))).to(tl.int32)  # to the nearest, ties away from zero
    else:
        codes = tl.minimum((x + (planes.zero + 0.5)).to(tl.int32), MOST)
    _store_codes(planes.low, place, units, mask, planes.low_bits, codes)
    if planes.high_bits > 0:
        _store_codes(planes.high, place, units, mask, planes.high_bits, codes >> planes.low_bits)
    pointers = row_start(planes.scales, place)[:, None] + units[None, :]
    tl.store(pointers, word.reshape(mask.shape).to(planes.scales.base.dtype.element_ty), mask)
