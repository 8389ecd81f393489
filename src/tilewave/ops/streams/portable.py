"""The `triton` back end of `read_streams`: `lower` does all up to the low rank, and `gate` the rest.

Each program loads its weights while the launch before it still runs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, entries, load_floats, row_start, rows, store_rows
from tilewave.kernels.blocks import load_blocks
from tilewave.kernels.dequantize import Planes, stored
from tilewave.kernels.numbers import INTERPRETED, decode, encode
from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.streams.problem import Read
from tilewave.runtime.launch import Launch, Plan, ceil_div, options, power_of_two
from tilewave.runtime.tensor_spec import QTensorSpec, TensorSpec
from tilewave.target import Target


class Weight(NamedTuple):
    data: Planes  # or Rows
    quantized: tl.constexpr
    size: tl.constexpr  # of a row
    block: tl.constexpr  # a power of two that covers that


def plan(problem: Read, target: Target) -> Plan:
    (tokens, count, size), rank = problem.streams.shape, problem.up.shape[1]
    normed = TensorSpec.new("normed", problem.streams.shape, torch.float32)
    parts = TensorSpec.new("parts", (tokens, count, rank + problem.next_shares.shape[1]), torch.float32)
    elements, settings = 2**13 if target.is_amd else 2**14, options(target, 256 // target.wave_size, resident=2)
    given = rows(problem.streams), problem.output and rows(problem.output), entries(problem.shares), rows(problem.norm)
    stored_too = problem.written and rows(problem.written), rows(normed), rows(parts)
    launches, first = [], 0
    for spec in problem.down:
        weight, lines = _weight(spec), spec.shape[0]
        each = min(max(elements // weight.block.value, 1), 64 if INTERPRETED else 4)
        arguments = *given, weight, *stored_too, problem.epsilon, first, lines, each, target.has_pdl
        launches.append(Launch("lower", lower, (ceil_div(lines, each), count, tokens), arguments, settings))
        first += lines
    weight, streams = _weight(problem.up), power_of_two(count)
    each = min(max(elements // weight.block.value // streams, 1), 64 if INTERPRETED else 8)
    results = entries(problem.out), entries(problem.next_shares), problem.next_shares.shape[1]
    gating = weight, entries(normed), rows(parts), *results, size, count, streams, each, target.has_pdl
    return Plan([*launches, Launch("gate", gate, (ceil_div(size, each), tokens), gating, settings)], [normed, parts])


def _weight(spec: TensorSpec) -> Weight:
    constants = isinstance(spec, QTensorSpec), spec.shape[-1], max(power_of_two(spec.shape[-1]), 32)
    return Weight(stored(spec), *map(tl.constexpr, constants))


@triton.jit
def _load(weight: Weight, place: tl.tuple, valid: tl.tensor) -> tl.tensor:
    if weight.quantized:
        return load_blocks(weight.data, place, valid, 0, weight.block, weight.size, tl.float32)
    else:
        return load_floats(weight.data, place, valid, tl.arange(0, weight.block), weight.size)


@triton.jit
def lower(
    streams: Rows,
    output: Rows,
    shares: Rows,
    norm: Rows,
    weight: Weight,
    written: Rows,
    normed: Rows,
    parts: Rows,
    epsilon: tl.tensor,
    first: tl.tensor,
    lines: tl.tensor,
    LINES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A program takes one stream of one token, and a few rows of weights. Each does the norm for itself."""
    line, channels = tl.program_id(0) * LINES + tl.arange(0, LINES), tl.arange(0, weight.block)
    stream, token = tl.program_id(1), tl.program_id(2) + tl.arange(0, 1)
    weights = _load(weight, (line, stream), line < lines)
    gains = load_floats(norm, (stream + tl.arange(0, 1),), None, channels, weight.size)
    pdl_wait(USE_PDL)
    values = load_floats(streams, (token, stream), None, channels, weight.size)
    is_first = token * 0 == tl.program_id(0) + first
    if output is not None:
        share = decode(tl.load(row_start(shares, (tl.program_id(2), stream))), tl.float32)
        values += load_floats(output, (token,), None, channels, weight.size) * (2 / (1 + tl.exp(-share)))
        store_rows(written, row_start(written, (token, stream)), is_first, channels, weight.size, values)
        values = decode(encode(values, written.base.dtype.element_ty), tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / weight.size + epsilon) * gains
    store_rows(normed, row_start(normed, (token, stream)), is_first, channels, weight.size, values)
    tl.store(row_start(parts, (tl.program_id(2), stream)) + first + line, tl.sum(weights * values, 1), line < lines)


@triton.jit
def gate(
    weight: Weight,
    normed: Rows,
    parts: Rows,
    out: Rows,
    shares: Rows,
    share_count: tl.tensor,
    size: tl.tensor,
    COUNT: tl.constexpr,
    STREAMS: tl.constexpr,
    CHANNELS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A program takes a few channels of every stream of one token."""
    token, row = tl.program_id(1), tl.arange(0, STREAMS * CHANNELS)
    stream, channel = row // CHANNELS, tl.program_id(0) * CHANNELS + row % CHANNELS
    valid = (stream < COUNT) & (channel < size)
    weights = _load(weight, (stream * size + channel,), valid)
    pdl_wait(USE_PDL)
    values = tl.load(row_start(normed, (token, stream, channel)), valid, 0.0)
    low, every = tl.zeros([1, weight.block], tl.float32), tl.arange(0, STREAMS)
    for part in tl.static_range(COUNT):
        low += load_floats(parts, (token, part + tl.arange(0, 1)), None, tl.arange(0, weight.block), weight.size)
    gates = tl.sum(weights * (low / (1 + tl.exp(-low))), 1)
    mixed = tl.sum((values / (1 + tl.exp(-gates))).reshape(STREAMS, CHANNELS), 0)
    own = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    tl.store(row_start(out, (token, own)), encode(mixed, out.base.dtype.element_ty), own < size)
    if tl.program_id(0) == 0:
        places = row_start(parts, (token, every))[:, None] + weight.size + every[None, :]
        summed = tl.sum(tl.load(places, (every < COUNT)[:, None] & (every < share_count)[None, :], 0.0), 0)
        tl.store(row_start(shares, (token, every)), summed, every < share_count)
