"""Device functions, in Gluon for NVIDIA, that decode the two values that a lane holds of a matrix operand.

Lane t of four has quads t and t + 4 of each unit.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewave.kernels.dequantize import (
    SIGNS,
    Planes,
    all_ones,
    decode_factors,
    lattice_quad,
    look_up_word,
    permute_bytes,
    table_word,
)
from tilewave.kernels.pairs import BOTH, blended, fp8_pairs, fp8_unit, in_halves, masked, paired, rounded_pair, whole


@gluon.constexpr_function
def _centre(zero: int, bits: int, has_offset: bool) -> int:
    """What is taken from a code. With an offset that is the middle code, so that the rounded factors stay small."""
    return 2 ** (bits - 1) if has_offset else zero


@gluon.jit
def round_factors(planes: Planes, loaded: gl.tuple, dtype: gl.constexpr) -> gl.tuple:
    """Words of (scale, offset), one for each group, or else one word of both groups' scales; and the raw sub-scales."""
    scales, offsets = decode_factors(planes, loaded)
    if planes.has_offset:
        CENTRE: gl.constexpr = _centre(0, planes.low_bits + planes.high_bits, True)
        words = ()
        for group in gl.static_range(len(scales)):
            word = rounded_pair(scales[group], offsets[group] + CENTRE * scales[group], dtype)
            words = words + (word,)  # type: ignore[assignment]
    else:
        UNIT: gl.constexpr = fp8_unit(dtype) if planes.float_codes else 1.0
        words = (rounded_pair(scales[0] * UNIT, scales[len(scales) - 1] * UNIT, dtype),)  # type: ignore[assignment]
    return words, loaded[1].to(gl.int32)


@gluon.jit
def _doubled(word: gl.tensor, HIGH: gl.constexpr) -> gl.tensor:
    """One half of a word in both. Written so, it folds into the instruction that reads it."""
    low: gl.constexpr = "{.reg .b16 a, b; mov.b32 {a, b}, $1; mov.b32 $0, {a, a};}"
    high: gl.constexpr = "{.reg .b16 a, b; mov.b32 {a, b}, $1; mov.b32 $0, {b, b};}"
    return gl.inline_asm_elementwise(high if HIGH else low, "=r,r", [word], gl.int32, True, 1)


