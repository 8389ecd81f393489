"""Where a job's rows go: to the output, or, if its keys were split, to scratch for the `combine` kernel."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, row_start, scaled_for_head, store_rows
from tilewave.kernels.numbers import LN_2, NEG_INF, decode
from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.attention.jobs import (
    Batch,
    Job,
    Queries,
    Sequence,
    Work,
    items_of,
    query_start,
    read_sequence,
    unpack_rows,
)
from tilewave.ops.attention.softmax import finite, normalizer


class Results(NamedTuple):
    out: Rows
    lse: Rows  # or None, as the next two may be
    sinks: Rows
    v_scales: Rows  # [KV head]
    v_scale: tl.tensor
    parts: tl.tensor  # float32 [item, kv head, row of the tile, channel]: each split's own output
    part_lses: tl.tensor  # [item, kv head, row of the tile], in base 2
    channels: tl.constexpr


@triton.jit
def _part(batch: Batch, item: tl.tensor, kv_head: tl.tensor, row: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return (item.to(tl.int64) * batch.kv_heads + kv_head) * ROWS + row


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


@triton.jit
def _merge_rows(
    results: Results,
    batch: Batch,
    sequence: Sequence,
    items: tl.tuple,
    TILE_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Merge blocks of [ROWS, SPLITS, CHANNELS], in a fixed order."""
    first_item, tiles, splits = items
    kv_head, channels = tl.program_id(0) % batch.kv_heads, tl.arange(0, CHANNELS)
    for first_row in range(tl.program_id(1) * ROWS, sequence.rows, tl.num_programs(1) * ROWS):
        rows = first_row + tl.arange(0, ROWS)
        queries = unpack_rows(batch, sequence, kv_head, rows)
        tile_item = first_item + (tiles - 1 - first_row // TILE_ROWS) * splits
        row_max, row_sum = tl.full([ROWS], NEG_INF, tl.float32), tl.zeros([ROWS], tl.float32)
        summed = tl.zeros([ROWS, CHANNELS], tl.float32)
        for first_split in range(0, splits, SPLITS):
            split = first_split + tl.arange(0, SPLITS)[None, :]
            part = _part(batch, tile_item + split, kv_head, (rows % TILE_ROWS)[:, None], TILE_ROWS)
            valid = queries.valid[:, None] & (split < splits)
            lses = tl.load(results.part_lses + part, valid, NEG_INF)
            pointers = results.parts + part[:, :, None] * results.channels + channels[None, None, :]
            outs = tl.load(pointers, valid[:, :, None] & (channels < results.channels)[None, None, :], 0.0)
            new_max = tl.maximum(row_max, tl.max(lses, 1))
            weights, rescale = tl.exp2(lses - finite(new_max)[:, None]), tl.exp2(row_max - finite(new_max))
            summed = summed * rescale[:, None] + tl.sum(outs * weights[:, :, None], 1)
            row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
        out = summed * finish_rows(results, sequence, kv_head, queries, row_max, row_sum)[:, None]
        starts = query_start(results.out, sequence, queries)
        store_rows(results.out, starts, queries.valid, channels, results.channels, out)


@triton.jit
def combine(
    results: Results,
    batch: Batch,
    work: Work,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Merge the splits, BLOCK parts at a time. Axis 0 is the sequence and KV head; axis 1 strides over the rows."""
    sequence = read_sequence(batch, tl.program_id(0) // batch.kv_heads)
    items = items_of(work, sequence, ROWS)  # complete before the attention kernel let this one start
    splits = items[2]
    # Programs with nothing to merge leave at once. The first waits, so that this kernel never ends before that one.
    pdl_wait(USE_PDL, (splits > 1) | (tl.program_id(0) == 0))
    if splits > 4:
        _merge_rows(results, batch, sequence, items, ROWS, 1, BLOCK, CHANNELS)
    elif splits > 1:
        _merge_rows(results, batch, sequence, items, ROWS, BLOCK // 4, 4, CHANNELS)
