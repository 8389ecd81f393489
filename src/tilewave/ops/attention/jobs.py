"""Device functions that say which queries and keys a program works on. Both kernel back ends use them.

The query heads that share a KV head are grouped into rows: row r of a sequence is token r // group, head r % group. An
item is one tile of rows with one split of its keys, and a job is an item for one KV head. Every index that is read from
the device is clamped here, so no kernel can be led outside its tensors.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, clamp, row_start
from tilewave.ops.attention import problem

MAX_POSITION = tl.constexpr(2 * problem.MAX_TOKENS)


class Batch(NamedTuple):
    """Where the sequences are. Each Rows up to `kv_start` has an entry for each sequence, or is None."""

    size: tl.tensor
    kv_heads: tl.tensor
    group: tl.tensor
    max_queries: tl.tensor  # the length of q's token axis
    max_keys: tl.tensor
    left: tl.tensor
    right: tl.tensor
    cu_seqlens_q: Rows
    cu_seqlens_k: Rows
    seq_lens: Rows
    q_start: Rows
    kv_start: Rows
    tree: Rows  # [outer, token, new token], or None
    tree_width: tl.tensor


class Work(NamedTuple):
    """How one kernel's share of the batch is cut into items.

    If `planned`, the `schedule` kernel cuts it from the real lengths and writes `table`. If not, every sequence has
    `tiles` tiles of `max_splits` splits.
    """

    planned: tl.tensor
    table: tl.tensor  # the header, the sequence of each item, then a (first item, splits) pair for each sequence
    capacity: tl.tensor  # the most items there can be
    tiles: tl.tensor
    max_splits: tl.tensor
    beside: tl.tensor  # whether the other attention kernel was launched just before, and may still be running
    settled: tl.tensor  # whether the lengths, the tables and the schedule were complete before the last kernel began


ITEM_COUNT = tl.constexpr(0)  # places in the table's header
TICKET = tl.constexpr(1)  # a persistent kernel's count of the jobs it has handed out
PROGRAMS = tl.constexpr(2)  # and how many of its programs should take jobs
HEADER = tl.constexpr(3)


class Sequence(NamedTuple):
    number: tl.tensor
    q_begin: tl.tensor
    rows: tl.tensor
    k_begin: tl.tensor
    position: tl.tensor  # of the first query, counted in keys
    first_key: tl.tensor  # no query sees a key outside [first_key, end_key): such slots may hold anything
    end_key: tl.tensor


class Job(NamedTuple):
    """Keys are taken in steps. Steps in [first_clear, end_clear) are seen whole by every row and need no mask."""

    sequence: Sequence
    kv_head: tl.tensor
    item: tl.tensor
    splits: tl.tensor
    first_row: tl.tensor
    first_step: tl.tensor
    first_clear: tl.tensor
    end_clear: tl.tensor
    end_step: tl.tensor


@triton.jit
def _entry(vector: Rows, index: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    return clamp(tl.load(row_start(vector, (index,))), least, most)


@triton.jit
def read_sequence(batch: Batch, number: tl.tensor) -> Sequence:
    """The extent of one sequence, or of a block of them."""
    zero = number * 0
    q_begin, q_len, k_begin, k_len = zero, zero + batch.max_queries, zero, zero + batch.max_keys
    if batch.cu_seqlens_q is not None:
        q_begin = _entry(batch.cu_seqlens_q, number, 0, batch.max_queries)
        q_len = _entry(batch.cu_seqlens_q, number + 1, q_begin, batch.max_queries) - q_begin
    if batch.cu_seqlens_k is not None:
        k_begin = _entry(batch.cu_seqlens_k, number, 0, batch.max_keys)
        k_len = _entry(batch.cu_seqlens_k, number + 1, k_begin, batch.max_keys) - k_begin
    if batch.seq_lens is not None:
        k_len = _entry(batch.seq_lens, number, 0, batch.max_keys)
    position = k_len - q_len
    if batch.q_start is not None:
        position = _entry(batch.q_start, number, -MAX_POSITION, MAX_POSITION)
    first_key = clamp(position - batch.left, 0, k_len)
    if batch.kv_start is not None:
        first_key = _entry(batch.kv_start, number, first_key, k_len)
    end_key = clamp(position + q_len + batch.right, first_key, k_len)
    return Sequence(number, q_begin, q_len * batch.group, k_begin, position, first_key, end_key)


@triton.jit
def item_count(work: Work) -> tl.tensor:
    count = work.capacity
    if work.planned != 0:
        count = tl.load(work.table + ITEM_COUNT)
    return count


@triton.jit
def entry_of(work: Work, number: tl.tensor) -> tl.tensor:
    """Where the table holds a sequence's first item and its splits."""
    return work.table + (HEADER + work.capacity + 2 * number)


