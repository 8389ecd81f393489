"""Turns the words of a quantized cache into `mma` operands, two values an instruction, without leaving their thread.

A dot product may take its channels in any order. So each lane loads a run of a row's words, unpacks them where they
are, and Q is put in the order that came of that. The output is put back in its own.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewave.kernels.addressing import Rows, row_start, rows
from tilewave.kernels.dequantize import permute_bytes
from tilewave.kernels.pairs import BOTH, halves, masked, paired, rounded_pair, whole
from tilewave.runtime.tensor_spec import FP8, QTensorSpec, TensorSpec

KEY_LANES, VALUE_LANES = gl.constexpr(4), gl.constexpr(8)  # that share a row, as `mma` lays out its second operand


class Cache(NamedTuple):
    words: Rows
    scales: Rows  # FP8 repeats `words` here
    bits: gl.constexpr
    zero: gl.constexpr
    has_offset: gl.constexpr
    is_fp8: gl.constexpr


def cache(buffer: TensorSpec) -> Any:
    """A Cache, or None unless the buffer holds codes of 4 or 8 bits, in rows that are aligned to 16 bytes."""
    if isinstance(buffer, QTensorSpec) and not buffer.format.high:
        words, scales = buffer.planes["low"], buffer.planes["scales"]
        constants = buffer.format.bits, buffer.format.zero, buffer.format.has_offset, False
    elif buffer.dtype == FP8 and buffer.vector == 16:
        *outer, last = buffer.strides
        words = scales = replace(buffer, dtype=torch.int32, strides=(*(stride // 4 for stride in outer), last))
        constants = 8, 0, False, True
    else:
        return None
    aligned = words.aligned and words.vector == 4 and words.strides[-1] == 1
    return Cache(rows(words), rows(scales), *map(gl.constexpr, constants)) if aligned else None


@gluon.constexpr_function
def lane_layout(lanes: int, words: int) -> gl.BlockedLayout:
    """Of [key, lane, word]. A lane holds single keys of K, and pairs of neighbouring keys of V."""
    if lanes == 4:
        return gl.BlockedLayout([1, 1, words], [8, 4, 1], [1, 1, 1], [2, 1, 0])
    return gl.BlockedLayout([2, 1, words], [4, 8, 1], [1, 1, 1], [2, 0, 1])


@gluon.jit
def load(cache: Cache, place: gl.tuple, valid: gl.tensor, LANES: gl.constexpr, SIZE: gl.constexpr) -> gl.tuple:
    """Words [key, lane, word] and scales [key, lane], with zeros for keys that are not `valid`.

    They are not marked evict-first, since a lane may come back for the rest of a sector: that costs 9% on an H100.
    """
    by_lane: gl.constexpr = valid.type.layout.parent
    count: gl.constexpr = SIZE * cache.bits // 32 // LANES
    lane = gl.arange(0, LANES, gl.SliceLayout(0, by_lane))[None, :]
    word = gl.arange(0, count, gl.SliceLayout(0, gl.SliceLayout(1, by_lane.parent)))[None, :][:, None, :]
    starts = row_start(cache.words, place)[:, None] + lane * count
    words = gl.load(starts[:, :, None] + word, valid[:, None][:, :, None], 0)
    if cache.is_fp8:
        return words, lane
    else:
        return words, gl.load(row_start(cache.scales, place)[:, None] + lane * SIZE // (32 * LANES), valid[:, None], 0)


@gluon.jit
def _halves(a: gl.tensor, b: gl.tensor, HIGH: gl.constexpr) -> gl.tensor:
    """The low or the high half of `a`, then that of `b`."""
    choice: gl.constexpr = 0x7632 if HIGH else 0x5410
    return permute_bytes(a, b, choice)


@gluon.jit
def _factors(a: gl.tensor, b: gl.tensor, HIGH: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    """The float16 scales, or the offsets above them, of two keys as one word of `dtype`."""
    a, b = a.to(gl.int32), b.to(gl.int32)
    if dtype == gl.bfloat16:
        a = (a >> 16 * HIGH).to(gl.int16).to(gl.float16, bitcast=True).to(gl.float32)
        b = (b >> 16 * HIGH).to(gl.int16).to(gl.float16, bitcast=True).to(gl.float32)
        return rounded_pair(a, b, dtype)
    else:
        return _halves(a, b, HIGH)


@gluon.jit
def _field(cache: Cache, words: gl.tensor, AT: gl.constexpr, factors: gl.tuple, dtype: gl.constexpr) -> gl.tensor:
    """Decode the code at bit AT of each half."""
    IS_BF16: gl.constexpr = dtype == gl.bfloat16
    WHOLE: gl.constexpr = whole(dtype)
    if cache.is_fp8:  # move the bits into place, then make up for the exponents' biases
        top = words << (8 - AT)
        values = masked(top, -0x7FFF8000, (top & (0x7F00 * BOTH)) >> (4 if IS_BF16 else 1))
        return paired("mul.rn", dtype, values, (0x7B80 if IS_BF16 else 0x5C00) * BOTH, 0)
    else:
        codes = words >> AT
        if cache.bits == 8:  # the sign bit is worth -128
            biased, bias = masked(codes, 0x7F * BOTH, WHOLE * BOTH), masked(codes, 0x80 * BOTH, WHOLE * BOTH)
        else:
            biased, bias = masked(codes, 0xF * BOTH, WHOLE * BOTH), (WHOLE + cache.zero) * BOTH
        levels = paired("sub.rn", dtype, biased, bias, 0)
        return paired("fma.rn" if cache.has_offset else "mul.rn", dtype, levels, factors[0], factors[1])


@gluon.jit
def _unpack(cache: Cache, words: gl.tensor, scales: gl.tuple, dtype: gl.constexpr) -> gl.tensor:
    """[a, b, word] -> [a, b, word and field, half]. `scales` are those of the low and of the high halves, [a, b]."""
    factors = (0, 0)
    if not cache.is_fp8:
        by_lane: gl.constexpr = gl.SliceLayout(2, words.type.layout)
        factors = (
            gl.convert_layout(_factors(scales[0], scales[1], 0, dtype), by_lane, assert_trivial=True)[:, :, None],
            gl.convert_layout(_factors(scales[0], scales[1], 1, dtype), by_lane, assert_trivial=True)[:, :, None],
        )
    pairs = gl.join(_field(cache, words, 0, factors, dtype), _field(cache, words, 8, factors, dtype))
    if cache.bits == 4:
        pairs = gl.join(
            pairs, gl.join(_field(cache, words, 4, factors, dtype), _field(cache, words, 12, factors, dtype))
        )
    pairs = pairs.reshape(words.shape[0], words.shape[1], words.shape[2] * 16 // cache.bits)
    return halves(pairs, dtype)


@gluon.jit
def keys(cache: Cache, loaded: gl.tuple, dtype: gl.constexpr) -> gl.tensor:
    """[channel, key]. A register holds two channels of one key."""
    values = _unpack(cache, loaded[0], (loaded[1], loaded[1]), dtype)
    return values.permute(2, 1, 3, 0).reshape(values.shape[2] * 2 * KEY_LANES, values.shape[0])


@gluon.jit
def values(cache: Cache, loaded: gl.tuple, dtype: gl.constexpr) -> gl.tensor:
    """[key, channel]. A register holds one channel of two keys."""
    words, scales = loaded
    PAIRS: gl.constexpr = words.shape[0] // 2
    even, odd = words.reshape(PAIRS, 2, VALUE_LANES, words.shape[2]).permute(0, 2, 3, 1).split()
    mixed = gl.join(_halves(even, odd, False), _halves(even, odd, True)).reshape(PAIRS, VALUE_LANES, 2 * words.shape[2])
    if not cache.is_fp8:
        scales = scales.reshape(PAIRS, 2, VALUE_LANES).permute(0, 2, 1).split()
    unpacked = _unpack(cache, mixed, scales, dtype)
    return unpacked.permute(0, 3, 2, 1).reshape(2 * PAIRS, unpacked.shape[2] * VALUE_LANES)


@gluon.jit
def in_key_order(cache: Cache, q: gl.tensor) -> gl.tensor:
    """[row, channel] with its channels in the order of `keys`."""
    ROWS: gl.constexpr = q.shape[0]
    SIZE: gl.constexpr = q.shape[1]
    if not cache.is_fp8:  # each 16 values are dealt in the order 0, 8, 1, 9
        q = q.reshape(ROWS, SIZE // 16, 2, 8).permute(0, 1, 3, 2)
    if cache.bits == 4:  # a unit's second 16 values are in the high nibbles of its 16 bytes
        q = q.reshape(ROWS, SIZE // 32, 2, 16).permute(0, 1, 3, 2)
    by_half = q.reshape(ROWS, KEY_LANES, SIZE * cache.bits // 32 // KEY_LANES, 2, 16 // cache.bits)
    return by_half.permute(0, 2, 4, 1, 3).reshape(ROWS, SIZE)


@gluon.jit
def from_value_order(cache: Cache, summed: gl.tensor) -> gl.tensor:
    """[row, channel in the order of `values`] with its channels in their own order."""
    ROWS: gl.constexpr = summed.shape[0]
    SIZE: gl.constexpr = summed.shape[1]
    summed = summed.reshape(ROWS, SIZE // VALUE_LANES, VALUE_LANES).permute(0, 2, 1)
    if cache.bits == 4:
        summed = summed.reshape(ROWS, SIZE // 32, 16, 2).permute(0, 1, 3, 2)
    if not cache.is_fp8:
        summed = summed.reshape(ROWS, SIZE // 16, 8, 2).permute(0, 1, 3, 2)
    return summed.reshape(ROWS, SIZE)
