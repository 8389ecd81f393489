"""The `triton` back end of the rotary embedding, and the device functions that the cache writer shares."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from tilewave.ops.rope.problem import Rotate, Rotation
from tilewave.runtime.blocks import stored
from tilewave.runtime.buffer import Buffer
from tilewave.runtime.device import (
    Rows,
    decode,
    entries,
    follow_previous_kernel,
    load_rows,
    row_start,
    rows,
    store_rows,
    unravel,
)
from tilewave.runtime.launch import Launch, Plan, ceil_div, options, power_of_two
from tilewave.target import Target

RADIANS_PER_UNIT = tl.constexpr(2 * math.pi / 2**32)
WARPS = 2


class Turning(NamedTuple):
    positions: Rows
    axes: tl.tensor
    table: tl.tensor
    cos_gain: tl.tensor
    sin_gain: tl.tensor
    pairs: tl.constexpr
    pair_block: tl.constexpr
    neighbours: tl.constexpr
    sectioned: tl.constexpr


class Move(NamedTuple):
    """Heads to read from `source`, rotate or not, and write to `destination`."""

    source: Rows
    destination: Rows  # or Planes, which `move_heads` does not take
    heads: tl.tensor
    size: tl.constexpr
    rotated: tl.constexpr  # the leading channels that turn
    rest_block: tl.constexpr  # a power of two that covers the others, or 0


def turning(rotation: Rotation) -> Turning:
    axes, sin_gain = rotation.positions.shape[0], -rotation.gain if rotation.inverse else rotation.gain
    shape = map(tl.constexpr, (rotation.pairs, power_of_two(rotation.pairs), rotation.neighbours, axes > 1))
    return Turning(entries(rotation.positions), axes, rotation.table, float(rotation.gain), float(sin_gain), *shape)


def move(source: Buffer, destination: Buffer, rotation: Rotation | None) -> Move:
    heads, size = source.shape[-2:]
    rotated = 2 * rotation.pairs if rotation else 0
    rest_block = power_of_two(size - rotated) if size > rotated else 0
    return Move(rows(source), stored(destination), heads, *map(tl.constexpr, (size, rotated, rest_block)))


def head_grid(tokens: int, heads: int, size: int, target: Target) -> tuple[tuple[int, int], int]:
    """A grid of (tokens, slices of the heads), and the heads that a program takes in one step.

    With enough tokens one program takes all of a token's heads, and so computes its angles once.
    """
    step = max(1, 1024 // power_of_two(size))
    return (tokens, min(ceil_div(heads, step), ceil_div(32 * target.processors, max(tokens, 1)))), step


def plan(problem: Rotate, target: Target) -> Plan:
    *tokens, heads, size = problem.x.shape
    grid, step = head_grid(math.prod(tokens), heads, size, target)
    arguments = (move(problem.x, problem.out, problem.rotation), turning(problem.rotation), tuple(tokens), step)
    detail = f"{step} heads a step, {WARPS} warps"
    return Plan([Launch("rope", rope, grid, (*arguments, target.overlaps_launches), options(target, WARPS), detail)])


@triton.jit
def cos_sin(turning: Turning, token: tl.tuple, pair: tl.tensor) -> tl.tuple:
    """One token's cosines and sines, times the gain, for the pairs in `pair`."""
    axis = 0
    if turning.sectioned:
        axis = tl.load(turning.table + turning.pairs + pair, pair < turning.pairs, 0).to(tl.int32) % turning.axes
    position = tl.load(row_start(turning.positions, (axis,) + token))
    phase = ((position.to(tl.int64) * tl.load(turning.table + pair, pair < turning.pairs, 0)) >> 32).to(tl.int32)

    # Whole quarter turns come off exactly. A short series serves the rest: the library's sine would use the stack.
    quarters = (phase + (1 << 29)) >> 30
    x = (phase - (quarters << 30)).to(tl.float32) * RADIANS_PER_UNIT
    square = x * x
    sin = x + x * square * (-1 / 6 + square * (1 / 120 + square * (-1 / 5040 + square / 362880)))
    cos = 1 + square * (-1 / 2 + square * (1 / 24 + square * (-1 / 720 + square / 40320)))
    odd, opposite = (quarters & 1) != 0, tl.where((quarters & 2) != 0, -1.0, 1.0)
    return tl.where(odd, -sin, cos) * opposite * turning.cos_gain, tl.where(odd, cos, sin) * opposite * turning.sin_gain


@triton.jit
def _read(move: Move, starts: tl.tensor, valid: tl.tensor, channels: tl.tensor, END: tl.constexpr) -> tl.tensor:
    return decode(load_rows(move.source, starts, valid, channels, END), tl.float32)


@triton.jit
def _write(
    move: Move,
    starts: tl.tensor,
    valid: tl.tensor,
    channels: tl.tensor,
    END: tl.constexpr,
    x: tl.tensor,
    divisor: tl.tensor,
) -> None:
    if divisor is not None:
        x = tl.div_rn(x, divisor)
    store_rows(move.destination, starts, valid, channels, END, x)


@triton.jit
def move_heads(
    move: Move,
    token: tl.tuple,
    slot: tl.tuple,
    turning: Turning,
    angles: tl.tuple,
    divisor: tl.tensor,
    STEP: tl.constexpr,
) -> None:
    """Move this program's slice of a token's heads to `slot`. `divisor` may be None."""
    for first in range(tl.program_id(1) * STEP, move.heads, tl.num_programs(1) * STEP):
        head = first + tl.arange(0, STEP)
        valid = head < move.heads
        source = row_start(move.source, token + (head,))
        destination = row_start(move.destination, slot + (head,))
        if move.rotated > 0:
            cos, sin = angles
            if turning.neighbours:
                both = tl.arange(0, 2 * turning.pair_block)
                a, b = tl.split(_read(move, source, valid, both, move.rotated).reshape(STEP, turning.pair_block, 2))
                turned = tl.join(a * cos - b * sin, a * sin + b * cos).reshape(STEP, 2 * turning.pair_block)
                _write(move, destination, valid, both, move.rotated, turned, divisor)
            else:
                pair = tl.arange(0, turning.pair_block)
                a = _read(move, source, valid, pair, turning.pairs)
                b = _read(move, source, valid, pair + turning.pairs, move.rotated)
                _write(move, destination, valid, pair, turning.pairs, a * cos - b * sin, divisor)
                _write(move, destination, valid, pair + turning.pairs, move.rotated, a * sin + b * cos, divisor)
        if move.rest_block > 0:
            rest = tl.arange(0, move.rest_block) + move.rotated
            _write(move, destination, valid, rest, move.size, _read(move, source, valid, rest, move.size), divisor)


@triton.jit
def rope(x: Move, turning: Turning, tokens: tl.tuple, STEP: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    follow_previous_kernel(OVERLAP)
    token = unravel(tl.program_id(0), tokens)
    move_heads(x, token, token, turning, cos_sin(turning, token, tl.arange(0, turning.pair_block)[None, :]), None, STEP)
