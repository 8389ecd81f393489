"""Turns a step's codes into wgmma's left operand, two values an instruction, without leaving their thread.

Four lanes share a line of the tile, and lane t holds quads t and t + 4 of each unit. So every tensor here is
[lines, 4], with one in a tuple for each unit or word.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewave.kernels.dequantize import Planes
from tilewave.kernels.levels import levels, scale
from tilewave.kernels.pairs import bytes_of, halves
from tilewave.ops.linear.tile_epilogue import cut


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


@gluon.jit
def _from_lane(word: gl.tensor, LANE: gl.constexpr) -> gl.tensor:
    """The word of that lane among the four."""
    text: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 0x1c1f, 0xffffffff;"
    return gl.inline_asm_elementwise(text, "=r,r,r", [word, LANE], gl.int32, True, 1)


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
    return _taking_turns(halves(both, dtype).permute(0, 4, 3, 2, 1, 5).reshape(LINES, 64))


@gluon.jit
def copy_chunk(words: gl.tuple, CHUNK: gl.constexpr) -> gl.tensor:
    """In registers of its own, since the next step's are read while these multiply. No launch has a third axis."""
    first, second = gl.join(words[4 * CHUNK], words[4 * CHUNK + 1]), gl.join(words[4 * CHUNK + 2], words[4 * CHUNK + 3])
    return gl.join(first, second) ^ gl.program_id(2)


@gluon.jit
def as_bytes(quads: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """As `decode_chunk`, for codes that wgmma takes as they are."""
    return _taking_turns(bytes_of(quads).permute(0, 3, 2, 1, 4, 5).reshape(quads.shape[0], 64).to(dtype, bitcast=True))


@gluon.jit
def _taking_turns(values: gl.tensor) -> gl.tensor:
    by_half = values.reshape(2, values.shape[0] // 16, 8, values.shape[1])
    return by_half.permute(1, 0, 2, 3).reshape(values.shape[0], values.shape[1])


@gluon.jit
def in_wgmma_order(factors: gl.tensor) -> gl.tensor:
    """[lines], from [lines, 4] where a line's lanes agree."""
    return gl.max(_taking_turns(factors), 1)


@gluon.jit
def in_line_order(sums: gl.tensor) -> gl.tensor:
    """Undo the turns that `decode_chunk` made the lines take."""
    by_half = sums.reshape(sums.shape[0] // 16, 2, 8, sums.shape[1]).permute(1, 0, 2, 3)
    return by_half.reshape(sums.shape[0], sums.shape[1])
