"""Vector instructions on several values a lane: pairs, dot products, and float16 mixed with float32."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy import float16, float32, float64, int8, int32, ndarray, uint8, uint16, uint32

from tilewave.tools.emulator import arithmetic
from tilewave.tools.emulator.arithmetic import Operation
from tilewave.tools.emulator.syntax import Instruction, Operand
from tilewave.tools.emulator.waves import Action, Waves, action, signed_as

_NONE, _ALL = (0, 0, 0), (1, 1, 1)


def decode(instruction: Instruction) -> Action | None:
    name, operands, modifiers = instruction.name.removeprefix("v_"), instruction.operands, instruction.modifiers
    if name == "pk_mov_b32" and modifiers.keys() <= {"op_sel"}:
        return action(_move_pair, modifiers.get("op_sel", _NONE), *operands)
    if name.startswith("pk_") and modifiers.keys() <= {"op_sel", "op_sel_hi", "neg_lo", "neg_hi"}:
        operation = arithmetic.operation(name[3:])
        return operation and action(_compute_pair, operation, instruction)
    if name in ("fma_mix_f32", "fma_mixlo_f16", "fma_mixhi_f16") and modifiers.keys() <= {"op_sel", "op_sel_hi"}:
        return action(_mix, instruction)
    accumulating = (*operands, operands[0])[:4] if operands else ()
    if name == "dot4_i32_iu8" and modifiers.keys() <= {"neg_lo"}:
        return action(_dot, [int8 if signed else uint8 for signed in modifiers.get("neg_lo", _NONE)], *accumulating)
    if name in _DOTS and not modifiers:
        return action(_dot, [_DOTS[name]] * 2, *accumulating)
    return None


_DOTS = {"dot4_i32_i8": int8, "dot4c_i32_i8": int8, "dot4_u32_u8": uint8}
_DOTS |= dict.fromkeys(["dot2_f32_f16", "dot2c_f32_f16", "dot2acc_f32_f16"], float16)  # type: ignore[arg-type]


def _half(waves: Waves, source: Operand, high: int, dtype: Any) -> ndarray:
    """A half of a register, or one of two registers."""
    if np.dtype(dtype).itemsize == 4:
        if source.kind == "constant" and high and source.value:  # a NaN, which shows if the result is used
            return np.full((1, 1), np.nan, float32).view(dtype)
        return waves.read(source if source.kind == "constant" else source.word(high), dtype)
    if isinstance(source.value, float):  # which fills only the low half
        return waves.read(replace(source, value=0) if high else source, dtype)
    word = waves.read(Operand(source.kind, source.value))
    return signed_as(source, (word >> 16 * high).astype(uint16)).view(dtype)


def _compute_pair(operation: Operation, instruction: Instruction, waves: Waves) -> None:
    (out, *sources), modifiers, results = instruction.operands, instruction.modifiers, []
    for picks, signs in (
        (modifiers.get("op_sel", _NONE), modifiers.get("neg_lo", _NONE)),
        (modifiers.get("op_sel_hi", _ALL), modifiers.get("neg_hi", _NONE)),
    ):
        values = [_half(waves, *term) for term in zip(sources, picks, operation.sources, strict=False)]
        results.append(
            operation.function(*(-term if sign else term for term, sign in zip(values, signs, strict=False)))
        )
    for index, result in enumerate(results):
        waves.write(out.word(index) if result.itemsize == 4 else replace(out, half=index), result)


def _move_pair(picks: tuple[int, ...], out: Operand, a: Operand, b: Operand, waves: Waves) -> None:
    words = [_half(waves, source, high, uint32).copy() for source, high in zip((a, b), picks, strict=False)]
    for index, word in enumerate(words):
        waves.write(out.word(index), word)


def _mix(instruction: Instruction, waves: Waves) -> None:
    """Here `op_sel_hi` says which sources are float16."""
    (out, *sources), modifiers = instruction.operands, instruction.modifiers
    forms = zip(sources, modifiers.get("op_sel", _NONE), modifiers.get("op_sel_hi", _NONE), strict=True)
    values = [
        _half(waves, term, high, float16) if narrow else waves.read(term, float32) for term, high, narrow in forms
    ]
    result = arithmetic.fused(*(term.astype(float32) for term in values))
    if instruction.name.endswith("f32"):
        waves.write(out, result)
    else:
        waves.write(replace(out, half=int("mixhi" in instruction.name)), result.astype(float16))


def _dot(types: list[Any], out: Operand, a: Operand, b: Operand, addend: Operand, waves: Waves) -> None:
    wide, result = (float64, float32) if types[0] is float16 else (int32, int32)
    left, right = (
        np.ascontiguousarray(waves.read(source))[:, :, None].view(dtype).astype(wide)
        for source, dtype in zip((a, b), types, strict=False)
    )
    waves.write(out, ((left * right).sum(2) + waves.read(addend, result)).astype(result))
