"""Where a job's rows go: to the output, or, if its keys were split, to scratch for the `combine` kernel."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, row_start, scaled_for_head
from tilewave.kernels.numbers import LN_2, NEG_INF, decode, encode
from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.attention.jobs import (
    Batch,
    Job,
    Queries,
    Sequence,
    Work,
    find_job,
    item_count,
    items_of,
    query_start,
    unpack_rows,
)
from tilewave.ops.attention.problem import MAX_SPLITS
from tilewave.ops.attention.softmax import finite, normalizer

PIECE = tl.constexpr(8)  # channels of a row that are merged together: one sector of the cache
MERGED_AT_ONCE = tl.constexpr(MAX_SPLITS)  # pieces times splits


class Results(NamedTuple):
    out: Rows
    lse: Rows  # or None, as the next two may be
    sinks: Rows
    v_scales: Rows  # [KV head]
    v_scale: tl.tensor
    parts: tl.tensor  # float32 [item, kv head, row of the tile, channel]: each split's own output
    part_lses: tl.tensor  # [item, kv head, row of the tile], in base 2
    channels: tl.constexpr


class Splits(NamedTuple):
    """What one attention kernel leaves for `combine`."""

    work: Work
    parts: tl.tensor
    part_lses: tl.tensor
    tile_rows: tl.tensor


@triton.jit
def _part(batch: Batch, item: tl.tensor, kv_head: tl.tensor, row: tl.tensor, tile_rows: tl.tensor) -> tl.tensor:
    return (item.to(tl.int64) * batch.kv_heads + kv_head) * tile_rows + row


@triton.jit
def finish_rows(
    results: Results, sequence: Sequence, kv_head: tl.tensor, queries: Queries, row_max: tl.tensor, row_sum: tl.tensor
) -> tl.tensor:
    """Store the LSE of rows that have seen all their keys, and return the factor for their summed values."""
    if results.sinks is None:
        factor, lse = normalizer(row_max, row_sum, None)
    else:
        sink = decode(tl.load(row_start(results.sinks, (queries.head,))), tl.float32)
        factor, lse = normalizer(row_max, row_sum, sink)
    if results.lse is not None:
        tl.store(query_start(results.lse, sequence, queries), lse * LN_2, queries.valid)
    return factor * scaled_for_head(results.v_scale, results.v_scales, kv_head)


@triton.jit
def store_part(
    results: Results, batch: Batch, job: Job, rows: tl.tensor, channels: tl.tensor, state: tl.tuple, ROWS: tl.constexpr
) -> None:
    """Store one split's share of `rows`. `state` is (summed values, row maximum, row sum)."""
    summed, row_max, row_sum = state
    factor, lse = normalizer(row_max, row_sum, None)
    part, valid = _part(batch, job.item, job.kv_head, rows - job.first_row, ROWS), rows < job.sequence.rows
    tl.store(results.part_lses + part, lse, valid)
    pointers = results.parts + part[:, None] * results.channels + channels[None, :]
    tl.store(pointers, summed * factor[:, None], valid[:, None] & (channels < results.channels)[None, :])


@triton.constexpr_function
def _block_splits(shape: int) -> int:
    """A tile is merged in the first shape of block that has enough."""
    return (1, 2, 4, 16, 64, MAX_SPLITS)[shape]


@triton.jit
def _merge(
    results: Results,
    batch: Batch,
    job: Job,
    split: tl.tensor,
    helper: tl.tensor,
    helpers: tl.tensor,
    tile_rows: tl.tensor,
    SPLITS: tl.constexpr,
) -> None:
    """Merge one helper's share of the tile's pieces. A block holds all the splits of its pieces."""
    PIECES: tl.constexpr = MERGED_AT_ONCE // SPLITS
    ACROSS: tl.constexpr = results.channels // PIECE
    pieces = tl.minimum(job.sequence.rows - job.first_row, tile_rows) * ACROSS
    splits = tl.arange(0, SPLITS)[None, :]
    for first in range((split + job.splits * helper) * PIECES, pieces, job.splits * helpers * PIECES):
        piece = first + tl.arange(0, PIECES)
        rows, channels = piece // ACROSS, (piece % ACROSS * PIECE)[:, None] + tl.arange(0, PIECE)[None, :]
        part = _part(batch, job.item - split + splits, job.kv_head, rows[:, None], tile_rows)
        valid = (piece < pieces)[:, None] & (splits < job.splits)
        lses = tl.load(results.part_lses + part, valid, NEG_INF)
        pointers = results.parts + part[:, :, None] * results.channels + channels[:, None, :]
        outs = tl.load(pointers, valid[:, :, None], 0.0)

        row_max = tl.max(lses, 1)
        weights = tl.exp2(lses - finite(row_max)[:, None])
        queries = unpack_rows(batch, job.sequence, job.kv_head, job.first_row + rows)
        queries = Queries((piece < pieces) & (piece % ACROSS == 0), queries.token, queries.head)  # which store the LSE
        factor = finish_rows(results, job.sequence, job.kv_head, queries, row_max, tl.sum(weights, 1))
        out = encode(tl.sum(outs * weights[:, :, None], 1) * factor[:, None], results.out.base.dtype.element_ty)
        starts = query_start(results.out, job.sequence, queries)[:, None]
        tl.store(starts + channels.to(tl.int64) * results.out.channel_stride, out, (piece < pieces)[:, None])


@triton.jit
def _either(first: tl.tuple, second: tl.tuple) -> tl.tuple:
    chosen = ()  # type: tl.tuple
    for index in tl.static_range(len(first)):
        chosen = chosen + (tl.where(tl.program_id(1) == 0, first[index], second[index]),)
    return chosen


@triton.jit
def _merge_all(results: Results, batch: Batch, work: Work, tile_rows: tl.tensor, USE_PDL: tl.constexpr) -> None:
    """Each job of the attention kernel gets as many programs as there are to go round.

    Those of a tile's jobs share out its pieces, so all read about as much, whatever the mix of sequences.
    """
    jobs = item_count(work) * batch.kv_heads  # the table was complete before the attention kernel let this one start
    helpers = tl.maximum(tl.num_programs(0) // tl.maximum(jobs, 1), 1)
    for task in tl.range(tl.program_id(0), jobs * helpers, tl.num_programs(0), disable_licm=True):
        item = task % jobs // batch.kv_heads
        job = find_job(batch, work, item, task % batch.kv_heads, tile_rows, 1)
        if job.splits > 1:
            split = (item - items_of(work, job.sequence, tile_rows)[0]) % job.splits
            pdl_wait(USE_PDL)
            for shape in tl.static_range(1, 6):
                if (job.splits > _block_splits(shape - 1)) & (job.splits <= _block_splits(shape)):
                    _merge(results, batch, job, split, task // jobs, helpers, tile_rows, _block_splits(shape))


@triton.jit
def combine(results: Results, batch: Batch, first: Splits, second: Splits, USE_PDL: tl.constexpr) -> None:
    """Merge the splits, in a fixed order. Axis 1 takes those of the first attention kernel, or of the second."""
    work = Work(*_either(first.work, second.work))
    parts, part_lses, tile_rows = _either(first[1:], second[1:])
    _merge_all(Results(*results[:5], parts, part_lses, *results[7:]), batch, work, tile_rows, USE_PDL)
    pdl_wait(USE_PDL, tl.program_id(0) == 0)  # so that this kernel never ends before that one
