"""Device functions that encode the cache formats."""

import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, row_start
from tilewave.kernels.dequantize import Planes, all_ones

_HALF_NAN = tl.constexpr(0x7E00)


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
    ROWS: tl.constexpr = mask.shape[0]
    UNITS: tl.constexpr = mask.shape[1]
    value = tl.arange(0, 32)[None, None, :]
    quad, byte = value // 16 * 4 + value % 8 // 2, value % 2 * 2 + value // 8 % 2
    placed = (codes & all_ones(BITS)) << (quad // BITS * BITS + 8 * byte)
    pairs = tl.sum(placed.reshape(ROWS, UNITS, 16, 2), 3)
    words = tl.sum(pairs.reshape(ROWS, UNITS, max(BITS // 4, 1), 16 // BITS, min(BITS, 4)), 3)
    within = units[:, None] * BITS + tl.arange(0, BITS)[None, :]
    tl.store(
        row_start(plane, place)[:, None, None] + within[None, :, :], words.reshape(ROWS, UNITS, BITS), mask[:, :, None]
    )


@triton.jit
def store_blocks(planes: Planes, place: tl.tuple, valid: tl.tensor, END: tl.constexpr, x: tl.tensor) -> None:
    """Encode float32 [rows, channels] in a cache format. The bytes are ggml's if multiply-adds are not fused."""
    MOST: tl.constexpr = all_ones(planes.low_bits + planes.high_bits)
    units = tl.arange(0, x.shape[1] // 32)
    mask = valid[:, None] & (units < END // 32)[None, :]
    x = x.reshape(x.shape[0], units.shape[0], 32)
    has_nan = tl.max((x != x).to(tl.int32), 2, keep_dims=True) != 0  # which a minimum or a maximum would drop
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
    word = tl.where(has_nan, _HALF_NAN, word)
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
