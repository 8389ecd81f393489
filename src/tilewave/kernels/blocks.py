"""Device functions that load a tile of quantized blocks as values, on any chip.

Where the chip has arithmetic on pairs of the wanted type, a word's codes become values two at a time: laid into the low
bits of a power of two, a code is added to it, and one subtraction leaves its level.
"""

import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, row_start
from tilewave.kernels.dequantize import (
    SIGNS,
    Planes,
    all_ones,
    amd_permute,
    decode_factors,
    lattice_quad,
    load_factors,
    look_up_quads,
    permute_bytes,
    ternary_quad,
    ternary_word,
)
from tilewave.kernels.numbers import decoded_once, operand
from tilewave.kernels.pairs import BOTH, apart, fp8_pairs, fp8_unit, in_both, masked, minus_ones, multiply_add, whole
from tilewave.runtime.compat.language import is_amd, is_nvidia


@triton.jit
def _load_gathered_levels(
    planes: Planes, place: tl.tuple, units: tl.tensor, mask: tl.tensor, subs: tl.tensor
) -> tl.tensor:
    """The levels [rows, units, 32] of a lattice, or of ternary codes."""
    unit, quad, inside = units[None, :, None], tl.arange(0, 8)[None, None, :], mask[:, :, None]
    low, high = row_start(planes.low, place)[:, None, None], row_start(planes.high, place)[:, None, None]
    if planes.ternary:
        quads = ternary_quad(
            tl.load(low + ternary_word(unit, quad), inside, 0), tl.load(high + unit // 8, inside, 0), unit, quad
        )
    else:
        indices = tl.load(low + unit * planes.low_bits + quad * planes.low_bits // 8, inside, 0)
        quads = lattice_quad(
            planes, indices, tl.load(high + unit, inside, 0), subs.to(tl.int32)[:, :, None], quad, False
        )
    bytes = tl.join(tl.join(quads, quads >> 16), tl.join(quads >> 8, quads >> 24)).to(tl.int8)
    return bytes.reshape(mask.shape[0], mask.shape[1], 32).to(tl.float32) - planes.zero


@triton.jit
def _load_quads(
    plane: Rows,
    place: tl.tuple,
    valid: tl.tensor,
    span: tl.tuple,
    UNITS: tl.constexpr,
    BITS: tl.constexpr,
    ONCE: tl.constexpr,
) -> tl.tensor:
    """[rows, UNITS from the span's start, 8 quads]. Above its code, each byte holds anything."""
    word_indices = tl.arange(0, UNITS * BITS) + span[0] * BITS
    pointers, mask = (
        row_start(plane, place)[:, None] + word_indices[None, :],
        valid[:, None] & (word_indices < span[1] * BITS)[None, :],
    )
    words = tl.load(pointers, mask, 0, eviction_policy="evict_first" if ONCE else "")
    # Joining, unlike broadcasting, keeps a word's codes in the thread that loaded it.
    for halving in tl.static_range(3):
        if (4 // 2**halving) >= BITS:
            words = tl.join(words, words >> (4 // 2**halving))
    by_word = words.reshape(valid.shape[0], UNITS, BITS, 8 // BITS)
    return by_word.permute(0, 1, 3, 2).reshape(valid.shape[0], UNITS, 8)


@triton.jit
def _load_codes(
    planes: Planes, place: tl.tuple, valid: tl.tensor, span: tl.tuple, UNITS: tl.constexpr, ONCE: tl.constexpr
) -> tl.tensor:
    """The quads of both planes together. A table's codes become signed bytes."""
    LOW: tl.constexpr = all_ones(min(planes.low_bits, 4)) * 0x01010101
    quads = _load_quads(planes.low, place, valid, span, UNITS, planes.low_bits, ONCE)
    if planes.high_bits > 0:
        high = _load_quads(planes.high, place, valid, span, UNITS, planes.high_bits, ONCE)
        quads = (quads & LOW) | ((high << planes.low_bits) & ~LOW)
    if planes.table != 0:
        quads = look_up_quads(planes, quads & LOW)
    return quads


@triton.jit
def _in_order(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    """[rows, units, 16 pairs of neighbours], from what was made of each quad's even bytes and of its odd ones."""
    pairs = tl.join(even, odd).reshape(even.shape[0], even.shape[1], 2, 4, 2)
    return pairs.permute(0, 1, 2, 4, 3).reshape(even.shape[0], even.shape[1], 16)


@triton.jit
def _laid_into(quads: tl.tensor, MASK: tl.constexpr, WHOLE: tl.constexpr) -> tl.tensor:
    """Pairs of WHOLE, with those bits of each byte in their low bits."""
    if MASK == 255 and is_amd():
        return _in_order(amd_permute(WHOLE, quads, 0x05020500), amd_permute(WHOLE, quads, 0x05030501))
    elif MASK == 255 and is_nvidia():
        return _in_order(permute_bytes(quads, WHOLE, 0x5250), permute_bytes(quads, WHOLE, 0x5351))
    else:
        return masked(_in_order(quads, quads >> 8), MASK * BOTH, WHOLE * BOTH)


@triton.jit
def _by_group(factors: tl.tuple, WIDTH: tl.constexpr) -> tl.tensor:
    """Each group's factor, spread over its part of a unit's WIDTH places."""
    if len(factors) == 1:
        return factors[0][:, :, None]
    else:
        return tl.where(tl.arange(0, WIDTH)[None, None, :] < WIDTH // 2, factors[0][:, :, None], factors[1][:, :, None])


@triton.jit
def _in_float32(planes: Planes, quads: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """The levels. Converting would be four times slower."""
    SIGN: tl.constexpr = 128 * (BITS == 8)
    pairs = _in_order(quads, quads >> 8)
    codes = (tl.join(pairs, pairs >> 16) & all_ones(BITS)).reshape(pairs.shape[0], pairs.shape[1], 32)
    return (codes ^ (0x4B000000 + SIGN)).to(tl.float32, bitcast=True) - (8388608.0 + SIGN + planes.zero)


@triton.jit
def _in_pairs(
    planes: Planes, quads: tl.tensor, scales: tl.tuple, offsets: tl.tuple, BITS: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """The values. An offset is moved to the middle code, so that the factors stay small when they are rounded."""
    WHOLE: tl.constexpr = whole(dtype)
    CENTRE: tl.constexpr = 2 ** (BITS - 1) if planes.has_offset or BITS == 8 else planes.zero
    if dtype == tl.bfloat16 and BITS == 8:  # which has room for seven bits; the sign is worth -128
        biased, bias = _laid_into(quads, 0x7F, WHOLE), _laid_into(quads, 0x80, WHOLE)
    else:
        biased = _laid_into(quads ^ SIGNS if BITS == 8 else quads, all_ones(BITS), WHOLE)
        bias = (WHOLE + CENTRE) * BOTH
    gains, starts = (), ()  # type: tl.tuple, tl.tuple
    for group in tl.static_range(len(scales)):
        gains = gains + (in_both(scales[group], dtype),)
        starts = starts + (in_both(offsets[group] + CENTRE * scales[group], dtype),)
    levels = multiply_add(bias, minus_ones(dtype), biased, dtype)
    values = multiply_add(levels, _by_group(gains, 16), _by_group(starts, 16) if planes.has_offset else 0, dtype)
    return apart(values, dtype)


@triton.jit
def load_blocks(
    planes: Planes,
    place: tl.tuple,
    valid: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    end: tl.tensor,
    dtype: tl.constexpr,
    ONCE: tl.constexpr = False,
) -> tl.tensor:
    """An operand [rows, WIDTH channels from `first`], with zeros in rows that are not `valid`, and from `end`."""
    BITS: tl.constexpr = 8 if planes.table != 0 else planes.low_bits + planes.high_bits
    units = tl.arange(0, WIDTH // 32) + first // 32
    mask = valid[:, None] & (units < end // 32)[None, :]
    factors = load_factors(planes, place, units[None, :], mask)
    scales, offsets = decode_factors(planes, factors)
    IN_PAIRS: tl.constexpr = dtype == tl.float16 or (dtype == tl.bfloat16 and is_nvidia())
    if planes.entry > 0 or planes.ternary:
        decoded = _load_gathered_levels(planes, place, units, mask, factors[1]) * _by_group(scales, 32)
    else:
        quads = _load_codes(planes, place, valid, (first // 32, end // 32), WIDTH // 32, ONCE)
        if planes.float_codes and IN_PAIRS:
            gains = in_both(scales[0] * fp8_unit(dtype), dtype)[:, :, None]
            decoded = apart(multiply_add(fp8_pairs(_in_order(quads << 8, quads), dtype), gains, 0, dtype), dtype)
        elif planes.float_codes:
            halves = apart(fp8_pairs(_in_order(quads << 8, quads), tl.float16), tl.float16).to(tl.float32)
            decoded = halves.reshape(valid.shape[0], WIDTH // 32, 32) * (scales[0] * fp8_unit(tl.float16))[:, :, None]
        elif IN_PAIRS:
            decoded = _in_pairs(planes, quads, scales, offsets, BITS, dtype)
        else:
            decoded = _in_float32(planes, quads, BITS) * _by_group(scales, 32)
            if planes.has_offset:
                decoded += _by_group(offsets, 32)
    return decoded_once(operand(decoded.reshape(valid.shape[0], WIDTH), dtype))