@triton.jit
def items_of(work: Work, sequence: Sequence, tile_rows: tl.tensor) -> tl.tuple:
    """A sequence's first item, its tiles, and the splits of each tile. Its last tile, the longest, comes first."""
    first_item, tiles, splits = sequence.number * work.tiles * work.max_splits, work.tiles, work.max_splits
    if work.planned != 0:
        first_item = tl.load(entry_of(work, sequence.number))
        splits = tl.load(entry_of(work, sequence.number) + 1)
        tiles = (sequence.rows + tile_rows - 1) // tile_rows
    return first_item, tiles, splits


@triton.jit
def find_job(
    batch: Batch, work: Work, item: tl.tensor, kv_head: tl.tensor, tile_rows: tl.tensor, KEYS: tl.constexpr
) -> Job:
    if work.planned != 0:
        number = tl.load(work.table + HEADER + item)
    else:
        number = item // (work.tiles * work.max_splits)
    sequence = read_sequence(batch, number)
    first_item, tiles, splits = items_of(work, sequence, tile_rows)
    first_row = (tiles - 1 - (item - first_item) // splits) * tile_rows
    split = (item - first_item) % splits

    earliest = sequence.position + first_row // batch.group
    latest = sequence.position + (tl.minimum(first_row + tile_rows, sequence.rows) - 1) // batch.group
    low, high = sequence.first_key, sequence.end_key
    first_seen = clamp(earliest - batch.left, low, high)
    end_seen = clamp(latest + batch.right + 1, first_seen, high)
    steps = (end_seen + KEYS - 1) // KEYS - first_seen // KEYS
    steps = tl.where((first_row < sequence.rows) & (first_seen < end_seen), steps, 0)

    first_step = first_seen // KEYS + split * (steps // splits) + tl.minimum(split, steps % splits)
    end_step = first_step + steps // splits + (split < steps % splits).to(tl.int32)
    first_clear = clamp((clamp(latest - batch.left, low, high) + KEYS - 1) // KEYS, first_step, end_step)
    end_shared = earliest + batch.right + 1 if batch.tree is None else sequence.position
    end_clear = clamp(clamp(end_shared, low, high) // KEYS, first_clear, end_step)
    return Job(sequence, kv_head, item, splits, first_row, first_step, first_clear, end_clear, end_step)


class Queries(NamedTuple):
    """What a block of rows stands for."""

    valid: tl.tensor
    token: tl.tensor  # within the sequence
    head: tl.tensor


@triton.jit
def unpack_rows(batch: Batch, sequence: Sequence, kv_head: tl.tensor, rows: tl.tensor) -> Queries:
    return Queries(rows < sequence.rows, rows // batch.group, kv_head * batch.group + rows % batch.group)


@triton.jit
def query_start(tensor: Rows, sequence: Sequence, queries: Queries) -> tl.tensor:
    """Pointers to the queries' rows in q, out or lse."""
    return row_start(tensor, (sequence.number, sequence.q_begin + queries.token, queries.head))
