"""Loads and stores: scalar, global, through a buffer descriptor, of scratch, and of LDS."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy import int32, int64, ndarray, uint8, uint32, uint64

from tilewave.tools.emulator.errors import KernelFault, NotEmulatedError
from tilewave.tools.emulator.memory import runs
from tilewave.tools.emulator.syntax import Instruction, Operand
from tilewave.tools.emulator.waits import TOUCHES_LDS, Counter
from tilewave.tools.emulator.waves import Action, Waves, action

_NAME = re.compile(r"(s|global|buffer|scratch|ds)_(load|store)(_2addr)?(_stride64)?_([biu])(\d+)(_d16)?(_hi)?")
_RAW_BUFFERS = (0x27000, 0x31027000)  # a descriptor's last word on CDNA and on RDNA


class Access(NamedTuple):
    space: str
    loads: bool
    size: int  # bytes
    signed: bool
    data: tuple[Operand, ...]  # one for each offset
    offsets: tuple[int, ...]
    address: tuple[Operand, ...]

    @property
    def counter(self) -> Counter:
        return "scalar" if self.space == "s" else "lds" if self.space == "ds" else "memory"


def describe(instruction: Instruction) -> Access | None:
    found, modifiers = _NAME.fullmatch(instruction.name), instruction.modifiers
    if not found or not modifiers.keys() <= {"offset", "offset0", "offset1", "offen"}:
        return None
    space, direction, twice, strided, kind, bits, in_half, high = found.groups()
    loads, size, (first, *rest) = direction == "load", int(bits) // 8, instruction.operands
    offsets = [modifiers.get("offset", 0)]
    if twice:
        offsets = [modifiers.get(key, 0) * size * (64 if strided else 1) for key in ("offset0", "offset1")]
    if loads or space == "buffer":
        words = first.count // len(offsets)
        data, address = [replace(first.word(words * n), count=words) for n in range(len(offsets))], rest
    else:
        data, address = rest[: len(offsets)], [first, *rest[len(offsets) :]]
    if in_half:
        data = [replace(data[0], half=int(bool(high)))]
    return Access(space, loads, size, kind == "i", tuple(data), tuple(offsets), tuple(address))


def decode(access: Access) -> Action:
    return action(
        {"s": _load_scalars, "ds": _access_lds, "scratch": _access_scratch}.get(access.space, _access), access
    )


def _value(waves: Waves, operand: Operand) -> ndarray:
    if operand.kind == "off":
        return np.zeros((1, 1), uint64)
    return waves.read(operand, uint64 if operand.count == 2 else uint32).astype(uint64)


def _sum(access: Access, waves: Waves) -> ndarray:
    return sum((_value(waves, term) for term in access.address), np.full((1, 1), access.offsets[0] % 2**64, uint64))


def _bytes_of(waves: Waves, source: Operand, size: int, lanes: ndarray) -> ndarray:
    return waves.read_words(source)[lanes].view(uint8)[:, 2 * (source.half or 0) :][:, :size]


def _deliver(waves: Waves, access: Access, out: Operand, lanes: ndarray, data: ndarray) -> None:
    """Active lanes that are not among `lanes` get zeros."""
    whole = np.zeros((*lanes.shape, access.size), uint8)
    whole[lanes] = data
    if access.size >= 4:
        waves.write_words(out, whole.view(uint32))
    else:
        values = whole.view(f"{'i' if access.signed else 'u'}{access.size}")[:, :, 0]
        waves.write(out, values.astype(int32 if out.half is None else np.int16))


def _load_scalars(access: Access, waves: Waves) -> None:
    (out,), everyone = access.data, np.ones((waves.shape[0], 1), bool)
    addresses = _sum(access, waves)[:, 0] // min(access.size, 4) * min(access.size, 4)
    _deliver(waves, access, out, everyone, waves.state.memory.load(addresses, access.size))
    waves.issue("scalar", out.bits)


def _in_buffer(access: Access, waves: Waves) -> tuple[ndarray, ndarray]:
    """The addresses, and the lanes that are in range. Triton masks a lane by putting it out of range."""
    offset, descriptor, scalar_offset = access.address
    low, high, records, flags = (waves.read(descriptor.word(index)).astype(uint64) for index in range(4))
    if not np.isin(flags, _RAW_BUFFERS).all() or (waves.size == 32 and (high >> 16).any()):
        raise NotEmulatedError("this kind of buffer descriptor")
    offsets = _value(waves, offset) + _value(waves, scalar_offset) + access.offsets[0]
    if (waves.active & (offsets >= 2**32)).any():
        raise KernelFault("an offset in a buffer passes 32 bits")
    return ((high & 0xFFFF) << 32 | low) + offsets, waves.active & (offsets + access.size <= records)


def _access(access: Access, waves: Waves) -> None:
    addresses, lanes = _in_buffer(access, waves) if access.space == "buffer" else (_sum(access, waves), waves.active)
    (data,), chosen = access.data, np.broadcast_to(addresses, waves.shape)[lanes]
    if access.loads:
        _deliver(waves, access, data, lanes, waves.state.memory.load(chosen, access.size))
    else:
        waves.state.memory.store(chosen, _bytes_of(waves, data, access.size, lanes))
    _count(access, waves)


def _access_scratch(access: Access, waves: Waves) -> None:
    (data,), scratch, lanes = access.data, waves.state.scratch, waves.active
    offsets = np.broadcast_to(_sum(access, waves), waves.shape).astype(int64)
    if (lanes & (offsets + access.size > scratch.shape[2])).any():
        raise KernelFault("an access outside the lane's scratch")
    places = (offsets + (waves.numbers[:, None] * waves.size + waves.lanes) * scratch.shape[2])[lanes]
    contents = runs(scratch.reshape(-1), access.size)
    if access.loads:
        _deliver(waves, access, data, lanes, contents[places])
    else:
        contents[places] = _bytes_of(waves, data, access.size, lanes)
    _count(access, waves)


def _count(access: Access, waves: Waves) -> None:
    if access.loads or waves.size == 64:  # RDNA counts stores apart
        waves.issue("memory", access.data[0].bits if access.loads else 0)


def _access_lds(access: Access, waves: Waves) -> None:
    lanes, lds = waves.active, waves.state.lds
    groups, in_group = np.divmod(np.broadcast_to(waves.numbers[:, None], waves.shape)[lanes], waves.state.group_waves)
    starts = waves.read(access.address[0])[lanes]
    for data, offset in zip(access.data, access.offsets, strict=True):
        place = starts + offset, groups, in_group.astype(uint8)
        if access.loads:
            _deliver(waves, access, data, lanes, lds.load(*place, access.size))
        else:
            lds.store(*place, _bytes_of(waves, data, access.size, lanes))
    waves.issue("lds", TOUCHES_LDS | sum(data.bits for data in access.data) * access.loads)
