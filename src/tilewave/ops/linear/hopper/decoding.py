"""Turns a step's codes into wgmma's left operand, two values an instruction, without leaving their thread.

Four lanes share a line of the tile, and lane t holds quads t and t + 4 of each unit. So every tensor here is
[lines, 4], with one in a tuple for each unit or word.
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
from tilewave.kernels.pairs import BOTH, blended, halves, masked, paired, rounded_pair, whole


@gluon.constexpr_function
def _powers(first: int, end: int) -> list[int]:
    return [first << shift for shift in range(max(end // first, 1).bit_length() - 1)]


@gluon.constexpr_function
def by_line(lines: int, warps: int, width: int, spread: int) -> gl.DistributedLinearLayout:
    """Of [lines, width]. The four lanes of a line take its words in turn, but only `spread` of them differ."""
    words = [[0, word] for word in _powers(spread, width)]
    return gl.DistributedLinearLayout(
        reg_bases=[*words, *([line, 0] for line in _powers(8 * warps, lines))],
        lane_bases=[[0, 1 % spread], [0, 2 % spread], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[line, 0] for line in _powers(8, 8 * warps)],
        block_bases=[],
        shape=[lines, width],
    )


@gluon.constexpr_function
def _by_repeat(lines: int, warps: int, spread: int) -> gl.BlockedLayout:
    """Of [lines, the lanes that repeat one another, the lanes that differ]."""
    return gl.BlockedLayout([1, 1, 1], [8, 4 // spread, spread], [warps, 1, 1], [2, 1, 0])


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
def read_words(tiles: gl.shared_memory_descriptor, stage: gl.tensor, SPREAD: gl.constexpr) -> gl.tuple:
    """A stage's two halves [lines / 2, words], as a tensor for each SPREAD words, which the lanes take in turn."""
    LINES: gl.constexpr = 2 * tiles.shape[1]
    half: gl.constexpr = by_line(LINES // 2, gl.num_warps(), tiles.shape[2], SPREAD)
    repeating: gl.constexpr = gl.SliceLayout(1, _by_repeat(LINES, gl.num_warps(), SPREAD))
    both = gl.join(tiles.index(2 * stage).load(half), tiles.index(2 * stage + 1).load(half))
    parts, words = cut(both.permute(2, 0, 1).reshape(LINES, tiles.shape[2]), SPREAD), ()
    for index in gl.static_range(len(parts)):
        repeated = gl.convert_layout(parts[index], repeating, assert_trivial=True)[:, None, :]
        repeated = (repeated + gl.full([LINES, 4 // SPREAD, SPREAD], 0, gl.int32, repeating.parent)).reshape(LINES, 4)
        words = words + (gl.convert_layout(repeated, by_line(LINES, gl.num_warps(), 4, 4), assert_trivial=True),)  # type: ignore[assignment]
    return words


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
        words = (rounded_pair(scales[0], scales[len(scales) - 1], dtype),)  # type: ignore[assignment]
    return words, loaded[1].to(gl.int32)


@gluon.jit
def _from_lane(word: gl.tensor, LANE: gl.constexpr) -> gl.tensor:
    """The word of that lane among the four."""
    text: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 0x1c1f, 0xffffffff;"
    return gl.inline_asm_elementwise(text, "=r,r,r", [word, LANE], gl.int32, True, 1)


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


@gluon.jit
def _unit(
    planes: Planes, words: gl.tuple, factors: gl.tuple, UNIT: gl.constexpr, lane: gl.tensor, dtype: gl.constexpr
) -> gl.tensor:
    """Words [lines, lane, pair, group]. Lane t holds the factors of units t, t + 4 and so on."""
    unit_scales, subs = factors[UNIT // 4]
    words = words + (_from_lane(subs, UNIT % 4),)
    groups = ()  # type: gl.tuple
    for group in gl.static_range(2):
        word = _from_lane(unit_scales[group % len(unit_scales)], UNIT % 4)
        pairs = ()  # type: gl.tuple
        for pair in gl.static_range(2):
            pairs = pairs + (scale(planes, levels(planes, words, UNIT, group, pair, lane, dtype), word, group, dtype),)
        groups = groups + (gl.join(pairs[0], pairs[1]),)
    return gl.join(groups[0], groups[1])


@gluon.jit
def decode_chunk(
    planes: Planes, words: gl.tuple, factors: gl.tuple, CHUNK: gl.constexpr, lane: gl.tensor, dtype: gl.constexpr
) -> gl.tensor:
    """[lines, 64]: two units of weights. Eight lines of each half take turns, as wgmma deals them to threads."""
    both = gl.join(
        _unit(planes, words, factors, 2 * CHUNK, lane, dtype), _unit(planes, words, factors, 2 * CHUNK + 1, lane, dtype)
    )
    LINES: gl.constexpr = both.shape[0]
    values = halves(both, dtype).permute(0, 4, 3, 2, 1, 5).reshape(2, LINES // 16, 8, 64)
    return values.permute(1, 0, 2, 3).reshape(LINES, 64)


@gluon.jit
def in_line_order(sums: gl.tensor) -> gl.tensor:
    """Undo the turns that `decode_chunk` made the lines take."""
    by_half = sums.reshape(sums.shape[0] // 16, 2, 8, sums.shape[1]).permute(1, 0, 2, 3)
    return by_half.reshape(sums.shape[0], sums.shape[1])
