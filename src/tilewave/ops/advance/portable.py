"""The `triton` back end of `advance`. A program takes one sequence."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, clamp, entries, row_start
from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.advance.problem import Advance
from tilewave.runtime.launch import Launch, Plan, options, power_of_two
from tilewave.target import Target


class Operands(NamedTuple):
    computed: Rows
    next_tokens: Rows
    rows: Rows
    starts: Rows
    cu_seqlens: Rows
    sampled: Rows
    cu_sampled: Rows
    counts: Rows


def plan(problem: Advance, target: Target) -> Plan:
    tensors = problem.tensors
    rows, width = tensors["next_tokens"].shape
    given = Operands(**{name: entries(spec) for name, spec in tensors.items()})
    arguments = (given, rows, width, tensors["sampled"].numel, max(power_of_two(width), 32), target.has_pdl)
    return Plan([Launch("advance", advance, tensors["rows"].shape, arguments, options(target, 1))])


@triton.jit
def _read(vector: Rows, index: tl.tensor) -> tl.tensor:
    return tl.load(row_start(vector, (index,)))


@triton.jit
def advance(
    given: Operands, rows: tl.tensor, width: tl.tensor, tokens: tl.tensor, BLOCK: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    pdl_wait(USE_PDL)
    sequence, offsets = tl.program_id(0), tl.arange(0, BLOCK)
    row, start = clamp(_read(given.rows, sequence), 0, rows - 1), _read(given.starts, sequence)
    first = clamp(_read(given.cu_sampled, sequence), 0, tokens)
    most = tl.minimum(clamp(_read(given.cu_sampled, sequence + 1), first, tokens) - first, width)
    sampled = tl.load(row_start(given.sampled, (first + offsets,)), offsets < most, 0)
    drafted = tl.load(row_start(given.next_tokens, (row, offsets + 1)), offsets + 1 < most, 0)
    count = tl.min(tl.where((offsets + 1 < most) & (sampled != drafted), offsets + 1, most))
    length = _read(given.cu_seqlens, sequence + 1) - _read(given.cu_seqlens, sequence)
    computed = tl.where(start < 0, _read(given.computed, row), start) + length - (most - count)
    last = tl.sum(tl.where(offsets == count - 1, sampled, 0))
    tl.store(row_start(given.counts, (sequence,)), count)
    tl.store(row_start(given.computed, (row,)), computed, count > 0)
    tl.store(row_start(given.next_tokens, (row, row * 0)), last, count > 0)
