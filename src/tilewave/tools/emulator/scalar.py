"""Scalar instructions. Most also set the condition code, SCC."""

import re

import numpy as np
from numpy import int16, int32, int64, uint16, uint32

from tilewave.tools.emulator import arithmetic
from tilewave.tools.emulator.arithmetic import TYPES, Operation
from tilewave.tools.emulator.syntax import Instruction, Operand
from tilewave.tools.emulator.waves import Action, Waves, action

_TESTS_RESULT = re.compile(r"(and|or|xor|nand|nor|xnor|not|and_not1|or_not1|lshl|lshr|ashr|abs)_[bi]\d+")


def decode(instruction: Instruction) -> Action | None:
    name, operands = instruction.name.removeprefix("s_"), instruction.operands
    if instruction.modifiers:
        return None
    if found := re.fullmatch(r"cmp(k?)_(\w+)_(\w+)", name):
        test = arithmetic.comparison(found[2], found[3])
        short = {"i32": int16, "u32": uint16}.get(found[3]) if found[1] else None
        return test and action(_compare, test._replace(sources=(test.sources[0], short or test.sources[1])), operands)
    if found := re.fullmatch(r"(\w+)_saveexec(_b\d+)", name):
        logic = arithmetic.operation(found[1] + found[2])
        return logic and action(_save_exec, logic, *operands)
    if found := re.fullmatch(r"(add|sub)([cb]?)_([iu]32)", name):
        return action(_add, 1 if found[1] == "add" else -1, bool(found[2]), TYPES[found[3]], *operands)
    if found := re.fullmatch(r"lshl(\d)_add_u32", name):
        return action(_shift_and_add, int(found[1]), *operands)
    if found := re.fullmatch(r"bit(cmp|set)([01])_b32", name):
        return action(_test_bit if found[1] == "cmp" else _set_bit, int(found[2]), *operands)
    if name in ("addk_i32", "mulk_i32"):
        constant = Operand("constant", (operands[1].value + 2**15) % 2**16 - 2**15)
        return decode(Instruction(f"s_{name[:3]}_i32", (operands[0], operands[0], constant), {}))
    if name in ("cselect_b32", "cselect_b64"):
        return action(_select, TYPES[name[-3:]], *operands)
    if name in ("bfe_u32", "bfe_i32", "bfe_u64", "bfe_i64"):
        return action(_extract, TYPES[name[-3:]], *operands)
    operation = arithmetic.operation(name)
    sources = operands[1:] + operands[:1] * name.startswith("fmac_")
    return operation and action(_compute, name, operation, operands[0], sources)


def _compute(name: str, operation: Operation, out: Operand, sources: tuple[Operand, ...], waves: Waves) -> None:
    values = [waves.read(*typed_source) for typed_source in zip(sources, operation.sources, strict=True)]
    result = operation.function(*values)
    if _TESTS_RESULT.fullmatch(name):
        waves.condition = result != 0
    elif name[:5] in ("min_i", "min_u", "max_i", "max_u"):
        waves.condition = (values[0] < values[1]) == name.startswith("min")
    waves.write(out, result)


def _compare(test: Operation, operands: tuple[Operand, ...], waves: Waves) -> None:
    waves.condition = test.function(*map(waves.read, operands, test.sources))


def _save_exec(logic: Operation, out: Operand, source: Operand, waves: Waves) -> None:
    old = waves.read(waves.exec, logic.sources[0]).copy()
    new = logic.function(waves.read(source, logic.sources[0]), old)
    waves.write(out, old)
    waves.write(waves.exec, new)
    waves.condition = new != 0


def _add(sign: int, carries: bool, dtype: type, out: Operand, a: Operand, b: Operand, waves: Waves) -> None:
    total = waves.read(a, dtype) + sign * (waves.read(b, dtype).astype(int64) + (waves.condition if carries else 0))
    waves.write(out, total.astype(dtype))
    waves.condition = total != total.astype(dtype)


def _shift_and_add(shift: int, out: Operand, a: Operand, b: Operand, waves: Waves) -> None:
    total = (waves.read(a).astype(int64) << shift) + waves.read(b)
    waves.write(out, total.astype(uint32))
    waves.condition = total >= 2**32


def _test_bit(value: int, source: Operand, index: Operand, waves: Waves) -> None:
    waves.condition = waves.read(source) >> (waves.read(index) & 31) & 1 == value


def _set_bit(value: int, out: Operand, index: Operand, waves: Waves) -> None:
    bit = 1 << (waves.read(index) & 31)
    waves.write(out, waves.read(out) & ~bit | bit * value)


def _select(dtype: type, out: Operand, a: Operand, b: Operand, waves: Waves) -> None:
    waves.write(out, np.where(waves.condition, waves.read(a, dtype), waves.read(b, dtype)))


def _extract(dtype: type, out: Operand, source: Operand, field: Operand, waves: Waves) -> None:
    """The field's offset is in its low half, and its width in the high."""
    bits, place = 8 * np.dtype(dtype).itemsize, waves.read(field, int32)
    spare = (bits - (place >> 16 & 127)).clip(0).astype(dtype)
    result = waves.read(source, dtype) >> (place % bits).astype(dtype) << spare >> spare
    waves.write(out, result)
    waves.condition = result != 0
