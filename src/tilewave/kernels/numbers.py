"""Device functions that convert between number formats."""

import triton
import triton.language as tl

from tilewave.runtime.compat import compiler
from tilewave.runtime.compat.language import architecture, is_amd, is_pipelined

# The interpreter gets bfloat16 arithmetic and rounding wrong, and has no inline assembly.
INTERPRETED = tl.constexpr(compiler.INTERPRETING)

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
ROUNDER = tl.constexpr(12582912.0)  # 1.5 * 2^23: adding it leaves the nearest integer in the low bits
NEG_INF = tl.constexpr(float("-inf"))


@triton.jit
def decode(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Stored values as `dtype`. Bytes are FP8 (e4m3fn), decoded by shifts: not every chip has that type."""
    if stored.dtype == tl.uint8:
        bits = stored.to(tl.uint16)
        half = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
        return (half * 256.0).to(dtype)  # the exponent biases differ by 8
    elif INTERPRETED and stored.dtype == tl.bfloat16:
        return (stored.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True).to(dtype)
    else:
        return stored.to(dtype)


@triton.jit
def encode(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 values to the nearest of `dtype`, ties to even. Bytes are FP8, which saturates at 448."""
    bits = values.to(tl.uint32, bitcast=True)
    if dtype == tl.uint8:
        size = tl.minimum(tl.abs(values), 448.0)
        size_bits = size.to(tl.uint32, bitcast=True)
        normal = ((size_bits + 0x7FFFF + ((size_bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
        subnormal = (size + 16384.0).to(tl.uint32, bitcast=True) & 0xF  # float32's spacing there is FP8's, 2^-9
        code = tl.where(values != values, 0x7F, tl.where(size < 0.015625, subnormal, normal))
        return (code | ((bits >> 24) & 0x80)).to(tl.uint8)
    elif INTERPRETED and dtype == tl.bfloat16:
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(dtype)


@triton.jit
def operand(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Values ready for a matmul in `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:
        return decode(encode(decode(values, tl.float32), tl.bfloat16), tl.float32)
    elif is_amd() and architecture() != "gfx950" and dtype == tl.bfloat16 and values.dtype != dtype:
        # These chips round in software. Rounding ties up, with no test for NaN, takes a quarter of the instructions.
        bits = decode(values, tl.float32).to(tl.uint32, bitcast=True)
        return ((bits + 0x8000) >> 16).to(tl.uint16).to(dtype, bitcast=True)
    else:
        return decode(values, dtype)


@triton.jit
def decoded_once(values: tl.tensor) -> tl.tensor:
    """On AMD, Triton would move an operand's decoding past its change of layout, into every lane that shares it.

    Impure assembly stops that. A pipelined loop cannot hold any.
    """
    if is_amd() and values.dtype != tl.float32 and not is_pipelined():
        return tl.inline_asm_elementwise("", "=v,0", [values], values.dtype, is_pure=False, pack=2)
    else:
        return values


@triton.jit
def stored_operand(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`operand` for what was loaded, which may be FP8."""
    return decoded_once(operand(stored, dtype)) if stored.dtype == tl.uint8 else operand(stored, dtype)


@triton.jit
def scaled(factor: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    """A factor times the one-element tensor that may come with it."""
    if pointer is None:
        return factor
    else:
        return factor * decode(tl.load(pointer), tl.float32)
