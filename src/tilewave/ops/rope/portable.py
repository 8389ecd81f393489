"""The `triton` back end of the rotary embedding, and the device functions that the cache writer shares."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, entries, load_rows, row_start, rows, scaled_for_head, store_rows, unravel
from tilewave.kernels.dequantize import stored
from tilewave.kernels.numbers import decode
from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.rope.problem import Rotate, Rotation
from tilewave.runtime.launch import Launch, Plan, ceil_div, options, power_of_two
from tilewave.runtime.tensor_spec import TensorSpec
from tilewave.target import Target

RADIANS_PER_UNIT = tl.constexpr(2 * math.pi / 2**32)
WARPS = 2


class RopeArgs(NamedTuple):
    positions: Rows
    axes: tl.tensor
    table: tl.tensor
    cos_gain: tl.tensor
    sin_gain: tl.tensor
    pairs: tl.constexpr
    pair_block: tl.constexpr
    neighbours: tl.constexpr
    sectioned: tl.constexpr
    table_stride: tl.constexpr  # between tokens; 0 if they share one table


class Move(NamedTuple):
    """Heads to read from `source`, rotate or not, and write to `destination`."""

    source: Rows
    destination: Rows  # or Planes, which `move_heads` does not take
    heads: tl.tensor
    size: tl.constexpr
    rotated: tl.constexpr  # the leading channels that turn
    rest_block: tl.constexpr  # a power of two that covers the others, or 0
    norm: tl.tensor  # the weight of an RMS norm that comes first; it repeats `source` if there is none
    epsilon: tl.tensor
    norm_block: tl.constexpr  # a power of two that covers the head; 0 if there is no norm


class Divisor(NamedTuple):
    """What a cache's values are divided by: a number, times each head's own scale if there are any."""

    number: tl.tensor  # None if they are not divided; Triton 3.6 cannot test a tuple that holds None for being None
    scales: Any  # Rows, or None


def rope_args(rotation: Rotation) -> RopeArgs:
    axes = rotation.positions.shape[0]
    return RopeArgs(
        positions=entries(rotation.positions),
        axes=axes,
        table=rotation.table,
        cos_gain=float(rotation.gain),
        sin_gain=float(-rotation.gain if rotation.inverse else rotation.gain),
        pairs=tl.constexpr(rotation.pairs),
        pair_block=tl.constexpr(power_of_two(rotation.pairs)),
        neighbours=tl.constexpr(rotation.neighbours),
        sectioned=tl.constexpr(axes > 1),
        table_stride=tl.constexpr(2 * rotation.pairs if rotation.table.ndim == 3 else 0),
    )


def move(
    source: TensorSpec,
    destination: TensorSpec,
    rotation: Rotation | None,
    norm: TensorSpec | None = None,
    epsilon: float = 0.0,
) -> Move:
    heads, size = source.shape[-2:]
    rotated = 2 * rotation.pairs if rotation else 0
    rest_block = power_of_two(size - rotated) if size > rotated else 0
    norm_block = tl.constexpr(power_of_two(size) if norm else 0)
    return Move(
        rows(source),
        stored(destination),
        heads,
        tl.constexpr(size),
        tl.constexpr(rotated),
        tl.constexpr(rest_block),
        norm or source,
        float(epsilon),
        norm_block,
    )


def head_grid(tokens: int, heads: int, size: int, target: Target) -> tuple[tuple[int, int], int]:
    """A grid of (tokens, slices of the heads), and the heads that a program takes in one step.

    With enough tokens one program takes all of a token's heads, and so computes its angles once.
    """
    step = max(1, 1024 // power_of_two(size))
    return (tokens, min(ceil_div(heads, step), ceil_div(32 * target.processors, max(tokens, 1)))), step


def plan(problem: Rotate, target: Target) -> Plan:
    *tokens, heads, size = problem.x.shape
    grid, step = head_grid(math.prod(tokens), heads, size, target)
    arguments = (move(problem.x, problem.out, problem.rotation), rope_args(problem.rotation), tuple(tokens), step)
    detail = f"{step} heads a step, {WARPS} warps"
    return Plan([Launch("rope", rope, grid, (*arguments, target.has_pdl), options(target, WARPS), detail)])


@triton.jit
def cos_sin(rotary: RopeArgs, token: tl.tuple, pair: tl.tensor) -> tl.tuple:
    """One token's cosines and sines, times the gain, for the pairs in `pair`."""
    axis = 0
    if rotary.sectioned:
        axis = tl.load(rotary.table + rotary.pairs + pair, pair < rotary.pairs, 0).to(tl.int32) % rotary.axes
    position = tl.load(row_start(rotary.positions, (axis,) + token))
    turns = tl.load(rotary.table + token[0] * rotary.table_stride + pair, pair < rotary.pairs, 0)
    phase = ((position.to(tl.int64) * turns) >> 32).to(tl.int32)

    # Whole quarter turns come off exactly. A short series serves the rest: the library's sine would use the stack.
    quarters = (phase + (1 << 29)) >> 30
    x = (phase - (quarters << 30)).to(tl.float32) * RADIANS_PER_UNIT
    square = x * x
    sin = x + x * square * (-1 / 6 + square * (1 / 120 + square * (-1 / 5040 + square / 362880)))
    cos = 1 + square * (-1 / 2 + square * (1 / 24 + square * (-1 / 720 + square / 40320)))
    odd, opposite = (quarters & 1) != 0, tl.where((quarters & 2) != 0, -1.0, 1.0)
    return tl.where(odd, -sin, cos) * opposite * rotary.cos_gain, tl.where(odd, cos, sin) * opposite * rotary.sin_gain


