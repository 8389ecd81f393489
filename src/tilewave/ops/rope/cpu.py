"""The `cpu` back end of the rotary embedding."""

from math import prod
from typing import Any, NamedTuple

from tilewave.kernels.cpu import maths
from tilewave.ops.rope.problem import MAX_CHANNELS, Rotate, Rotation
from tilewave.runtime.cpu import ir
from tilewave.runtime.cpu.arrays import Array, Lanes, local, unravel, vectors
from tilewave.runtime.cpu.ir import Value, Variable, each, fma, where
from tilewave.runtime.cpu.tasks import CpuPlan, Share, over_rows


class Frequencies(NamedTuple):
    """A `Rotation` as a task's argument."""

    positions: Any
    table: Any
    pairs: Any
    neighbours: bool
    has_axes: bool
    gain: Any
    sine_gain: Any

    @classmethod
    def of(cls, rotation: Rotation) -> "Frequencies":
        positions, gain = rotation.positions, float(rotation.gain)
        kind = rotation.neighbours, positions.shape[0] > 1
        return cls(positions, rotation.table, rotation.pairs, *kind, gain, -gain if rotation.inverse else gain)


class Angles:
    """Those of one token, which all its heads share."""

    def __init__(self, frequencies: Frequencies, token: tuple[Value, ...]) -> None:
        positions, table = frequencies.positions, frequencies.table
        table = table[token[-1]] if len(table.shape) == 3 else table
        self._pairs, self._neighbours = frequencies.pairs, frequencies.neighbours
        self._cos, self._sin = local(MAX_CHANNELS // 2), local(MAX_CHANNELS // 2)
        for lanes in vectors(self._pairs):
            position = Variable(positions[(0, *token)].spread(lanes.width))
            if frequencies.has_axes:
                axes = table[1, lanes].to("i32") % positions.shape[0].to("i32")
                for axis in each(1, positions.shape[0]):
                    position.value = where(axes.equals(axis.to("i32")), positions[(axis, *token)], position.value)
            cos, sin = maths.cos_sin((position.value * table[0, lanes] >> 32).to("i32"))
            self._cos[lanes], self._sin[lanes] = cos * frequencies.gain, sin * frequencies.sine_gain

    def rotate(self, head: Array) -> None:
        """In place."""
        for lanes in vectors(self._pairs):
            cos, sin, width = self._cos[lanes], self._sin[lanes], lanes.width
            if self._neighbours:
                both = Lanes(2 * lanes.start, 2 * width, None if lanes.count is None else 2 * lanes.count)
                a, b = head[both][0::2], head[both][1::2]
                order = [lane + half * width for lane in range(width) for half in (0, 1)]
                head[both] = ir.shuffle(fma(-b, sin, a * cos), fma(b, cos, a * sin), order)
            else:
                a, b = head[lanes], head[lanes + self._pairs]
                head[lanes], head[lanes + self._pairs] = fma(-b, sin, a * cos), fma(b, cos, a * sin)


def copy(source: Array, target: Array, size: Value) -> None:
    for lanes in vectors(size):
        target[lanes] = source[lanes]


def plan(problem: Rotate) -> CpuPlan:
    shape = problem.x.shape
    arguments = problem.x, Frequencies.of(problem.rotation), problem.out
    return CpuPlan([over_rows(rope, prod(shape[:-2]), prod(shape[-2:]), *arguments)])


def rope(item: Value, share: Share, x: Array, frequencies: Frequencies, out: Array) -> None:
    (heads, size), values = x.shape[-2:], local(MAX_CHANNELS)
    for index in share.of(item):
        token = unravel(index, x.shape[:-2])
        angles = Angles(frequencies, token)
        for head in each(0, heads):
            copy(x[token][head], values, size)
            angles.rotate(values)
            copy(values, out[token][head], size)
