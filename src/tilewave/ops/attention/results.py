"""Where a job's rows go: to the output, or, if its keys were split, to scratch for the `combine` kernel."""

from typing import NamedTuple

import triton
import triton.language as tl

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
from tilewave.runtime.device import LN_2, NEG_INF, Rows, decode, follow_previous_kernel, row_start, scaled, store_rows


class Results(NamedTuple):
    out: Rows
    lse: Rows  # or None, as the next two may be
    sinks: Rows
    v_scale_pointer: tl.tensor
    v_scale: tl.tensor
    parts: tl.tensor  # float32 [item, kv head, row of the tile, channel]: each split's own output
    part_lses: tl.tensor  # [item, kv head, row of the tile], in base 2
    channels: tl.constexpr


@triton.jit
def _part(batch: Batch, item: tl.tensor, kv_head: tl.tensor, row: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return (item.to(tl.int64) * batch.kv_heads + kv_head) * ROWS + row


@triton.jit
def finish_rows(
    results: Results, sequence: Sequence, queries: Queries, row_max: tl.tensor, row_sum: tl.tensor
) -> tl.tensor:
    """Store the LSE of rows that have seen all their keys, and return the factor for their summed values."""
    if results.sinks is None:
        factor, lse = normalizer(row_max, row_sum, None)
    else:
        sink = decode(tl.load(row_start(results.sinks, (queries.head,))), tl.float32)
        factor, lse = normalizer(row_max, row_sum, sink)
    if results.lse is not None:
        tl.store(query_start(results.lse, sequence, queries), lse * LN_2, queries.valid)
    return factor * scaled(results.v_scale, results.v_scale_pointer)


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
def combine(
    results: Results,
    batch: Batch,
    work: Work,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Merge the splits, in a fixed order. Axis 0 is the sequence and KV head; axis 1 strides over the rows."""
    sequence, kv_head = read_sequence(batch, tl.program_id(0) // batch.kv_heads), tl.program_id(0) % batch.kv_heads
    first_item, tiles, splits = items_of(work, sequence, ROWS)
    channels = tl.arange(0, CHANNELS)
    follow_previous_kernel(OVERLAP)  # what is read above was complete before the attention kernel let this one start
    for row in range(tl.program_id(1), tl.where(splits > 1, sequence.rows, 0), tl.num_programs(1)):
        row_max, row_sum = tl.full([1], NEG_INF, tl.float32), tl.zeros([1], tl.float32)
        summed = tl.zeros([CHANNELS], tl.float32)
        for first in range(0, splits, SPLITS):
            split = first + tl.arange(0, SPLITS)
            part = _part(batch, first_item + (tiles - 1 - row // ROWS) * splits + split, kv_head, row % ROWS, ROWS)
            lses = tl.load(results.part_lses + part, split < splits, NEG_INF)
            inside = (split < splits)[:, None] & (channels < results.channels)[None, :]
            outs = tl.load(results.parts + part[:, None] * results.channels + channels[None, :], inside, 0.0)
            new_max = tl.maximum(row_max, tl.max(lses))
            weights, rescale = tl.exp2(lses - finite(new_max)), tl.exp2(row_max - finite(new_max))
            summed = summed * rescale + tl.sum(outs * weights[:, None], 0)
            row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights)
        queries = unpack_rows(batch, sequence, kv_head, row + tl.arange(0, 1))
        out = summed[None, :] * finish_rows(results, sequence, queries, row_max, row_sum)[:, None]
        starts = query_start(results.out, sequence, queries)
        store_rows(results.out, starts, queries.valid, channels, results.channels, out)
