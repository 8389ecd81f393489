"""The operations that each instruction set spells in its own way. They work on one register of bytes."""

from collections.abc import Sequence
from functools import reduce
from operator import add

from tilewave.runtime.cpu import ir
from tilewave.runtime.cpu.ir import Value

SIGNED = 0  # in place of the largest code, for codes that are signed bytes


def takes_any_unsigned_byte() -> bool:
    """Whether `dot` does. Elsewhere a code is below 128, or signed."""
    return ir.isa().name == "avx512-vnni"


def dot(codes: Sequence[Value], x: Sequence[Value], largest: int, start: Value | None = None) -> Value:
    """In each int32 lane, `start` plus its four products in each vector. `x` is signed, and never -128."""
    isa = ir.isa()
    total = ir.constant(0, "i32", isa.lanes) if start is None else start
    if isa.name == "avx2":
        return _dot_in_16_bits(codes, x, largest) + total
    for a, b in zip(codes, x, strict=True):
        if isa.name == "neon":
            total = ir.call("llvm.aarch64.neon.sdot.v4i32.v16i8", "i32", 4, total, a, b)
        else:
            total = ir.call("llvm.x86.avx512.vpdpbusd.512", "i32", 16, total, a.view("i32"), b.view("i32"))
    return total


def _dot_in_16_bits(codes: Sequence[Value], x: Sequence[Value], largest: int) -> Value:
    """AVX2 sums pairs of products into int16, so those are widened before they could overflow."""
    pairs = []
    for a, b in zip(codes, x, strict=True):
        if largest == SIGNED:
            a, b = (ir.call("llvm.x86.avx2.psign.b", "i8", 32, vector, a) for vector in (a, b))
        pairs.append(ir.call("llvm.x86.avx2.pmadd.ub.sw", "i16", 16, a, b))
    run, ones = (2**15 - 1) // (2 * 127 * (largest or 128)), ir.constant(1, "i16", 16)
    sums = (reduce(add, pairs[first : first + run]) for first in range(0, len(pairs), run))
    return reduce(add, (ir.call("llvm.x86.avx2.pmadd.wd", "i32", 8, narrow, ones) for narrow in sums))


def look_up(table: Sequence[int], indices: Value) -> Value:
    """In a table of up to 16 bytes."""
    isa = ir.isa()
    entries = ir.constant([*table, *[0] * (16 - len(table))] * (isa.lanes // 4), "i8")
    names = {"avx512-vnni": "x86.avx512.pshuf.b.512", "avx2": "x86.avx2.pshuf.b", "neon": "aarch64.neon.tbl1.v16i8"}
    return ir.call(f"llvm.{names[isa.name]}", "i8", indices.lanes, entries, indices)


def prefetch(address: Value, size: int, level: int = 1) -> None:
    """Ask for these bytes to be brought into a level of the cache. They need not exist."""
    for offset in range(0, size, 64):
        ir.call("llvm.prefetch.p0", "void", 0, address + offset, *(ir.constant(n, "i32") for n in (0, 4 - level, 1)))
