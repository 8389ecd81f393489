"""Vector arithmetic on one value a lane, with DPP's moves between lanes and SDWA's parts of a word."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy import float32, int32, int64, ndarray, uint32

from tilewave.tools.emulator import arithmetic, lanes
from tilewave.tools.emulator.arithmetic import TYPES, Operation
from tilewave.tools.emulator.syntax import NULL, Instruction, Operand
from tilewave.tools.emulator.waves import UNSIGNED, Action, Waves, action, signed_as

_SDWA_MODIFIERS = {"dst_sel", "dst_unused", "src0_sel", "src1_sel"}
_PARTS = {"DWORD": (0, 32), "WORD_0": (0, 16), "WORD_1": (16, 16)} | {f"BYTE_{n}": (8 * n, 8) for n in range(4)}
_KEEPS_HIGH_HALF = re.compile(r"v_(fma|mad|m(?:in|ax|ed)3|div_fixup)_[fiu]16|v_(add|sub)_i16")  # even on CDNA


def decode(instruction: Instruction) -> Action | None:
    if instruction.modifiers.keys() == {"clamp"}:
        clamped = arithmetic.clamped(instruction.name.removeprefix("v_"))
        return clamped and action(_compute, clamped, instruction.operands[1:], instruction)
    if not instruction.modifiers.keys() <= {*lanes.DPP_MODIFIERS, *_SDWA_MODIFIERS, "op_sel"}:
        return None
    instruction = _with_halves(instruction)
    name, operands = instruction.name.removeprefix("v_"), instruction.operands
    if found := re.fullmatch(r"cmp(x?)_(\w+)_(\w+)", name):
        test = arithmetic.comparison(found[2], found[3])
        return test and action(_compare, bool(found[1]), test, instruction)
    if found := re.fullmatch(r"(add|sub)(?:([cb])(rev)?|(rev)?_co)_u32", name):
        return action(_add, 1 if found[1] == "add" else -1, bool(found[3] or found[4]), instruction)
    if name in ("cndmask_b32", "cndmask_b16"):
        return action(_select, TYPES[name[-3:]], instruction)
    if name in ("mad_u64_u32", "mad_i64_i32") and not instruction.modifiers:
        return action(_multiply_wide, TYPES[name[4:7]], TYPES[name[8:]], *operands)
    if name == "div_scale_f32" and not instruction.modifiers:
        return action(_scale_for_division, *operands[:3])
    operation = arithmetic.operation(name.removeprefix("s_"))  # RDNA4 has transcendentals that write a scalar
    sources = operands[1:] + operands[:1] * name.startswith("fmac_")
    return operation and action(_compute, operation, sources, instruction)


def _with_halves(instruction: Instruction) -> Instruction:
    """`op_sel` picks a half of each source, and last of the destination."""
    if not (picks := instruction.modifiers.get("op_sel")):
        return instruction
    pairs = zip(instruction.operands, (picks[-1], *picks[:-1], 0), strict=False)
    return replace(
        instruction, operands=tuple(replace(operand, half=1) if high else operand for operand, high in pairs)
    )


def _read(
    waves: Waves, instruction: Instruction, sources: Sequence[Operand], types: Sequence[Any]
) -> tuple[list[ndarray], ndarray | None]:
    """The sources' values, and the lanes that write if those are not the active ones."""
    modifiers = instruction.modifiers
    values = [
        _read_part(waves, source, dtype, modifiers[part]) if part in modifiers else waves.read(source, dtype)
        for source, dtype, part in zip(sources, types, ("src0_sel", "src1_sel", "")[: len(types)], strict=True)
    ]
    if "row_mask" not in modifiers:
        return values, None
    values[0], writing = lanes.moved(waves, values[0], modifiers)
    return values, writing


def _read_part(waves: Waves, source: Operand, dtype: Any, part: str) -> ndarray:
    (offset, width), size = _PARTS[part], np.dtype(dtype).itemsize
    if isinstance(source.value, float):
        return waves.read(source, dtype)
    word = waves.read(Operand(source.kind, source.value), int32 if source.extends_sign else uint32)
    return signed_as(source, (word << 32 - offset - width >> 32 - width).astype(UNSIGNED[size])).view(dtype)


def _write(waves: Waves, instruction: Instruction, result: ndarray, writing: ndarray | None) -> None:
    out, modifiers = instruction.operands[0], instruction.modifiers
    if "dst_sel" in modifiers:
        offset, width = _PARTS[modifiers["dst_sel"]]
        mask = 2**width - 1 << offset
        result = result.view(UNSIGNED[result.itemsize]).astype(uint32) << offset & mask
        if modifiers["dst_unused"] == "UNUSED_PRESERVE":
            result = result | waves.read(out) & (mask ^ 0xFFFFFFFF)
        elif modifiers["dst_unused"] == "UNUSED_SEXT":
            result = result.view(int32) << 32 - offset - width >> 32 - offset - width
    elif result.itemsize == 2 and waves.size == 64 and not _KEEPS_HIGH_HALF.fullmatch(instruction.name):
        result = result.view(np.uint16).astype(uint32)
    waves.write(out, result, writing)


def _compute(operation: Operation, sources: Sequence[Operand], instruction: Instruction, waves: Waves) -> None:
    values, writing = _read(waves, instruction, sources, operation.sources)
    _write(waves, instruction, operation.function(*values), writing)


def _compare(sets_exec: bool, test: Operation, instruction: Instruction, waves: Waves) -> None:
    values, writing = _read(waves, instruction, instruction.operands[-2:], test.sources)
    flags = test.function(*values) & (True if writing is None else writing)
    for out in (*instruction.operands[:-2], *[waves.exec] * sets_exec):
        waves.write_mask(out, flags)


def _select(dtype: Any, instruction: Instruction, waves: Waves) -> None:
    (a, b), writing = _read(waves, instruction, instruction.operands[1:3], (dtype, dtype))
    mask = waves.read_mask(instruction.operands[3] if len(instruction.operands) > 3 else waves.vcc)
    _write(waves, instruction, np.where(mask, b, a), writing)


def _add(sign: int, reverses: bool, instruction: Instruction, waves: Waves) -> None:
    _, carry_out, *sources = instruction.operands
    values, writing = _read(waves, instruction, sources[:2], (uint32, uint32))
    a, b = values[::-1] if reverses else values
    total = a + sign * (b.astype(int64) + (waves.read_mask(sources[2]) if len(sources) > 2 else 0))
    _write(waves, instruction, total.astype(uint32), writing)
    waves.write_mask(carry_out, total >> 32 != 0)


def _multiply_wide(
    wide: Any, narrow: Any, out: Operand, carry_out: Operand, a: Operand, b: Operand, c: Operand, waves: Waves
) -> None:
    product, addend = waves.read(a, narrow).astype(wide) * waves.read(b, narrow), waves.read(c, wide)
    waves.write(out, product + addend)
    if carry_out.value != NULL:  # bit 64 of the exact sum
        exact = product.astype(float) + addend
        waves.write_mask(carry_out, (exact < 0) | (exact >= 2.0**64))


def _scale_for_division(out: Operand, scaled: Operand, source: Operand, waves: Waves) -> None:
    waves.write(out, waves.read(source, float32))
    waves.write_mask(scaled, np.zeros(waves.shape, bool))
