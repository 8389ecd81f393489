"""Reads one instruction of AMD assembly. Each operation gets one name, however the generations of chips spell it."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

from tilewave.tools.emulator.errors import NotEmulatedError

ACCUMULATORS = 256  # the number of a0 among the vector registers
VCC, TTMP, NULL, M0, EXEC = 106, 108, 124, 125, 126

_NAMED = {"vcc": (VCC, 2), "vcc_lo": (VCC, 1), "vcc_hi": (VCC + 1, 1), "null": (NULL, 1), "m0": (M0, 1)}
_NAMED |= {"exec": (EXEC, 2), "exec_lo": (EXEC, 1), "exec_hi": (EXEC + 1, 1)}
_FILES: dict[str, Any] = {"v": ("v", 0), "a": ("v", ACCUMULATORS), "s": ("s", 0), "ttmp": ("s", TTMP)}
_PARTS = {"": "b", "u": "u", "s": "i", "byte": "8", "short": "16"}
_SPELLINGS: tuple[tuple[str, Any], ...] = (
    (r"_(e32|e64|dpp|sdwa|nc|num)(?=_|$)", ""),
    (r"^v_dual_", "v_"),
    (r"^v_accvgpr_(read|write|mov)", "v_mov"),
    (r"^(?:v_addc_co|v_add_co_ci)", "v_addc"),
    (r"^v_(?:subb(rev)?_co|sub(rev)?_co_ci)", r"v_subb\1\2"),
    (r"^s_add_co_ci", "s_addc"),
    (r"^s_sub_co_ci", "s_subb"),
    (r"^(s_add|s_addk|s_sub|v_mad)_co", r"\1"),
    (r"(and|or)n2", r"\1_not1"),
    (r"^(v_ffbh_u32|s_flbit_i32_b32)", lambda found: f"{found[0][0]}_clz_i32_u32"),
    (r"^(v_ffbh_i32|s_flbit_i32)$", lambda found: f"{found[0][0]}_cls_i32"),
    (r"^ds_read", "ds_load"),
    (r"^ds_write", "ds_store"),
    (r"^(ds_\w+?)2st64", r"\1_2addr_stride64"),
    (r"^(ds_load|ds_store)2", r"\1_2addr"),
    (r"dword(?:x(\d+))?", lambda found: f"b{32 * int(found[1] or 1)}"),
    (r"(load|store)_([us]?)(byte|short)", lambda found: f"{found[1]}_{_PARTS[found[2]]}{_PARTS[found[3]]}"),
    (r"(d16(?:_hi)?)_([biu]\d+)", r"\2_\1"),
)
_CACHE_HINTS = {"glc", "slc", "dlc", "nt", "sc0", "sc1", "th", "scope"}
_MODIFIER = re.compile(r" (\w+):(\[.*?\]|\w+\(.*?\)|\S+)|(?<!,) ([a-z]\w*)(?![\w:])")


@dataclass(frozen=True)
class Operand:
    kind: Literal["v", "s", "constant", "off"]
    value: Any = 0  # a register's number, or the constant
    count: int = 1  # of registers
    half: int | None = None  # 0 for the low 16 bits, and 1 for the high
    negated: bool = False
    absolute: bool = False
    extends_sign: bool = False

    @property
    def bits(self) -> int:
        """A bit for each half of a register that it names."""
        if self.kind not in "vs" or (self.kind, self.value) == ("s", NULL):
            return 0
        halves = 4**self.count - 1 if self.half is None else 1 << self.half
        return halves << 2 * int(self.value + 128 * (self.kind == "v"))

    def word(self, index: int) -> "Operand":
        return replace(self, value=self.value + index, count=1)


@dataclass(frozen=True)
class Instruction:
    name: str
    operands: tuple[Operand, ...]  # the destination first
    modifiers: dict[str, Any]


@lru_cache(maxsize=4096)
def canonical(mnemonic: str) -> str:
    for pattern, replacement in _SPELLINGS:
        mnemonic = re.sub(pattern, replacement, mnemonic)
    return mnemonic


def parse(text: str) -> Instruction:
    mnemonic, _, rest = text.partition(" ")
    modifiers = {key or flag: _modifier(value) for key, value, flag in _MODIFIER.findall(rest)}
    operands = tuple(_operand(word.strip()) for word in _MODIFIER.sub("", rest).split(",") if word)
    return Instruction(canonical(mnemonic), operands, {k: v for k, v in modifiers.items() if k not in _CACHE_HINTS})


def _modifier(text: str) -> Any:
    if text.startswith("["):
        return tuple(map(int, text[1:-1].split(",")))
    return int(text, 0) if re.match(r"-?\d", text) else text or True


def _operand(text: str) -> Operand:
    if found := re.fullmatch(r"neg\((.*)\)|-([a-z|].*)", text):
        return replace(_operand(found[1] or found[2]), negated=True)
    if found := re.fullmatch(r"\|(.*)\|", text):
        return replace(_operand(found[1]), absolute=True)
    if found := re.fullmatch(r"sext\((.*)\)", text):
        return replace(_operand(found[1]), extends_sign=True)
    if found := re.fullmatch(r"(v|a|s|ttmp)\[?(\d+)(?::(\d+)\])?(?:\.([lh]))?", text):
        (kind, first), number = _FILES[found[1]], int(found[2])
        return Operand(kind, first + number, int(found[3] or number) - number + 1, {"l": 0, "h": 1}.get(found[4]))
    if text in _NAMED:
        return Operand("s", *_NAMED[text])
    if re.fullmatch(r"-?(0x[0-9a-f]+|\d+(\.\d+)?)", text):
        return Operand("constant", float(text) if "." in text else int(text, 0))
    if text == "off":
        return Operand("off")
    raise NotEmulatedError(f"the operand {text}")
