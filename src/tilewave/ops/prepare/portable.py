"""The `triton` back end of `prepare`. A program takes one block of one sequence's block table and tokens."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, clamp, entries, row_start
from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.prepare.problem import Preparation, Prepared
from tilewave.runtime.launch import Launch, Plan, ceil_div, options
from tilewave.target import Target

BLOCK = tl.constexpr(512)


class Inputs(NamedTuple):
    computed: Rows
    next_tokens: Rows
    rows: Rows
    starts: Rows
    cu_seqlens: Rows
    known_tokens: Rows
    pages: Rows
    cu_pages: Rows
    first_pages: Rows
    shifts: Rows


class Sizes(NamedTuple):
    sequences: tl.tensor
    tokens: tl.tensor
    width: tl.tensor
    table_rows: tl.tensor
    table_tokens: tl.tensor
    pages: tl.tensor


def plan(problem: Preparation, target: Target) -> Plan:
    sequences, width = problem.results.block_table.shape
    tokens = problem.results.tokens.numel
    rows, next_tokens = problem.inputs["next_tokens"].shape
    sizes = Sizes(sequences, tokens, width, rows, next_tokens, problem.inputs["pages"].numel)
    inputs = Inputs(**{name: entries(spec) for name, spec in problem.inputs.items()})
    arguments = (inputs, Prepared(*map(entries, problem.results)), sizes, problem.page_size, target.has_pdl)
    grid = (sequences, ceil_div(max(width, tokens), BLOCK.value))
    return Plan([Launch("prepare", prepare, grid, arguments, options(target, 4))])


@triton.jit
def _at(vector: Rows, index: tl.tensor) -> tl.tensor:
    return row_start(vector, (index,))


@triton.jit
def _pages(given: Inputs, sizes: Sizes, sequence: tl.tensor, columns: tl.tensor) -> tl.tensor:
    index = tl.load(_at(given.cu_pages, sequence)) + columns - tl.load(_at(given.first_pages, sequence))
    first = tl.maximum(tl.load(_at(given.cu_pages, sequence)), 0)
    end = tl.minimum(tl.load(_at(given.cu_pages, sequence + 1)), sizes.pages)
    return tl.load(_at(given.pages, index), (index >= first) & (index < end), 0)


@triton.jit
def prepare(given: Inputs, out: Prepared, sizes: Sizes, PAGE_SIZE: tl.constexpr, USE_PDL: tl.constexpr) -> None:
    pdl_wait(USE_PDL)
    sequence, offsets = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    columns = row_start(out.block_table, (sequence, offsets))
    tl.store(columns, _pages(given, sizes, sequence, offsets), offsets < sizes.width)

    first = clamp(tl.load(_at(given.cu_seqlens, sequence)), 0, sizes.tokens)
    count = clamp(tl.load(_at(given.cu_seqlens, sequence + 1)), first, sizes.tokens) - first
    row, start = (
        clamp(tl.load(_at(given.rows, sequence)), 0, sizes.table_rows - 1),
        tl.load(_at(given.starts, sequence)),
    )
    in_table, is_real = start < 0, offsets < count
    start = tl.where(in_table, tl.load(_at(given.computed, row)), start)
    if tl.program_id(1) == 0:
        tl.store(_at(out.seq_lens, sequence), start + count)

    known = tl.load(_at(given.known_tokens, first + offsets), is_real, 0)
    sampled = tl.load(row_start(given.next_tokens, (row, offsets)), is_real & (offsets < sizes.table_tokens), 0)
    positions = start + offsets
    slots = _pages(given, sizes, sequence, positions // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE
    # The last sequence fills in the padding behind it too.
    is_stored = is_real | ((sequence == sizes.sequences - 1) & (first + offsets < sizes.tokens))
    tl.store(_at(out.tokens, first + offsets), tl.where(in_table, sampled, known), is_stored)
    tl.store(_at(out.positions, first + offsets), tl.where(is_real, positions, 0), is_stored)
    turned = positions + tl.load(_at(given.shifts, sequence))
    tl.store(_at(out.rope_positions, first + offsets), tl.where(is_real, turned, 0), is_stored)
    tl.store(_at(out.slots, first + offsets), tl.where(is_real, slots, -1), is_stored)