@triton.jit
def find_heads(move: Move, token: tl.tuple, head: tl.tensor) -> tl.tuple:
    """Where a token's heads start, which of them exist, and the factor of each one's norm."""
    starts, valid = row_start(move.source, token + (head,)), head < move.heads
    factor = 1.0
    if move.norm_block > 0:
        x = decode(load_rows(move.source, starts, valid, tl.arange(0, move.norm_block), move.size), tl.float32)
        factor = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / move.size + move.epsilon)
    return starts, valid, factor


@triton.jit
def read_heads(move: Move, heads: tl.tuple, channels: tl.tensor, END: tl.constexpr) -> tl.tensor:
    starts, valid, factor = heads
    x = decode(load_rows(move.source, starts, valid, channels, END), tl.float32)
    if move.norm_block > 0:
        x *= factor * decode(tl.load(move.norm + channels, channels < END, 0.0), tl.float32)[None, :]
    return x


@triton.jit
def divided(move: Move, x: tl.tensor, divisor: Divisor, head: tl.tensor) -> tl.tensor:
    if divisor.number is not None:
        x = tl.div_rn(x, scaled_for_head(divisor.number, divisor.scales, tl.minimum(head, move.heads - 1)[:, None]))
    return x


@triton.jit
def _write(
    move: Move,
    starts: tl.tensor,
    head: tl.tensor,
    channels: tl.tensor,
    END: tl.constexpr,
    x: tl.tensor,
    divisor: Divisor,
) -> None:
    store_rows(move.destination, starts, head < move.heads, channels, END, divided(move, x, divisor, head))


@triton.jit
def move_heads(
    move: Move,
    token: tl.tuple,
    slot: tl.tuple,
    rotary: RopeArgs,
    angles: tl.tuple,
    divisor: Divisor,
    STEP: tl.constexpr,
    OFFSET: tl.constexpr = 0,
) -> None:
    """Move this program's slice of a token's heads to `slot`, OFFSET elements into each head there."""
    for first in range(tl.program_id(1) * STEP, move.heads, tl.num_programs(1) * STEP):
        head = first + tl.arange(0, STEP)
        source = find_heads(move, token, head)
        destination = row_start(move.destination, slot + (head,)) + OFFSET
        if move.rotated > 0:
            cos, sin = angles
            if rotary.neighbours:
                both = tl.arange(0, 2 * rotary.pair_block)
                a, b = tl.split(read_heads(move, source, both, move.rotated).reshape(STEP, rotary.pair_block, 2))
                turned = tl.join(a * cos - b * sin, a * sin + b * cos).reshape(STEP, 2 * rotary.pair_block)
                _write(move, destination, head, both, move.rotated, turned, divisor)
            else:
                pair = tl.arange(0, rotary.pair_block)
                a = read_heads(move, source, pair, rotary.pairs)
                b = read_heads(move, source, pair + rotary.pairs, move.rotated)
                _write(move, destination, head, pair, rotary.pairs, a * cos - b * sin, divisor)
                _write(move, destination, head, pair + rotary.pairs, move.rotated, a * sin + b * cos, divisor)
        if move.rest_block > 0:
            rest = tl.arange(0, move.rest_block) + move.rotated
            _write(move, destination, head, rest, move.size, read_heads(move, source, rest, move.size), divisor)


@triton.jit
def rope(x: Move, rotary: RopeArgs, tokens: tl.tuple, STEP: tl.constexpr, USE_PDL: tl.constexpr) -> None:
    pdl_wait(USE_PDL)
    token = unravel(tl.program_id(0), tokens)
    angles = cos_sin(rotary, token, tl.arange(0, rotary.pair_block)[None, :])
    move_heads(x, token, token, rotary, angles, Divisor(None, None), STEP)
