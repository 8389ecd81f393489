"""Turns a kernel's assembly into runs of steps that end where control may go elsewhere."""

import re
from dataclasses import dataclass, field, replace
from functools import lru_cache, reduce
from operator import or_
from typing import NamedTuple

from tilewave.tools.emulator import accesses, lanes, listing, matrix, packed, scalar, vector
from tilewave.tools.emulator.errors import NotEmulatedError
from tilewave.tools.emulator.syntax import Instruction, Operand, parse
from tilewave.tools.emulator.waits import Counter
from tilewave.tools.emulator.waves import Action, Waves, action

# These pace the chip or keep its caches coherent, and the emulator has neither time nor caches.
_NO_EFFECT = re.compile(
    r"(s_(nop|clause|delay_alu|setprio|set_inst_prefetch_distance|waitcnt_depctr|waitcnt_vscnt|wait_alu|wait_storecnt"
    r"|barrier_signal|sendmsg sendmsg\(MSG_DEALLOC_VGPRS)|v_nop|buffer_gl[01]_inv|global_inv|global_wb)\b"
)
_CONTROL = re.compile(r"s_(?:c?(branch\w*) \.L(\w+)|(barrier|endpgm)(?:_wait -1)?)")
_COUNTERS: dict[str, tuple[Counter, ...]] = {"vmcnt": ("memory",), "lgkmcnt": ("lds", "scalar"), "expcnt": ()}
_COUNTERS |= {"loadcnt": ("memory",), "dscnt": ("lds",), "kmcnt": ("scalar",), "storecnt": ()}
_SPARE = Operand("v", 512)  # a register that no chip has


class Decoded(NamedTuple):
    text: str
    run: Action
    uses: int = 0  # the `Operand.bits` that no load may still be writing
    loads: int = 0  # and those that only an earlier load on the same counter may be
    counter: Counter | None = None


@dataclass
class Run:
    steps: list[Decoded] = field(default_factory=list)
    ending: str = ""  # such as "branch_scc1" or "barrier"; nothing if the next run follows
    label: str = ""  # that it branches to


class Program(NamedTuple):
    runs: list[Run]
    labels: dict[str, int]


def read(assembly: str) -> Program:
    """An instruction that is not known is refused here, whether or not it would run."""
    runs, labels = [Run()], {}
    for block in listing.blocks(assembly):
        if block.label:
            runs += [Run()] if runs[-1].steps else []
            labels[block.label] = len(runs) - 1
        for text in block.instructions:
            if control := _CONTROL.fullmatch(text):
                runs[-1].ending, runs[-1].label = control[1] or control[3], control[2]
                runs.append(Run())
            elif not _NO_EFFECT.match(text):
                runs[-1].steps.append(decoded(text))
    return Program(runs, labels)


@lru_cache(maxsize=2**16)
def decoded(text: str) -> Decoded:
    try:
        if text.startswith("s_wait"):
            return Decoded(text, action(_wait, _allowances(text)))
        instructions = [parse(half) for half in text.split(" :: ")]
        if access := accesses.describe(instructions[0]):
            uses, loads = (access.address, access.data) if access.loads else (access.address + access.data, ())
            in_order = None if access.counter == "scalar" else access.counter
            return Decoded(text, accesses.decode(access), _bits(uses), _bits(loads), in_order)
        run = _decode_dual(*instructions) if len(instructions) == 2 else _decode(instructions[0])
        operands = tuple(operand for instruction in instructions for operand in instruction.operands)
        if text.startswith("ds_"):
            return Decoded(text, run, _bits(operands[1:]), _bits(operands[:1]), "lds")
        return Decoded(text, run, _bits(operands))
    except NotEmulatedError:
        raise NotEmulatedError(f"the emulator does not know `{text}`") from None


def _bits(operands: tuple[Operand, ...]) -> int:
    return reduce(or_, (operand.bits for operand in operands), 0)


def _decode(instruction: Instruction) -> Action:
    units = {"s": [scalar], "v": [matrix, packed, lanes, vector], "ds": [lanes]}.get(instruction.name.split("_")[0], [])
    for unit in units:
        if run := unit.decode(instruction):
            return run
    raise NotEmulatedError


def _decode_dual(first: Instruction, second: Instruction) -> Action:
    """Both read their sources before either writes, so the first one's result waits in a spare register."""
    out, *sources = first.operands
    runs = [_decode(first), _decode(second)]
    if out.bits & _bits(second.operands):
        aside = replace(first, operands=(_SPARE, *sources))
        moves = [_decode(Instruction("v_mov_b32", pair, {})) for pair in ((_SPARE, out), (out, _SPARE))]
        runs = [moves[0], _decode(aside), runs[1], moves[1]]

    def run(waves: Waves) -> None:
        for part in runs:
            part(waves)

    return run


def _allowances(text: str) -> list[tuple[Counter, int]]:
    counts = [(name, int(count)) for name, count in re.findall(r"(\w+)\((\d+)\)", text)]
    if found := re.fullmatch(r"s_wait_(\w+) (\w+)", text):  # RDNA4 names them, and gives each a byte
        counts = [(name, int(found[2], 0) >> 8 * n & 63) for n, name in enumerate(found[1].split("_")[::-1])]
    if not counts or any(name not in _COUNTERS for name, _ in counts):
        raise NotEmulatedError
    return [(counter, count) for name, count in counts for counter in _COUNTERS[name]]


def _wait(allowances: list[tuple[Counter, int]], waves: Waves) -> None:
    for counter, allowed in allowances:
        waves.wait(counter, allowed)
