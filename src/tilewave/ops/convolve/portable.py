"""The `triton` back end of `convolve`. A program takes a chunk of one sequence, and one head's worth of channels."""

import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, load_floats, row_start, rows, store_rows
from tilewave.kernels.overlap import pdl_wait
from tilewave.kernels.sequences import Sequences, find_chunk, find_kept, find_state, find_tokens, most_chunks, sequences
from tilewave.ops.convolve.problem import UNIT_EPSILON, Convolution
from tilewave.runtime.launch import Launch, Plan, ceil_div, options, power_of_two
from tilewave.target import Target

_EPSILON = tl.constexpr(UNIT_EPSILON)


def plan(problem: Convolution, target: Target) -> Plan:
    (width, channels), settings = problem.weight.shape, problem.settings
    size = settings.head_size or (128 if width <= 4 else 32)  # a program holds each tap's inputs at once
    # Only a sequence's first chunk may need the state, which it can then overwrite.
    chunk = power_of_two(width - 1) if problem.sequences.tokens == 1 else 16
    operands = (*map(rows, (problem.x, problem.weight, problem.state, problem.out)),)
    batch = sequences(problem.sequences, operands[0])
    sizes = (settings.unit_heads, settings.silu, channels, width, chunk, size, power_of_two(size), target.has_pdl)
    grid = (most_chunks(problem.sequences, chunk), ceil_div(channels, size))
    is_tight = target.capability >= 100 or (target.family == "ampere" and problem.bias is not None)
    resident = 3 if is_tight else 4  # there, the 128 registers that four leave are too few
    return Plan(
        [
            Launch(
                "convolve",
                convolve,
                grid,
                (*operands, problem.bias and rows(problem.bias.unsqueeze(0)), batch, *sizes),
                options(target, 4, 1, resident),
            )
        ]
    )


@triton.jit
def _old(
    state: Rows, slot: tl.tensor, exists: tl.tensor, tokens: tl.tensor, span: tl.tuple, WIDTH: tl.constexpr
) -> tl.tensor:
    """[tokens, channels], for those before a sequence's token 0, and else zeros."""
    return load_floats(state, (slot, tokens + (WIDTH - 1)), exists & (tokens < 0), span[0], span[1])


@triton.jit
def _new(x: Rows, where: tl.tuple, tokens: tl.tensor, span: tl.tuple) -> tl.tensor:
    outer, first, length = where
    return load_floats(x, (outer, first + tokens), (tokens >= 0) & (tokens < length), span[0], span[1])


@triton.jit
def convolve(
    x: Rows,
    weight: Rows,
    state: Rows,
    out: Rows,
    bias: Rows,
    batch: Sequences,
    unit_heads: tl.tensor,
    SILU: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    sequence, start = find_chunk(batch, tl.program_id(0), CHUNK)
    outer, first, length = find_tokens(batch, sequence)
    slot, exists = find_state(batch, sequence)
    head, steps = tl.program_id(1), tl.arange(0, CHUNK)
    channels, end = head * SIZE + tl.arange(0, BLOCK), tl.minimum((head + 1) * SIZE, CHANNELS)
    where, span = (outer, first, length), (channels, end)
    values, taps = tl.zeros([CHUNK, BLOCK], tl.float32), ()  # type: tl.tensor, tl.tuple
    for tap in tl.static_range(WIDTH):
        taps = taps + (load_floats(weight, (tl.full([1], tap, tl.int32),), None, channels, end),)
        values += _old(state, slot, exists, start + steps + (tap + 1 - WIDTH), span, WIDTH) * taps[tap]
    if bias is not None:
        values += load_floats(bias, (tl.zeros([1], tl.int32),), None, channels, end)
    pdl_wait(USE_PDL)  # all that was read while x was still being made
    if exists & (start < length):
        for tap in tl.static_range(WIDTH):
            values += _new(x, where, start + steps + (tap + 1 - WIDTH), span) * taps[tap]
        if SILU:
            values /= 1 + tl.exp(-values)
        if head < unit_heads:
            values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) + _EPSILON)
        starts = row_start(out, (outer, first + start + steps))
        store_rows(out, starts, start + steps < length, channels, end, values)
        if start == 0:
            kept = find_kept(batch, sequence, length)
            tokens = kept + steps + (1 - WIDTH)
            last = _new(x, where, tokens, span) + _old(state, slot, exists, tokens, span, WIDTH)
            tl.debug_barrier()  # every thread has read the old state
            store_rows(state, row_start(state, (slot, steps)), steps < WIDTH - 1, channels, end, last)
