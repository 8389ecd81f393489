"""The registers of waves that stand at one instruction, and so run together.

A value is an array of [waves, lanes], or of [waves, 1] in a scalar register, or of [1, 1] for a constant.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from numpy import ndarray

from tilewave.target import Target
from tilewave.tools.emulator.memory import Lds, Memory
from tilewave.tools.emulator.syntax import EXEC, NULL, VCC, Operand
from tilewave.tools.emulator.waits import Counter, Waits

UNSIGNED: dict[int, Any] = {2: np.uint16, 4: np.uint32, 8: np.uint64}


@dataclass(frozen=True)
class State:
    """Of all the waves of some workgroups."""

    target: Target
    group_waves: int
    vectors: ndarray  # [register, wave, lane]
    scalars: ndarray  # [register, wave, 1]
    conditions: ndarray  # [wave, 1]: SCC
    scratch: ndarray  # [wave, lane, byte]
    lds: Lds
    memory: Memory


class Waves:
    def __init__(self, state: State, numbers: ndarray, waits: Waits) -> None:
        self.state = state
        self.numbers = numbers
        self.waits = waits
        self.pending = waits.pending()
        self.size = state.target.wave_size
        self.shape = len(numbers), self.size
        self.lanes = np.arange(self.size)
        self.exec, self.vcc = (Operand("s", number, self.size // 32) for number in (EXEC, VCC))
        in_a_run = numbers[-1] - numbers[0] == len(numbers) - 1
        self._own: Any = slice(numbers[0], numbers[-1] + 1) if in_a_run else numbers
        self._read_exec()

    @property
    def condition(self) -> ndarray:
        return self.state.conditions[self._own]

    @condition.setter
    def condition(self, value: ndarray) -> None:
        self.state.conditions[self._own] = value

    def read(self, operand: Operand, dtype: Any = np.uint32) -> ndarray:
        """It may be a view of the register."""
        size = np.dtype(dtype).itemsize
        if operand.kind == "constant":
            bits = _constant(operand.value, size)
        else:
            file = self._file(operand)
            bits = file[operand.value, self._own]
            if size == 2:
                bits = (bits >> 16 if operand.half else bits).astype(np.uint16)
            elif size == 8:
                bits = bits | file[operand.value + (operand.count > 1), self._own].astype(np.uint64) << 32
        return signed_as(operand, bits).view(dtype)

    def write(self, operand: Operand, values: ndarray, lanes: ndarray | None = None) -> None:
        """A vector register changes in the active lanes, unless others are given. 16 bits keep its other half."""
        if (operand.kind, operand.value) == ("s", NULL):
            return
        file, bits = self._file(operand), values.view(UNSIGNED[values.itemsize])
        if bits.itemsize == 2:
            shift = 16 * (operand.half or 0)
            kept = file[operand.value, self._own] & (0xFFFF0000 >> shift) if operand.kind == "v" else 0
            bits = bits.astype(np.uint32) << shift | kept
        if lanes is None and operand.kind == "v" and not self.all_active:
            lanes = self.active
        words = (bits.astype(np.uint32), (bits >> 32).astype(np.uint32)) if bits.itemsize == 8 else (bits,)
        for number, word in enumerate(words, operand.value):
            file[number, self._own] = word if lanes is None else np.where(lanes, word, file[number, self._own])
        if operand.kind == "s" and operand.value >= EXEC:
            self._read_exec()

    def read_words(self, operand: Operand) -> ndarray:
        """[waves, lanes, registers]"""
        return np.ascontiguousarray(self._file(operand)[operand.value :][: operand.count, self._own].transpose(1, 2, 0))

    def write_words(self, operand: Operand, words: ndarray) -> None:
        for index in range(operand.count):
            self.write(Operand(operand.kind, operand.value + index), words[:, :, index])

    def read_mask(self, operand: Operand) -> ndarray:
        """A scalar's bits, one for each lane."""
        bits = np.ascontiguousarray(self.read(operand, UNSIGNED[self.size // 8]))
        return np.unpackbits(bits.view(np.uint8), axis=1, bitorder="little").view(bool)

    def write_mask(self, operand: Operand, flags: ndarray) -> None:
        """Inactive lanes give 0."""
        self.write(operand, np.packbits(flags & self.active, axis=1, bitorder="little").view(UNSIGNED[self.size // 8]))

    def issue(self, counter: Counter, bits: int) -> None:
        self.waits = self.waits.issued(counter, bits)
        self.pending |= bits

    def wait(self, counter: Counter, allowed: int) -> None:
        self.waits = self.waits.waited(counter, allowed)
        self.pending = self.waits.pending()

    def _file(self, operand: Operand) -> ndarray:
        return self.state.vectors if operand.kind == "v" else self.state.scalars

    def _read_exec(self) -> None:
        self.active = self.read_mask(self.exec)
        self.all_active = bool(self.active.all())


Action = Callable[[Waves], None]


def action(function: Callable[..., None], *decoded: Any) -> Action:
    """`function` takes what was decoded of an instruction, and then the waves."""
    return partial(function, *decoded)


def signed_as(operand: Operand, bits: ndarray) -> ndarray:
    """Apply the operand's `|x|` and `-x` to the bits of floats."""
    if operand.absolute:
        bits = bits << 1 >> 1
    return bits ^ (1 << 8 * bits.itemsize - 1) if operand.negated else bits


def _constant(value: float, size: int) -> ndarray:
    return _float_bits(value, size) if isinstance(value, float) else _integer_bits(value, size)


@cache
def _float_bits(value: float, size: int) -> ndarray:
    return np.full((1, 1), value, f"f{size}").view(UNSIGNED[size])


@cache
def _integer_bits(value: int, size: int) -> ndarray:
    return np.full((1, 1), value % 256**size, UNSIGNED[size])
