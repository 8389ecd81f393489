"""Device functions on words that each hold two 16-bit values. Those in Gluon are for NVIDIA alone."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewave.runtime.compat.language import architecture, is_nvidia, is_rdna

BOTH = gl.constexpr(0x10001)  # times a 16-bit pattern: that pattern in both halves


@triton.constexpr_function
def _instruction(name: str, dtype: gl.dtype) -> str:
    return f"{name}.{'bf16x2' if dtype == gl.bfloat16 else 'f16x2'} $0, $1, $2{', $3' * (name == 'fma.rn')};"


@triton.constexpr_function
def _instruction_for(name: str, dtype: gl.dtype, chip: str) -> str:
    """Before Hopper, bfloat16 has only the fused multiply-add."""
    if dtype != gl.bfloat16 or name == "fma.rn" or not chip.startswith("sm8"):
        return _instruction(name, dtype)
    constant, operands = ("0xBF80BF80", "$2, k, $1") if name == "sub.rn" else ("0x80008000", "$1, $2, k")
    return f"{{.reg .b32 k; mov.b32 k, {constant}; fma.rn.bf16x2 $0, {operands};}}"


@triton.jit
def paired(NAME: tl.constexpr, dtype: tl.constexpr, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """NVIDIA only: arithmetic on words that each hold two values."""
    text: tl.constexpr = _instruction_for(NAME, dtype, architecture())
    return tl.inline_asm_elementwise(text, "=r,r,r,r", [a, b, c], tl.int32, True, 1)


@triton.jit
def masked(words: tl.tensor, MASK: tl.constexpr, others: tl.tensor) -> tl.tensor:
    """`words & MASK ^ others`. Left to NVIDIA's compiler, two constants make that two instructions."""
    if is_nvidia():
        text: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0x6A;"
        return tl.inline_asm_elementwise(text, "=r,r,r,r", [words, MASK, others], tl.int32, True, 1)
    else:
        return words & MASK ^ others


@gluon.jit
def blended(words: gl.tensor, MASK: gl.constexpr, others: gl.tensor) -> gl.tensor:
    """The bits of `words` where MASK is set, and of `others` elsewhere, in one instruction."""
    return gl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0xE2;", "=r,r,r,r", [words, MASK, others], gl.int32, True, 1
    )


@triton.constexpr_function
def whole(dtype: gl.dtype) -> int:
    """The bits of the power of two whose last place is 1. A small integer laid into them is added to it."""
    return 0x4300 if dtype == gl.bfloat16 else 0x6400


@triton.constexpr_function
def in_halves(bits: int) -> int:
    """A 16-bit pattern in both halves of a signed word."""
    return (bits * 0x10001 + 2**31) % 2**32 - 2**31


@triton.constexpr_function
def fp8_unit(dtype: tl.dtype) -> float:
    """The exponents' biases differ, so `fp8_pairs` gives values that are this many times too small."""
    return 2.0 ** (120 if dtype == tl.bfloat16 else 8)


@triton.jit
def fp8_pairs(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Of the FP8 values in the upper byte of each half."""
    SHIFT: tl.constexpr = 4 if dtype == tl.bfloat16 else 1
    return masked(words >> SHIFT, in_halves(0x7F00 >> SHIFT), words & in_halves(0x8000))


@gluon.jit
def rounded_pair(low: gl.tensor, high: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Two float32 values as one word."""
    text: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(text, "=r,r,r", [low, high], gl.int32, True, 1)


@gluon.jit
def halves(words: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """The values, on a new last axis."""
    return gl.join(words.to(gl.int16), (words >> 16).to(gl.int16)).to(dtype, bitcast=True)


@triton.jit
def apart(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`halves` outside Gluon."""
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(dtype, bitcast=True)


@triton.jit
def bytes_of(words: tl.tensor) -> tl.tensor:
    """As int8, on two new last axes. NVIDIA's compilers would take each word apart and put it together again."""
    if is_nvidia():
        twice = tl.join(words, words)
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [tl.join(twice, twice)], tl.int8, True, 4)
    else:
        return tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24)).to(tl.int8)


@triton.jit
def in_both(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    bits = values.to(dtype).to(tl.uint16, bitcast=True).to(tl.int32)
    return bits | bits << 16


@triton.constexpr_function
def minus_ones(dtype: tl.dtype) -> int:
    return (0xBF80 if dtype == tl.bfloat16 else 0xBC00) * 0x10001 - 2**32


@triton.jit
def _widened(words: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    return (tl.cast(words, tl.int32) >> SHIFT).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Only NVIDIA takes bfloat16. CDNA gets no assembly, since LLVM could not keep its pauses around it."""
    if is_nvidia():
        return tl.inline_asm_elementwise(_instruction("fma.rn", dtype), "=r,r,r,r", [a, b, c], tl.int32, True, 1)
    elif is_rdna():
        return tl.inline_asm_elementwise("v_pk_fma_f16 $0, $1, $2, $3", "=v,v,v,v", [a, b, c], tl.int32, True, 1)
    else:
        low, high = (
            _widened(a, 0) * _widened(b, 0) + _widened(c, 0),
            _widened(a, 16) * _widened(b, 16) + _widened(c, 16),
        )
        return in_both(low, dtype) & 0xFFFF | in_both(high, dtype) << 16
