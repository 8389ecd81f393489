"""The `triton` back end of `read_streams`: `lower` takes the streams to the low rank, and `gate` does the rest.

Each program loads its weights while the launch before it still runs.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, entries, load_floats, row_start, rows
from tilewave.kernels.blocks import load_blocks
from tilewave.kernels.dequantize import Planes, stored
from tilewave.kernels.numbers import INTERPRETED, decode, encode
from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.streams.problem import Read
from tilewave.runtime.launch import Launch, Plan, ceil_div, options, power_of_two
from tilewave.runtime.tensor_spec import QTensorSpec, TensorSpec
from tilewave.target import Target

_GATES = 256 if INTERPRETED else 16  # of a program


class Weight(NamedTuple):
    """A row is held in up to eight chunks of one power of two, which waste fewer registers than one would."""

    data: Planes  # or Rows
    quantized: tl.constexpr
    size: tl.constexpr  # of a row
    chunks: tl.constexpr
    chunk: tl.constexpr


class Streams(NamedTuple):
    data: Rows
    output: Rows
    shares: Rows
    norm: Rows
    scales: Rows  # [T, S], of the norms
    number: tl.constexpr
    block: tl.constexpr  # a power of two that covers that


def plan(problem: Read, target: Target) -> Plan:
    (tokens, count, size), rank = problem.streams.shape, problem.up.shape[1]
    low, scales = (
        TensorSpec.new(name, (tokens, each), torch.float32) for name, each in (("low", rank), ("scales", count))
    )
    output: Any = problem.output and rows(problem.output)
    given = rows(problem.streams), output, entries(problem.shares), rows(problem.norm)
    streams, launches, first = (
        Streams(*given, entries(scales), tl.constexpr(count), tl.constexpr(power_of_two(count))),
        [],
        0,
    )
    threads = 128 if count * size <= 10240 and not target.is_amd else 512
    for spec in problem.down:
        results = rows(low), entries(problem.next_shares)
        arguments = streams, _weight(spec), *results, problem.epsilon, first, rank, target.has_pdl
        is_lean = isinstance(spec, QTensorSpec) and target.capability < 100  # the others need more registers
        settings = options(target, threads // target.wave_size, resident=1 if threads > 128 else 3 if is_lean else 2)
        launches.append(Launch("lower", lower, (spec.shape[0], tokens), arguments, settings))
        first += spec.shape[0]
    each, results = _GATES // streams.block.value, (entries(problem.written), entries(problem.out))
    gating = streams, _weight(problem.up), rows(low), *results, size, each, target.has_pdl
    settings = options(target, 128 // target.wave_size, resident=5 if rank <= 320 and target.capability < 100 else 2)
    return Plan([*launches, Launch("gate", gate, (ceil_div(size, each), tokens), gating, settings)], [low, scales])


def _weight(spec: TensorSpec) -> Weight:
    size = spec.shape[-1]
    chunk = max(power_of_two(size) // (2 if INTERPRETED else 8), 32)
    return Weight(stored(spec), *map(tl.constexpr, (isinstance(spec, QTensorSpec), size, ceil_div(size, chunk), chunk)))


@triton.jit
def _channels(weight: Weight, INDEX: tl.constexpr) -> tl.tensor:
    return tl.arange(0, weight.chunk) + INDEX * weight.chunk


@triton.jit
def _load(weight: Weight, place: tl.tuple, valid: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    if weight.quantized:
        return load_blocks(weight.data, place, valid, INDEX * weight.chunk, weight.chunk, weight.size, tl.float32)
    else:
        return load_floats(weight.data, place, valid, _channels(weight, INDEX), weight.size)


@triton.jit
def _load_share(streams: Streams, token: tl.tensor, stream: tl.tensor) -> tl.tensor:
    """As a factor of the output."""
    share = tl.load(row_start(streams.shares, (token, stream)), stream < streams.number, 0.0)
    return 2 / (1 + tl.exp(-decode(share, tl.float32)))


@triton.jit
def _load_one(tensor: Rows, place: tl.tuple, channel: tl.tensor, valid: tl.tensor) -> tl.tensor:
    return decode(tl.load(row_start(tensor, place) + channel * tensor.channel_stride, valid, 0.0), tl.float32)


@triton.jit
def lower(
    streams: Streams,
    weight: Weight,
    low: Rows,
    shares: Rows,
    epsilon: tl.tensor,
    first: tl.tensor,
    rank: tl.tensor,
    USE_PDL: tl.constexpr,
) -> None:
    """A program takes one row of weights and one token. Each does the norms for itself."""
    line, token, stream = tl.program_id(0), tl.program_id(1), tl.arange(0, streams.block)
    valid, weights = stream < streams.number, ()  # type: tl.tensor, tl.tuple
    for index in tl.static_range(weight.chunks):
        gains = load_floats(streams.norm, (stream,), valid, _channels(weight, index), weight.size)
        weights = weights + (gains * _load(weight, (line, stream), valid, index),)
    pdl_wait(USE_PDL)
    squares, sums = 0.0, 0.0  # type: tl.tensor, tl.tensor
    for index in tl.static_range(weight.chunks):
        values = load_floats(streams.data, (token, stream), valid, _channels(weight, index), weight.size)
        if streams.output is not None:
            output = load_floats(streams.output, (token + 0 * stream,), valid, _channels(weight, index), weight.size)
            values += output * _load_share(streams, token, stream)[:, None]
        squares, sums = squares + values * values, sums + weights[index] * values
    scales = tl.rsqrt(tl.sum(squares, 1) / weight.size + epsilon)
    total, place = tl.sum(tl.sum(sums, 1) * scales), first + line
    tl.store(row_start(streams.scales, (token, stream)), scales, valid & (place == 0))
    tl.store(row_start(low, (token,)) + place, total / (1 + tl.exp(-total)), place < rank)
    tl.store(row_start(shares, (token, place - rank)), total, place >= rank)


@triton.jit
def gate(
    streams: Streams,
    weight: Weight,
    low: Rows,
    written: Rows,
    out: Rows,
    size: tl.tensor,
    CHANNELS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A program takes a few channels of every stream of one token."""
    token, row = tl.program_id(1), tl.arange(0, streams.block * CHANNELS)
    stream, channel = row // CHANNELS, tl.program_id(0) * CHANNELS + row % CHANNELS
    valid, weights = (stream < streams.number) & (channel < size), ()  # type: tl.tensor, tl.tuple
    for index in tl.static_range(weight.chunks):
        weights = weights + (_load(weight, (stream * size + channel,), valid, index),)
    gains = _load_one(streams.norm, (stream,), channel, valid)
    pdl_wait(USE_PDL)
    values, sums = _load_one(streams.data, (token, stream), channel, valid), 0.0
    if streams.output is not None:
        values += _load_one(streams.output, (token,), channel, valid) * _load_share(streams, token, stream)
        tl.store(row_start(written, (token, stream, channel)), encode(values, written.base.dtype.element_ty), valid)
    values *= gains * tl.load(row_start(streams.scales, (token, stream)), valid, 0.0)
    for index in tl.static_range(weight.chunks):
        sums += weights[index] * load_floats(
            low, (token + tl.arange(0, 1),), None, _channels(weight, index), weight.size
        )
    mixed = tl.sum((values / (1 + tl.exp(-tl.sum(sums, 1)))).reshape(streams.block, CHANNELS), 0)
    own = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    tl.store(row_start(out, (token, own)), encode(mixed, out.base.dtype.element_ty), own < size)
