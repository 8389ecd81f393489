"""Puts rows of activations into the form that a matmul's inner loops read: float32, or 8-bit codes in pieces."""

from dataclasses import replace
from typing import NamedTuple

import torch

from tilewave.formats.codec import DEALT
from tilewave.kernels.cpu import maths, primitives
from tilewave.kernels.cpu.weights import LANE_VALUES, SPAN
from tilewave.runtime.cpu import ir
from tilewave.runtime.cpu.arrays import ROUNDER, Array, Lanes, array_at, local, unravel, vectors
from tilewave.runtime.cpu.ir import Value
from tilewave.runtime.cpu.tasks import Share, Task, over_rows
from tilewave.runtime.launch import ceil_div
from tilewave.runtime.tensor_spec import TensorSpec

PIECE_REGISTERS = 6  # four of codes, then the scales, then the offsets or each lane's sum of codes
ROUNDED_SPAN_BYTES = SPAN // LANE_VALUES * 4 * PIECE_REGISTERS


class Form(NamedTuple):
    rounds: bool
    is_dealt: bool


class StoredPiece(NamedTuple):
    """Of activations, or of weights that were unpacked. `extra` is their int32 sums, or their offsets."""

    codes: list[Value]
    scales: Value
    extra: Value | None

    @classmethod
    def load(cls, address: Value) -> "StoredPiece":
        width = ir.isa().lanes
        codes = [(address + 4 * width * part).load("i8", 4 * width) for part in range(4)]
        return cls(codes, *((address + 4 * width * part).load("float", width) for part in (4, 5)))

    def store(self, address: Value) -> None:
        for part, register in enumerate([*self.codes, self.scales, self.extra]):
            if register is not None:
                (address + 4 * ir.isa().lanes * part).store(register)


def piece_bytes() -> int:
    return 4 * ir.isa().lanes * PIECE_REGISTERS


def plan(x: TensorSpec, norm: TensorSpec | None, epsilon: float, form: Form) -> tuple[Task, TensorSpec]:
    """The task, and its result: a row of bytes for each of x's, in whole spans that end in zeros."""
    rows, inputs = x.shape[0] * (x.shape[1] if x.ndim == 3 else 1), x.shape[-1]
    size = ceil_div(inputs, SPAN) * (ROUNDED_SPAN_BYTES if form.rounds else 4 * SPAN)
    size += 64 * (size % 1024 == 0)  # or else the rows would share a few sets of the cache
    out = TensorSpec.new(f"x as {form}", (rows, size), torch.uint8)
    task = over_rows(activations, rows, inputs, x, norm, epsilon, form, out)
    return replace(task, detail="8-bit" if form.rounds else "float32"), out


def activations(
    item: Value, share: Share, x: Array, norm: Array | None, epsilon: Value, form: Form, out: Array
) -> None:
    inputs, floats = x.shape[-1], local(SPAN)
    for index in share.of(item):
        row = x[unravel(index, x.shape[:-1])]
        factor = maths.inverse_rms(row, inputs, epsilon) if norm else None
        for start in ir.each(0, inputs, SPAN):
            span = floats if form.rounds else array_at(out.at(index, 4 * start), SPAN)
            count = ir.minimum(inputs - start, SPAN)
            with ir.when(count < SPAN):
                for lanes in vectors(SPAN):
                    span[lanes] = 0.0
            for lanes in vectors(count):
                span[lanes] = row[lanes + start] * factor * norm[lanes + start] if norm else row[lanes + start]
            if form.is_dealt:
                for lanes in vectors(SPAN, len(DEALT)):
                    span[lanes] = span[lanes][DEALT]
            if form.rounds:
                size = ir.isa().lanes * LANE_VALUES
                for first in ir.each(0, count, size):
                    _rounded(span, first).store(out.at(index, (start + first) // size * piece_bytes()))


def _rounded(floats: Array, first: Value) -> StoredPiece:
    """Each 32 values share a scale, as in q8_0. Sizes are compared as integers, so that a NaN wins and spreads."""
    width = ir.isa().lanes
    groups = [floats[Lanes(first + 32 * group, 32)] for group in range(width // 2)]
    sizes = []
    for group in groups:
        size = group.view("i32") & 0x7FFFFFFF
        while size.lanes > width:
            size = ir.maximum(size[: size.lanes // 2], size[size.lanes // 2 :])
        sizes.append(size)
    scales = ir.maximum(1e-36, maths.across_each(sizes, ir.maximum).view("float") / 127)
    inverses = 1.0 / scales
    codes = [ir.fma(group, inverses[index], ROUNDER).view("i32").to("i8") for index, group in enumerate(groups)]
    words = ir.concatenate(codes).view("i32")
    registers = [words[part::4].view("i8") for part in range(4)]
    sums = primitives.dot([ir.constant(1, "i8", 4 * width)] * 4, registers, 1)
    scales = scales[[lane // 2 for lane in range(width)]]
    return StoredPiece(registers, scales, sums.view("float"))
