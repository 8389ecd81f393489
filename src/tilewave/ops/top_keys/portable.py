"""The `triton` back end of `top_keys`: `score` writes every block's score, and `select` lists each query's best.

No score is negative, so their bits sort as they do. `select` finds the lowest chosen one two bits at a time.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, clamp, entries, load_columns, load_rows, row_start, rows
from tilewave.kernels.numbers import INTERPRETED, operand
from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.top_keys.problem import Selection
from tilewave.runtime.launch import Launch, Plan, ceil_div, options, power_of_two
from tilewave.runtime.tensor_spec import TensorSpec
from tilewave.target import Target

SCORED = tl.constexpr(64)  # blocks in a tile
SCANNED = tl.constexpr(64 if INTERPRETED else 2048)
_MOST_SCORES = 2**26  # that are held at once


class Blocks(NamedTuple):
    table: Rows
    sequences: Rows
    positions: Rows
    sequence_count: tl.tensor
    pages: tl.tensor
    page_blocks: tl.tensor
    most: tl.tensor  # of a sequence
    size: tl.constexpr


def plan(problem: Selection, target: Target) -> Plan:
    (tokens, heads, size), most = problem.q.shape, problem.most_blocks
    lists = map(entries, (problem.block_table, problem.sequences, problem.positions))
    blocks = Blocks(
        *lists, problem.block_table.shape[0], *problem.index.shape[:2], most, tl.constexpr(problem.block_size)
    )  # type: ignore[call-arg]
    is_half, step = problem.q.dtype.itemsize == 2, max(_MOST_SCORES // most, 1)
    queries = 64 if tokens > 128 and is_half and not target.is_amd else 16
    scores = TensorSpec.new("scores", (min(step, tokens), most), torch.float32)
    launches = []
    for first in range(0, tokens, step):
        count = min(step, tokens - first)
        tiles = ceil_div(count, queries)
        grid = (
            tiles,
            min(ceil_div(8 * target.processors, tiles), ceil_div(most, SCORED.value), 2 if INTERPRETED else 2**15),
        )
        shared = blocks, rows(scores), first
        sizes = size, max(power_of_two(size), 16), queries, target.has_pdl
        scoring = *shared, rows(problem.q), rows(problem.index), count, heads, *sizes
        selecting = *shared, entries(problem.out), problem.count, power_of_two(problem.block_size), target.has_pdl
        launches += [
            Launch("score", score, grid, scoring, options(target, 4, resident=2), f"{queries} queries a tile", is_half),
            Launch("select", select, (count,), selecting, options(target, 8, resident=1)),
        ]
    return Plan(launches, [scores])


@triton.jit
def _find_query(blocks: Blocks, token: tl.tensor) -> tl.tuple:
    """Its sequence, and the tokens that it may see."""
    sequence = clamp(tl.load(row_start(blocks.sequences, (token,))), 0, blocks.sequence_count - 1)
    return sequence, clamp(tl.load(row_start(blocks.positions, (token,))), -1, blocks.most * blocks.size - 1) + 1


@triton.jit
def _find_block(blocks: Blocks, sequence: tl.tensor, block: tl.tensor, valid: tl.tensor) -> tl.tuple:
    """Its page, and its place in that."""
    page = tl.load(row_start(blocks.table, (sequence, block // blocks.page_blocks)), valid, 0)
    return clamp(page, 0, blocks.pages - 1), block % blocks.page_blocks


@triton.jit
def score(
    blocks: Blocks,
    scores: Rows,
    first: tl.tensor,
    q: Rows,
    index: Rows,
    count: tl.tensor,
    heads: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A tile's queries may belong to several sequences, which take turns."""
    pdl_wait(USE_PDL)
    dtype: tl.constexpr = q.base.dtype.element_ty
    CHUNK: tl.constexpr = min(WIDTH, 64)
    row = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    token = first + tl.minimum(row, count - 1)
    owners, lengths = _find_query(blocks, token)
    for sequence in range(tl.min(owners), tl.max(owners) + 1):
        complete = tl.where((owners == sequence) & (row < count), lengths // blocks.size, 0)
        end = tl.max(complete)
        for start in range(tl.program_id(1) * SCORED, end, tl.num_programs(1) * SCORED):
            block = start + tl.arange(0, SCORED)
            starts = row_start(index, _find_block(blocks, sequence, block, block < end))
            total = tl.zeros([QUERIES, SCORED], tl.float32)
            for head in range(heads):
                products = tl.zeros([QUERIES, SCORED], tl.float32)
                for chunk in range(WIDTH // CHUNK):
                    channels = chunk * CHUNK + tl.arange(0, CHUNK)
                    queries = operand(
                        load_rows(q, row_start(q, (token, head + 0 * token)), None, channels, SIZE), dtype
                    )
                    keys = operand(load_columns(index, starts, block < end, channels, SIZE), dtype)
                    products = tl.dot(queries, keys, products, input_precision="ieee")
                total += tl.where(products > 0, products, 0.0)
            tl.store(row_start(scores, (row,))[:, None] + block[None, :], total, block[None, :] < complete[:, None])


@triton.jit
def _load_bits(scores: Rows, block: tl.tensor, complete: tl.tensor) -> tl.tensor:
    """Negative past the end."""
    return tl.load(row_start(scores, (tl.program_id(0),)) + block, block < complete, -1.0).to(tl.int32, bitcast=True)


@triton.jit
def _first_slot(blocks: Blocks, sequence: tl.tensor, block: tl.tensor, valid: tl.tensor) -> tl.tensor:
    page, place = _find_block(blocks, sequence, block, valid)
    return (page * blocks.page_blocks + place) * blocks.size


@triton.jit
def select(
    blocks: Blocks,
    scores: Rows,
    first: tl.tensor,
    out: Rows,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    token, lanes = first + tl.program_id(0), tl.arange(0, SCANNED)
    sequence, length = _find_query(blocks, token)
    complete = length // blocks.size
    least, above = 0, 0  # the lowest chosen score so far, and how many lie past all that it may yet become
    for done in range(0, tl.where(complete > count, 32, 0), 2):
        unit = 1 << (30 - done)
        ones, twos, threes = tl.zeros_like(lanes), tl.zeros_like(lanes), tl.zeros_like(lanes)
        for start in range(0, complete, SCANNED):
            bits = _load_bits(scores, start + lanes, complete)
            digit = tl.where(bits >= least, (bits - least) >> (30 - done), 0)
            ones, twos, threes = ones + (digit >= 1), twos + (digit >= 2), threes + (digit >= 3)
        one, two, three = tl.sum(ones), tl.sum(twos), tl.sum(threes)
        least += unit * ((one >= count).to(tl.int32) + (two >= count).to(tl.int32) + (three >= count).to(tl.int32))
        above = tl.where(one < count, one, tl.where(two < count, two, tl.where(three < count, three, above)))

    filled, ties = 0, count - above
    for start in range(0, complete, SCANNED):
        bits = _load_bits(scores, start + lanes, complete)
        is_tie = (bits == least).to(tl.int32)
        is_chosen = (bits > least) | ((bits == least) & (tl.cumsum(is_tie) <= ties))
        place = (filled + tl.cumsum(is_chosen.to(tl.int32)) - 1) * blocks.size
        slot = _first_slot(blocks, sequence, start + lanes, is_chosen)
        for offset in range(blocks.size):
            tl.store(row_start(out, (token, place + offset)), slot + offset, is_chosen)
        filled, ties = filled + tl.sum(is_chosen.to(tl.int32)), ties - tl.sum(is_tie)
    for start in range(filled * blocks.size, count * blocks.size, SCANNED):
        tl.store(row_start(out, (token, start + lanes)), -1, start + lanes < count * blocks.size)
    offsets, rest = tl.arange(0, WIDTH), length % blocks.size
    slots = tl.where(offsets < rest, _first_slot(blocks, sequence, complete, rest > 0) + offsets, -1)
    tl.store(row_start(out, (token, count * blocks.size + offsets)), slots, offsets < blocks.size - 1)
