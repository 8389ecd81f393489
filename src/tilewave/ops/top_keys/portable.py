"""The `triton` back end of `top_keys`: `score` writes every block's score, and `select` lists each query's best.

Scores are kept as integers in the same order, so the lowest chosen one can be found two bits at a time. That takes 16
passes, so `select` first narrows a long row down to the blocks that reach a lower bound, which are few.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, clamp, entries, load_columns, load_rows, row_start, rows
from tilewave.kernels.numbers import INTERPRETED, decode, operand
from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.top_keys.problem import Selection
from tilewave.runtime.launch import Launch, Plan, ceil_div, options, power_of_two
from tilewave.runtime.tensor_spec import TensorSpec
from tilewave.target import Target

SCORED = tl.constexpr(64)  # blocks in a tile
SCANNED = tl.constexpr(64 if INTERPRETED else 2048)
_LOWEST = tl.constexpr(-(2**31))
_MOST_SCORES = 2**25  # that are held at once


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
    scores, numbers = (TensorSpec.new(name, (min(step, tokens), most), torch.int32) for name in ("scores", "numbers"))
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
        scoring = *shared, rows(problem.q), entries(problem.weights), rows(problem.index), count, heads, *sizes
        selecting = (
            *shared,
            rows(numbers),
            entries(problem.out),
            problem.count,
            target.has_pdl,
        )
        launches += [
            Launch("score", score, grid, scoring, options(target, 4, resident=2), f"{queries} queries a tile", is_half),
            Launch("select", select, (count,), selecting, options(target, 8, resident=1)),
        ]
    return Plan(launches, [scores, numbers])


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
    weights: Rows,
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
                products = tl.where(products > 0, products, 0.0)
                if weights is not None:
                    products *= decode(tl.load(row_start(weights, (token, head + 0 * token))), tl.float32)[:, None]
                total += products
            bits = total.to(tl.int32, bitcast=True)
            ordered = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
            tl.store(row_start(scores, (row,))[:, None] + block[None, :], ordered, block[None, :] < complete[:, None])


@triton.jit
def _load(rows: Rows, places: tl.tensor, length: tl.tensor) -> tl.tensor:
    """From this program's row."""
    return tl.load(row_start(rows, (tl.program_id(0),)) + places, places < length, _LOWEST)


@triton.jit
def _search(first: tl.tensor, scores: Rows, length: tl.tensor, count: tl.tensor, bits: tl.tensor) -> tl.tuple:
    """The leading bits of the `count`-th highest score, and how many scores lie past all that begin so.

    `first` has the scores up to SCANNED.
    """
    least, above = _LOWEST + 0 * count, 0 * count
    for done in range(0, bits, 2):
        unit = 1 << (30 - done)
        low, middle, high = least + unit, least + unit + unit, least + unit + unit + unit
        ones, twos, threes = (first >= low).to(tl.int32), (first >= middle).to(tl.int32), (first >= high).to(tl.int32)
        for start in range(SCANNED, length, SCANNED):
            some = _load(scores, start + tl.arange(0, SCANNED), length)
            ones, twos, threes = ones + (some >= low), twos + (some >= middle), threes + (some >= high)
        one, two, three = _sums(ones, twos, threes)
        least = tl.where(three >= count, high, tl.where(two >= count, middle, tl.where(one >= count, low, least)))
        above = tl.where(one < count, one, tl.where(two < count, two, tl.where(three < count, three, above)))
    return least, above


@triton.jit
def _sums(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tuple:
    """With one round of barriers. The interpreter would call `_add_three` for each element."""
    return (tl.sum(a), tl.sum(b), tl.sum(c)) if INTERPRETED else tl.reduce((a, b, c), 0, _add_three)


@triton.jit
def _add_three(a: tl.tensor, b: tl.tensor, c: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tuple:
    return a + x, b + y, c + z


@triton.jit
def _narrow(scores: Rows, numbers: Rows, complete: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Move the scores that may be chosen to the row's start, list their blocks, and return how many they are.

    Each lane's highest score is another block's, so no chosen score is under the `count`-th highest of those.
    """
    lanes, peaks = tl.arange(0, SCANNED), tl.full([SCANNED], _LOWEST, tl.int32)
    for start in tl.range(0, complete, SCANNED, loop_unroll_factor=4):
        peaks = tl.maximum(peaks, _load(scores, start + lanes, complete))
    bound, kept, coming = _search(peaks, scores, 0, count, 20)[0], 0 * count, _load(scores, lanes, complete)
    for start in range(0, complete, SCANNED):
        some, coming = coming, _load(scores, start + SCANNED + lanes, complete)
        is_kept = (some >= bound) & (start + lanes < complete)
        places = kept + tl.cumsum(is_kept.to(tl.int32)) - 1
        kept += tl.sum(is_kept.to(tl.int32))  # by which time every thread has read what is now overwritten
        tl.store(row_start(scores, (tl.program_id(0),)) + places, some, is_kept)
        tl.store(row_start(numbers, (tl.program_id(0),)) + places, start + lanes, is_kept)
    tl.debug_barrier()
    return kept


@triton.jit
def _first_slot(blocks: Blocks, sequence: tl.tensor, block: tl.tensor, valid: tl.tensor) -> tl.tensor:
    page, place = _find_block(blocks, sequence, block, valid)
    return (page * blocks.page_blocks + place) * blocks.size


@triton.jit
def select(
    blocks: Blocks,
    scores: Rows,
    first: tl.tensor,
    numbers: Rows,
    out: Rows,
    count: tl.tensor,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    token, lanes = first + tl.program_id(0), tl.arange(0, SCANNED)
    sequence, length = _find_query(blocks, token)
    complete = length // blocks.size
    is_narrowed, left = (complete > SCANNED) & (count < SCANNED), complete
    if is_narrowed:
        left = _narrow(scores, numbers, complete, count)
    least, above = _search(_load(scores, lanes, left), scores, left, count, tl.where(left > count, 32, 0))

    filled, ties = 0, count - above
    for start in range(0, left, SCANNED):
        some = _load(scores, start + lanes, left)
        block = tl.where(is_narrowed, _load(numbers, start + lanes, left * is_narrowed), start + lanes)
        is_tie = ((some == least) & (start + lanes < left)).to(tl.int32)
        is_chosen = (some > least) | ((is_tie > 0) & (tl.cumsum(is_tie) <= ties))
        place = (filled + tl.cumsum(is_chosen.to(tl.int32)) - 1) * blocks.size
        slot = _first_slot(blocks, sequence, block, is_chosen)
        for offset in range(blocks.size):
            tl.store(row_start(out, (token, place + offset)), slot + offset, is_chosen)
        filled, ties = filled + tl.sum(is_chosen.to(tl.int32)), ties - tl.sum(is_tie)
    rest, size = length % blocks.size, (count + 1) * blocks.size - 1
    last = _first_slot(blocks, sequence, complete, rest > 0)
    for start in range(0, size - filled * blocks.size, SCANNED):
        places = filled * blocks.size + start + lanes
        tl.store(
            row_start(out, (token, places)), tl.where(start + lanes < rest, last + start + lanes, -1), places < size
        )
