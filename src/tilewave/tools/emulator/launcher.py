"""Starts a kernel as the driver and the chip would: it packs the arguments, and sets each wave's first registers."""

import re
import struct
from collections.abc import Sequence
from functools import partial
from math import prod

import numpy as np
from numpy import ndarray

from tilewave.target import Target
from tilewave.tools.emulator import machine, program
from tilewave.tools.emulator.errors import NotEmulatedError
from tilewave.tools.emulator.memory import Lds, Memory
from tilewave.tools.emulator.syntax import EXEC, NULL, TTMP
from tilewave.tools.emulator.waves import State

Argument = int | float | ndarray  # an array stands for a pointer to its bytes

_LANES_AT_ONCE = 2**12
_UNSET = 0xFFFFFFFF  # a NaN, or an index that is out of range
_TRITONS_OWN = 2  # arguments after the kernel's, for scratch that these kernels do not use
_SLOT = re.compile(r"\.offset:\s+(\d+)\s+\.size:\s+(\d+)\s+\.value_kind:\s+(\w+)")


class Kernel:
    def __init__(self, assembly: str, target: Target, group_waves: int, lds_bytes: int) -> None:
        self._program = program.read(assembly)
        self._settings = _settings(assembly)
        self._first_state = partial(first_state, assembly, target, group_waves, lds_bytes)
        self._slots = [(int(offset), int(size), kind) for offset, size, kind in _SLOT.findall(assembly)]
        self._target = target
        self._group_waves = group_waves
        if any(
            self._settings.get(f"user_sgpr_{name}") for name in ("dispatch_ptr", "queue_ptr", "private_segment_buffer")
        ):
            raise NotEmulatedError("the emulator gives a kernel no pointer but that to its arguments")

    def launch(self, grid: Sequence[int], arguments: Sequence[Argument]) -> None:
        memory, counts = Memory(), (*grid, 1, 1)[:3]
        address = memory.add(self._pack(arguments, counts, memory))
        groups = np.stack(np.unravel_index(np.arange(prod(counts)), counts, order="F"), 1)
        at_once = max(1, _LANES_AT_ONCE // (self._group_waves * self._target.wave_size))
        with np.errstate(all="ignore"):
            for first in range(0, len(groups), at_once):
                machine.execute(self._program, self._first_state(groups[first : first + at_once], memory, address))

    def _pack(self, arguments: Sequence[Argument], counts: Sequence[int], memory: Memory) -> ndarray:
        segment = bytearray(self._settings["kernarg_size"] + 64)  # scalar loads may reach past the last
        hidden = {f"hidden_block_count_{axis}": count for axis, count in zip("xyz", counts, strict=True)}
        hidden |= {"hidden_group_size_x": self._group_waves * self._target.wave_size}
        hidden |= {"hidden_group_size_y": 1, "hidden_group_size_z": 1}
        of_hidden = [hidden.get(kind, 0) for _, _, kind in self._slots if kind.startswith("hidden")]
        for (offset, size, _), value in zip(self._slots, [*arguments, *[0] * _TRITONS_OWN, *of_hidden], strict=True):
            if isinstance(value, float):
                struct.pack_into("<f", segment, offset, value)
            else:
                number = memory.add(value) if isinstance(value, ndarray) else value
                segment[offset : offset + size] = number.to_bytes(size, "little", signed=number < 0)
        return np.frombuffer(segment, np.uint8)


def _settings(assembly: str) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"\.amdhsa_(\w+) (\d+)", assembly)}


def first_state(
    assembly: str, target: Target, group_waves: int, lds_bytes: int, groups: ndarray, memory: Memory, arguments: int
) -> State:
    """For the workgroups with these indices."""
    size, settings = target.wave_size, _settings(assembly)
    ids, within = groups.repeat(group_waves, 0), np.tile(np.arange(group_waves), len(groups))
    vectors = np.full((513, len(ids), size), _UNSET, np.uint32)
    vectors[0] = within[:, None] * size + np.arange(size)
    scalars = np.full((128, len(ids)), _UNSET, np.uint32)
    scalars[1], scalars[0] = divmod(arguments, 2**32)
    scalars[NULL], scalars[EXEC + 1] = 0, _UNSET if size == 64 else 0
    if target.family == "rdna4":
        scalars[TTMP + 7 : TTMP + 10] = ids[:, 1] | ids[:, 2] << 16, within << 25, ids[:, 0]
    else:
        axes = [index for index, axis in enumerate("xyz") if settings[f"system_sgpr_workgroup_id_{axis}"]]
        scalars[settings["user_sgpr_count"] :][: len(axes)] = ids[:, axes].T
    return State(
        target,
        group_waves,
        vectors,
        scalars[:, :, None],
        conditions=np.zeros((len(ids), 1), bool),
        scratch=np.full((len(ids), size, settings["private_segment_fixed_size"]), 255, np.uint8),
        lds=Lds(len(groups), lds_bytes),
        memory=memory,
    )
