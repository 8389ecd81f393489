"""The ways in which a lane reads another lane's value."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray, uint32, uint64

from tilewave.tools.emulator.errors import NotEmulatedError
from tilewave.tools.emulator.syntax import Instruction, Operand
from tilewave.tools.emulator.waves import Action, Waves, action


def _in_row(place: Callable[[ndarray, Any], ndarray]) -> Callable[[ndarray, Any], ndarray]:
    def source(lane: ndarray, setting: Any) -> ndarray:
        in_row = place(lane % 16, setting)
        return np.where((in_row >= 0) & (in_row < 16), lane // 16 * 16 + in_row, -1)

    return source


# DPP: the lane that each lane reads, or -1 if there is none.
_DPP_SOURCES: dict[str, Callable[[ndarray, Any], ndarray]] = {
    "quad_perm": lambda lane, order: lane // 4 * 4 + np.array(order)[lane % 4],
    "row_shl": _in_row(lambda lane, count: lane + count),
    "row_shr": _in_row(lambda lane, count: lane - count),
    "row_ror": _in_row(lambda lane, count: (lane - count) % 16),
    "row_xmask": _in_row(lambda lane, mask: lane ^ mask),
    "row_share": _in_row(lambda lane, source: lane * 0 + source),
    "row_mirror": lambda lane, _: lane ^ 15,
    "row_half_mirror": lambda lane, _: lane ^ 7,
    "row_bcast": lambda lane, last: lane // 16 * 16 - 1 if last == 15 else np.where(lane >= 32, 31, -1),
}
DPP_MODIFIERS = {*_DPP_SOURCES, "row_mask", "bank_mask", "bound_ctrl", "fi"}


def moved(waves: Waves, values: ndarray, modifiers: Mapping[str, Any]) -> tuple[ndarray, ndarray]:
    """DPP: the first source as each lane sees it, and the lanes that write a result."""
    lanes, (kind,) = waves.lanes, modifiers.keys() & _DPP_SOURCES.keys()
    sources = _DPP_SOURCES[kind](lanes, modifiers[kind])
    exists = (sources >= 0) & (waves.active[:, sources] | bool(modifiers.get("fi")))
    chosen = modifiers["row_mask"] >> lanes // 16 & modifiers["bank_mask"] >> lanes % 16 // 4 & 1 != 0
    writes = waves.active & chosen & (exists | bool(modifiers.get("bound_ctrl")))
    return np.where(exists, values[:, sources], values.dtype.type(0)), writes


def decode(instruction: Instruction) -> Action | None:
    name, operands, modifiers = instruction.name, instruction.operands, instruction.modifiers
    if name in ("v_permlane16_b32", "v_permlanex16_b32") and modifiers.keys() <= {"op_sel"}:
        return action(_permute_rows, 16 * ("x" in name), modifiers.get("op_sel", (0, 0)), *operands)
    if name in ("ds_bpermute_b32", "ds_swizzle_b32") and modifiers.keys() <= {"offset"}:
        return action(_fetch if "bpermute" in name else _swizzle, modifiers.get("offset", 0), *operands)
    function = _PLAIN.get(name)
    return action(function, *operands) if function and not modifiers else None


def _of_lanes(waves: Waves, source: Operand, lanes: ndarray) -> ndarray:
    return np.broadcast_to(waves.read(source), waves.shape)[np.arange(waves.shape[0])[:, None], lanes % waves.size]


def _read_first(out: Operand, source: Operand, waves: Waves) -> None:
    waves.write(out, _of_lanes(waves, source, waves.active.argmax(1)[:, None]))


def _read_lane(out: Operand, source: Operand, lane: Operand, waves: Waves) -> None:
    waves.write(out, _of_lanes(waves, source, waves.read(lane)))


def _write_lane(out: Operand, source: Operand, lane: Operand, waves: Waves) -> None:
    waves.write(out, waves.read(source), waves.lanes == waves.read(lane) % waves.size)


def _count_before(first_lane: int, out: Operand, mask: Operand, addend: Operand, waves: Waves) -> None:
    bits = waves.read(mask)[:, :, None] >> np.arange(32) & 1
    earlier = first_lane + np.arange(32) < waves.lanes[:, None]
    waves.write(out, (bits * earlier).sum(2).astype(uint32) + waves.read(addend))


def _permute_rows(
    across: int, options: tuple[int, int], out: Operand, source: Operand, low: Operand, high: Operand, waves: Waves
) -> None:
    reads_inactive, writes_zero = options
    selectors = waves.read(high).astype(uint64) << 32 | waves.read(low)
    lanes = (selectors >> (waves.lanes % 16 * 4).astype(uint64) & 15).astype(int) + (waves.lanes & ~15 ^ across)
    exists = np.take_along_axis(waves.active, np.broadcast_to(lanes, waves.shape), 1) | bool(reads_inactive)
    waves.write(out, _of_lanes(waves, source, lanes) * exists, waves.active & (exists | bool(writes_zero)))


def _through_lds(waves: Waves, out: Operand, source: Operand, lanes: ndarray) -> None:
    """It uses the LDS's wiring and its counter, and none of its memory. An inactive lane gives 0."""
    values = waves.read(source) * waves.active
    waves.write(out, np.take_along_axis(values, np.broadcast_to(lanes, waves.shape), 1))
    waves.issue("lds", out.bits)


def _fetch(offset: int, out: Operand, address: Operand, source: Operand, waves: Waves) -> None:
    _through_lds(waves, out, source, (waves.read(address) + offset) // 4 % waves.size)


def _swizzle(pattern: str, out: Operand, source: Operand, waves: Waves) -> None:
    if not (found := re.fullmatch(r"swizzle\(SWAP,(\d+)\)", str(pattern))):
        raise NotEmulatedError("this pattern")
    _through_lds(waves, out, source, waves.lanes ^ int(found[1]))


def _swap(a: Operand, b: Operand, waves: Waves) -> None:
    dtype = uint32 if a.half is None else np.uint16
    first = waves.read(a, dtype).copy()
    waves.write(a, waves.read(b, dtype))
    waves.write(b, first)


_PLAIN: dict[str, Callable[..., None]] = {
    "v_readfirstlane_b32": _read_first,
    "v_readlane_b32": _read_lane,
    "v_writelane_b32": _write_lane,
    "v_mbcnt_lo_u32_b32": partial(_count_before, 0),
    "v_mbcnt_hi_u32_b32": partial(_count_before, 32),
    "v_swap_b32": _swap,
    "v_swap_b16": _swap,
}
