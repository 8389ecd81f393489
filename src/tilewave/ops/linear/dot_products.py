"""Device functions that multiply a unit of 32 weights with x in 8 bits, four bytes an instruction."""

from typing import Any

import triton
import triton.language as tl

from tilewave.kernels.dequantize import (
    Planes,
    all_ones,
    decode_factors,
    lattice_quad,
    look_up_quads,
    look_up_word,
)
from tilewave.kernels.numbers import INTERPRETED


@triton.jit
def _quad(words: tl.tuple, INDEX: tl.constexpr) -> tl.tensor:
    """The bits of a quad's values, one in each byte."""
    BITS: tl.constexpr = len(words)
    if BITS == 8:
        return words[INDEX]
    else:
        return (words[INDEX % BITS] >> (INDEX // BITS * BITS)) & (all_ones(BITS) * 0x01010101)


@triton.jit
def _byte(word: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return (word >> (8 * INDEX)).to(tl.int8).to(tl.int32)


@tl.core.extern
def _amd_dot4(a: tl.tensor, b: tl.tensor, total: tl.tensor, _semantic: Any = None) -> tl.tensor:
    """An intrinsic, not assembly: LLVM must see it to keep the pause that CDNA needs after it."""
    symbols = {(tl.int32, tl.int32, tl.int32, tl.int1): ("llvm.amdgcn.sdot4", tl.int32)}
    return tl.core.extern_elementwise("", "", [a, b, total, False], symbols, is_pure=True, _semantic=_semantic)


@triton.jit
def dot4(a: tl.tensor, b: tl.tensor, total: tl.tensor, NVIDIA: tl.constexpr) -> tl.tensor:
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
def quad_levels(
    planes: Planes, loaded: tl.tuple, grid: tl.tensor, INDEX: tl.constexpr, NVIDIA: tl.constexpr
) -> tl.tensor:
    """A quad as signed bytes, from which the format's zero has yet to be taken."""
    low, high, factors = loaded
    if planes.entry > 0:
        return lattice_quad(planes, low[INDEX * len(low) // 8], high[0], factors[1].to(tl.int32), INDEX, NVIDIA, grid)
    elif planes.table != 0 and planes.low_bits == 4 and NVIDIA and not INTERPRETED:
        return look_up_word(planes, low[INDEX % 4], 0)[INDEX // 4]
    else:
        quad = _quad(low, INDEX)
        if planes.high_bits > 0:
            quad |= _quad(high, INDEX) << planes.low_bits
        if planes.table != 0:
            quad = look_up_quads(planes, quad)
        return quad


@triton.jit
def add_products(
    sums: tl.tensor, planes: Planes, loaded: tl.tuple, grid: tl.tensor, x: tl.tuple, NVIDIA: tl.constexpr
) -> tl.tensor:
    low, _, factors = loaded
    x_quads, x_factors = x
    scales, offsets = decode_factors(planes, factors)
    QUADS: tl.constexpr = 8 // len(scales)  # that share a scale
    product = -0.0
    for group in tl.static_range(len(scales)):
        x_sum = x_factors[1 + group] if QUADS == 4 else x_factors[1] + x_factors[2]
        dot = tl.zeros_like(low[0]) - x_sum * planes.zero
        for index in tl.static_range(group * QUADS, (group + 1) * QUADS):
            dot = dot4(quad_levels(planes, loaded, grid, index, NVIDIA), x_quads[index], dot, NVIDIA)
        product += scales[group] * dot.to(tl.float32)
        if planes.has_offset:
            product += offsets[group] * x_sum.to(tl.float32)
    return sums + product * x_factors[0]
