"""The kernels for a few rows, which are bound by reading the weights.

Unpacking to floats cannot keep up with memory. So the activations are rounded to 8 bits in units of 32, as ggml does,
and each thread takes a unit of weights through eight 4-byte dot products.
"""

from typing import Any

import triton
import triton.language as tl

from tilewave.ops.linear.tiles import Output, store_output
from tilewave.runtime.blocks import Planes, all_ones, load_factors, look_up, table_word, word_pointers
from tilewave.runtime.device import INTERPRETED, Rows, decode, follow_previous_kernel, row_start

SPAN = tl.constexpr(64 if INTERPRETED else 1)  # columns in one tensor; the interpreter's time goes by operations
COLUMNS = tl.constexpr(4 * SPAN.value)
UNIT_WORDS = tl.constexpr(12)  # in scratch: 32 codes, the scale, the sum of each half, and a spare


@triton.jit
def _read(x: Rows, row: tl.tensor, channels: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return decode(tl.load(row_start(x, (row,)) + channels.to(tl.int64) * x.channel_stride, mask, 0.0), tl.float32)


@triton.jit
def round_activations(
    x: Rows,
    norm: Rows,
    epsilon: tl.tensor,
    rounded: tl.tensor,
    units: tl.tensor,
    GATED: tl.constexpr,
    UNITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Axis 0 takes UNITS units of the row on axis 1."""
    follow_previous_kernel(OVERLAP)
    row, size, unit = tl.program_id(1), units * 32, (tl.program_id(0) * UNITS + tl.arange(0, UNITS))[:, None]
    within = tl.arange(0, 32)[None, :]
    channels, inside = unit * 32 + within, unit < units
    own = _read(x, row, channels, inside)
    if GATED:
        own = own * tl.sigmoid(own) * _read(x, row, channels + size, inside)
    if norm is not None:
        own *= _read(norm, row * 0, channels, inside)
        squares = tl.zeros([4096], tl.float32)
        for first in range(0, size, 4096):
            part = _read(x, row, first + tl.arange(0, 4096), first + tl.arange(0, 4096) < size)
            squares += part * part
        own *= tl.rsqrt(tl.sum(squares) / size + epsilon)

    scale = (tl.max(tl.abs(own), 1, keep_dims=True) + tl.sum(own * 0.0, 1, keep_dims=True)) / 127  # the sum keeps a NaN
    codes = tl.floor(own * tl.where(scale > 1e-37, 1 / scale, 0.0) + 0.5)
    words = rounded + (row * units + unit) * UNIT_WORDS
    tl.store(words.to(tl.pointer_type(tl.int8)) + within, codes.to(tl.int8), inside)
    factors = words.to(tl.pointer_type(tl.float32)) + 8
    tl.store(factors, scale, inside)
    tl.store(factors + 1, scale * tl.sum(tl.where(within < 16, codes, 0.0), 1, keep_dims=True), inside)
    tl.store(factors + 2, scale * tl.sum(tl.where(within < 16, 0.0, codes), 1, keep_dims=True), inside)


@triton.jit
def _load_apart(pointers: tl.tensor, mask: tl.tensor, ONCE: tl.constexpr) -> tl.tuple:
    """[rows, units, 1, 2 or 4 words] in one load, as a tensor for each word."""
    words = tl.load(pointers, mask[:, :, None], 0, eviction_policy="evict_first" if ONCE else "")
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
def _load_words(plane: Rows, place: tl.tuple, units: tl.tensor, mask: tl.tensor, BITS: tl.constexpr) -> tl.tuple:
    if BITS == 8:
        pointers = word_pointers(plane, place, units, 8, 4)
        return _load_apart(pointers, mask, False) + _load_apart(pointers + 4, mask, True)
    else:
        return _load_apart(word_pointers(plane, place, units, BITS, BITS), mask, True)


@triton.jit
def _quad(words: tl.tuple, INDEX: tl.constexpr) -> tl.tensor:
    """The bits of values 4 * INDEX to 4 * INDEX + 3, one in each byte."""
    BITS: tl.constexpr = len(words)
    if BITS == 8:
        return words[INDEX]
    else:
        return (words[INDEX % BITS] >> (INDEX // BITS * BITS)) & (all_ones(BITS) * 0x01010101)


@triton.jit
def _byte(word: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return (word >> (8 * INDEX)).to(tl.int8).to(tl.int32)


@triton.jit
def _look_up_quad(planes: Planes, quad: tl.tensor, NVIDIA: tl.constexpr) -> tl.tensor:
    levels = tl.zeros_like(quad)
    if NVIDIA and not INTERPRETED:
        packed = (quad | (quad >> 4)) & 0x00770077
        selector = packed | (packed >> 8)
        for half in tl.static_range(2):
            eight = (table_word(planes.table, 2 * half), table_word(planes.table, 2 * half + 1))
            operands = [tl.full(quad.shape, eight[0], tl.int32), tl.full(quad.shape, eight[1], tl.int32), selector]
            picked = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.int32, True, 1)
            levels |= picked & ((((quad >> 3) & 0x01010101) ^ ((1 - half) * 0x01010101)) * 255)
    else:
        for byte in tl.static_range(4):
            levels |= (look_up(planes, _byte(quad, byte)) & 255) << (8 * byte)
    return levels


@tl.core.extern
def _amd_dot4(a: tl.tensor, b: tl.tensor, total: tl.tensor, _semantic: Any = None) -> tl.tensor:
    """An intrinsic, not assembly: LLVM must see it to keep the pause that CDNA needs after it."""
    symbols = {(tl.int32, tl.int32, tl.int32, tl.int1): ("llvm.amdgcn.sdot4", tl.int32)}
    return tl.core.extern_elementwise("", "", [a, b, total, False], symbols, is_pure=True, _semantic=_semantic)


@triton.jit
def _dot4(a: tl.tensor, b: tl.tensor, total: tl.tensor, NVIDIA: tl.constexpr) -> tl.tensor:
    """`total` plus the products of four signed bytes."""
    if INTERPRETED:
        for byte in tl.static_range(4):
            total += _byte(a, byte) * _byte(b, byte)
        return total
    elif NVIDIA:
        return tl.inline_asm_elementwise("dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, total], tl.int32, True, 1)
    else:
        return _amd_dot4(a, b, total)


@triton.jit
def _load_units(weight: Planes, columns: tl.tensor, unit: tl.tensor, inside: tl.tensor) -> tl.tuple:
    """The low words, high words, scales and offsets."""
    place = (columns,)
    low = _load_words(weight.low, place, unit, inside, weight.low_bits)
    high = _load_words(weight.high, place, unit, inside, weight.high_bits) if weight.high_bits > 0 else low
    scales, offsets = load_factors(weight, place, unit, inside)
    return low, high, scales, offsets


@triton.jit
def _add_products(
    sums: tl.tensor, weight: Planes, loaded: tl.tuple, x_words: tl.tuple, x_factors: tl.tuple, NVIDIA: tl.constexpr
) -> tl.tensor:
    low, high, scales, offsets = loaded
    QUADS: tl.constexpr = 8 // len(scales)  # that share a scale
    for group in tl.static_range(len(scales)):
        dot = tl.zeros_like(low[0])
        for index in tl.static_range(group * QUADS, (group + 1) * QUADS):
            quad = _quad(low, index)
            if weight.high_bits > 0:
                quad |= _quad(high, index) << weight.low_bits
            if weight.table != 0:
                quad = _look_up_quad(weight, quad, NVIDIA)
            dot = _dot4(quad, x_words[index], dot, NVIDIA)
        x_sum = x_factors[1 + group] if QUADS == 4 else x_factors[1] + x_factors[2]
        product = dot.to(tl.float32) * x_factors[0]
        if weight.zero != 0:
            product -= x_sum * weight.zero
        sums += scales[group] * product
        if weight.has_offset:
            sums += offsets[group] * x_sum
    return sums


@triton.jit
def few_rows(
    weight: Planes,
    rounded: tl.tensor,
    output: Output,
    units: tl.tensor,
    UNITS: tl.constexpr,
    NVIDIA: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program makes COLUMNS outputs of one row. Neighbours take the other rows, and find the weights in the cache.

    Each column has tensors of its own, one element a thread. In a 2-D tile, loads of different widths would get
    different layouts, and meet through shared memory.
    """
    row, first_column = tl.program_id(0) % output.rows, tl.program_id(0) // output.rows * COLUMNS
    zeros = tl.zeros([SPAN, UNITS], tl.float32)
    sums = (zeros, zeros, zeros, zeros)
    for first in range(0, units, UNITS):
        unit = tl.arange(0, UNITS) + first
        inside, loaded = (unit < units)[None, :], ()
        for column in tl.static_range(4):
            columns = tl.minimum(first_column + 4 * tl.arange(0, SPAN) + column, output.columns - 1)
            loaded = loaded + (_load_units(weight, columns, unit, inside),)  # type: ignore[assignment]
        follow_previous_kernel(OVERLAP)  # the weights are on their way while the activations are still being made

        x = (rounded + (row * units + unit) * UNIT_WORDS)[None, :, None] + tl.arange(0, 4)[None, None, :]
        x_words = _load_apart(x, inside, False) + _load_apart(x + 4, inside, False)
        x_factors = _load_apart(x.to(tl.pointer_type(tl.float32)) + 8, inside, False)
        added = ()
        for column in tl.static_range(4):
            total = _add_products(sums[column], weight, loaded[column], x_words, x_factors, NVIDIA)
            added = added + (total,)  # type: ignore[assignment]
        sums = added  # type: ignore[assignment]
    totals = tl.sum(tl.join(tl.join(sums[0], sums[2]), tl.join(sums[1], sums[3])), 1).reshape(1, COLUMNS)
    store_output(output, row + tl.arange(0, 1), first_column + tl.arange(0, COLUMNS), totals)
