"""The x of `gemv`: what the kernel knows of it, and the device functions that norm it and round it to 8 bits."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewave.kernels.numbers import ROUNDER, decode
from tilewave.ops.linear.dot_products import dot4

GROUP = tl.constexpr(4)  # rows of the weights that a program takes at once


class Row(NamedTuple):
    """Issuing instructions nearly bounds this kernel, so each of a model's four matmuls gets its own binary."""

    x: tl.tensor
    norm: tl.tensor  # it repeats x if there is none
    epsilon: tl.tensor
    units: tl.constexpr  # which makes the distance between a group's rows a constant
    normed: tl.constexpr
    gated: tl.constexpr
    biased: tl.constexpr
    residual: tl.constexpr
    threads: tl.constexpr
    tails: tl.constexpr
    prefetches: tl.constexpr  # a program's second group into L2
    nvidia: tl.constexpr
    count: tl.constexpr  # of the rows, which is a power of two; those that x lacks repeat its last
    stride: tl.constexpr  # between them


@triton.jit
def apart(words: tl.tensor) -> tl.tuple:
    """[rows, units, 1, 2 or 4 words] as a tensor for each word."""
    if words.shape[2] == 1:
        return (words.reshape(words.shape[0], words.shape[1]),)
    elif words.shape[2] == 2:
        return tl.split(words)
    else:
        even, odd = tl.split(words.reshape(words.shape[0], words.shape[1], 2, 2))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        return first, second, third, fourth


@triton.jit
def _read_unit(vector: tl.tensor, unit: tl.tensor, inside: tl.tensor) -> tl.tuple:
    """Eight float32 tensors [1, units, 4]: of each eight values, the even ones and then the odd ones. And their peak.

    That is found in the stored bits, where a NaN is highest, and the values need not all be in registers at once.
    """
    dtype: tl.constexpr = vector.dtype.element_ty
    pointers = vector.to(tl.pointer_type(tl.int32)) + (unit[:, :, None] * 16 + tl.arange(0, 4)[None, None, :])
    values, peaks = (), tl.zeros(pointers.shape, tl.int32)  # type: tl.tuple, tl.tensor
    for eight in tl.static_range(4):
        words = tl.load(pointers + 4 * eight, inside[:, :, None], 0)
        peaks = tl.maximum(peaks, tl.maximum(words & 0x7FFF0000, words << 16 & 0x7FFF0000))
        for half in tl.static_range(2):
            values = values + (decode((words >> 16 * half).to(tl.int16).to(dtype, bitcast=True), tl.float32),)
    return values, decode((tl.max(peaks, 2) >> 16).to(tl.int16).to(dtype, bitcast=True), tl.float32)


@triton.jit
def _round_unit(row: Row, values: tl.tuple, peak: tl.tensor, gain: tl.tensor, DEALT: tl.constexpr) -> tl.tuple:
    """The quads, DEALT as in most formats or else in order; and the scale, and each 16 codes' sum."""
    inverse = tl.where(peak > 1e-35, 127 / peak, 0.0)[:, :, None]
    scale = peak / 127 * gain
    quads, factors = (), (scale,)  # type: tl.tuple, tl.tuple
    for group in tl.static_range(2):
        codes = ()  # type: tl.tuple
        for index in tl.static_range(4 * group, 4 * group + 4):
            codes = codes + ((values[index] * inverse + ROUNDER).to(tl.int32, bitcast=True) & 255,)
        if DEALT:
            new_quads = apart(codes[0] | codes[2] << 8 | codes[1] << 16 | codes[3] << 24)
        else:
            a, b = apart(codes[0] | codes[1] << 8), apart(codes[2] | codes[3] << 8)
            new_quads = (a[0] | a[1] << 16, a[2] | a[3] << 16, b[0] | b[1] << 16, b[2] | b[3] << 16)
        total = tl.zeros(peak.shape, tl.int32)
        for index in tl.static_range(4):
            total = dot4(new_quads[index], tl.full(peak.shape, 0x01010101, tl.int32), total, row.nvidia)
        quads, factors = quads + new_quads, factors + (total,)
    return quads, factors


@triton.jit
def round_row(row: Row, pieces: tl.tuple, DEALT: tl.constexpr) -> tl.tuple:
    """Each piece's rounded units, and the norm's factor, which is left for the sums."""
    rounded, squares = (), tl.zeros([1, row.threads, 4], tl.float32)  # type: tl.tuple, tl.tensor
    for piece in tl.static_range(len(pieces)):
        unit, inside = pieces[piece][0], pieces[piece][1]
        values, peak = _read_unit(row.x, unit, inside)
        if row.normed:
            gains, gained = _read_unit(row.norm, unit, inside)[0], ()
            own, peaks = tl.zeros_like(squares), tl.zeros_like(squares)
            for index in tl.static_range(8):
                own += values[index] * values[index]
                gained = gained + (values[index] * gains[index],)  # type: ignore[assignment]
                peaks = tl.maximum(peaks, tl.abs(gained[index]))  # which drops a NaN, but the squares keep it
            values, peak, squares = gained, tl.max(peaks, 2), squares + (own / GROUP if piece > 0 else own)
        rounded = rounded + (_round_unit(row, values, peak, pieces[piece][4], DEALT),)
    factor = tl.full([], 1.0, tl.float32)
    if row.normed:
        factor = tl.rsqrt(tl.sum(tl.sum(squares, 2)) / (row.units * 32) + row.epsilon)
    return rounded, factor