@gluon.jit
def _quad(
    words: gl.tuple, BITS: gl.constexpr, UNIT: gl.constexpr, GROUP: gl.constexpr, AT: gl.constexpr, lane: gl.tensor
) -> gl.tensor:
    """The lane's quad of a group, from bit AT of each byte. The other bits hold anything."""
    if BITS == 8:
        return words[2 * UNIT + GROUP]
    else:
        both = words[UNIT] if BITS == 4 else words[UNIT] >> (lane // BITS * BITS)
        return both << (AT - 4 * GROUP) if AT >= 4 * GROUP else both >> (4 * GROUP - AT)


@gluon.jit
def _signed_halves(quad: gl.tensor, selector: gl.tensor) -> gl.tensor:
    """Two of a quad's signed bytes in float16. The selector's first and third nibbles pick them; the others are 4."""
    WHOLE: gl.constexpr = whole(gl.float16)
    return paired("sub.rn", gl.float16, permute_bytes(quad ^ SIGNS, WHOLE >> 8, selector), (WHOLE + 128) * BOTH, 0)


@gluon.jit
def _signed_levels(quad: gl.tensor, PAIR: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    WHOLE: gl.constexpr = whole(dtype)
    if dtype == gl.bfloat16:  # which has room for seven bits; the sign is worth -128
        codes = quad >> 8 * PAIR
        biased, bias = masked(codes, 0x7F * BOTH, WHOLE * BOTH), masked(codes, 0x80 * BOTH, WHOLE * BOTH)
        return paired("sub.rn", dtype, biased, bias, 0)
    else:
        return _signed_halves(quad, 0x4341 if PAIR else 0x4240)


@gluon.jit
def _fp4_levels(word: gl.tensor, GROUP: gl.constexpr, PAIR: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    """A code's sign, exponent and mantissa move to their places in `dtype`, and a power of two mends the bias."""
    if dtype == gl.bfloat16:  # one multiplication makes both shifts, since the copies do not overlap
        spread = (word >> 8 * PAIR & in_halves(15 << 4 * GROUP)) * (0x1040 >> 4 * GROUP)
        return paired("mul.rn", dtype, spread & in_halves(0x81C0), in_halves(0x7F00), 0)
    else:
        quad = blended(word >> 3, 0x0E0E0E0E, word) if GROUP else blended(word << 1, 0x0E0E0E0E, word << 4)
        return paired("mul.rn", dtype, quad << 8 * (1 - PAIR) & in_halves(0x8E00), in_halves(0x7800), 0)


@gluon.jit
def levels(
    planes: Planes,
    words: gl.tuple,
    UNIT: gl.constexpr,
    GROUP: gl.constexpr,
    PAIR: gl.constexpr,
    lane: gl.tensor,
    dtype: gl.constexpr,
) -> gl.tensor:
    """The levels of two neighbouring values."""
    low, high, subs = words
    BITS: gl.constexpr = planes.low_bits + planes.high_bits
    CENTRE: gl.constexpr = _centre(planes.zero, BITS, planes.has_offset)
    WHOLE: gl.constexpr = whole(dtype)
    if planes.entry > 0:
        OCTET: gl.constexpr = 2 * GROUP + PAIR
        indices = low[UNIT * planes.low_bits + OCTET * planes.low_bits // 4]
        four = lattice_quad(planes, indices, high[UNIT], subs, 2 * OCTET + lane // 2, True)
        selector = 0x4140 + lane % 2 * 0x0202
        if dtype == gl.float16:
            return _signed_halves(four, selector)
        else:
            return _signed_levels(permute_bytes(four, 0, selector), 0, dtype)
    elif planes.float_codes:
        return fp8_pairs(_quad(low, 8, UNIT, GROUP, 0, lane) << 8 * (1 - PAIR), dtype)
    elif planes.fp4:
        return _fp4_levels(low[UNIT], GROUP, PAIR, dtype)
    elif planes.table != 0 and BITS == 4:
        # Flipping the signs in the table cancels the flip that float16 needs of each quad.
        FLIP: gl.constexpr = SIGNS if dtype == gl.float16 else 0
        return _signed_levels(look_up_word(planes, low[UNIT], FLIP)[GROUP] ^ FLIP, PAIR, dtype)
    elif planes.table != 0:  # of two levels
        codes = _quad(low, 1, UNIT, GROUP, 0, lane) & 0x01010101
        selector = (codes | codes >> 4) & 0x00110011
        return _signed_levels(permute_bytes(table_word(planes.table, 0), 0, selector | selector >> 8), PAIR, dtype)
    elif BITS == 8:
        return _signed_levels(_quad(low, 8, UNIT, GROUP, 0, lane), PAIR, dtype)
    elif planes.low_bits == 4 and BITS == 4 and GROUP == 1 and dtype == gl.float16:
        # In 64.0, whose last place is 1/16, a high nibble counts whole where it stands.
        biased = masked(low[UNIT] >> 8 * PAIR, 0xF0 * BOTH, 0x5400 * BOTH)
        return paired("sub.rn", dtype, biased, (0x5400 + 16 * CENTRE) * BOTH, 0)
    else:
        quad = _quad(low, planes.low_bits, UNIT, GROUP, 0, lane)
        if planes.high_bits > 0:
            upper = _quad(high, planes.high_bits, UNIT, GROUP, planes.low_bits, lane)
            quad = blended(quad, all_ones(planes.low_bits) * 0x01010101, upper)
        biased = masked(quad >> 8 * PAIR, all_ones(BITS) * BOTH, WHOLE * BOTH)
        return paired("sub.rn", dtype, biased, (WHOLE + CENTRE) * BOTH, 0)


@gluon.jit
def scale(planes: Planes, pair: gl.tensor, factors: gl.tensor, GROUP: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    """Two levels as weights, by a word of `round_factors`."""
    if planes.has_offset:
        return paired("fma.rn", dtype, pair, _doubled(factors, 0), _doubled(factors, 1))
    else:
        return paired("mul.rn", dtype, pair, _doubled(factors, GROUP), 0)
