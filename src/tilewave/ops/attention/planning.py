"""Shares a call between a decode kernel and a prefill kernel, from shapes alone. Both kernel back ends use it.

A plan is up to three stages: `schedule` cuts a ragged batch into items, the attention kernels work through them, and
`combine` merges the tiles whose keys were split.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl

from tilewave.ops.attention.jobs import HEADER, Batch, Work
from tilewave.ops.attention.problem import MAX_ROWS, MAX_SPLITS, Attention
from tilewave.ops.attention.results import Results, combine
from tilewave.ops.attention.schedule import Rule, schedule
from tilewave.ops.attention.softmax import Scoring
from tilewave.runtime import device
from tilewave.runtime.buffer import Buffer
from tilewave.runtime.launch import Launch, Plan, ceil_div, options, power_of_two
from tilewave.target import Target

DECODE_ROWS = 32  # a sequence with up to this many query tokens x heads in a group counts as decode
MIN_SPLIT_KEYS = 128  # a shorter split spends more on starting and merging than it saves
RAGGED_WAVES = 3  # items for each resident program, when lengths differ
DECODE_COST_ROWS = 150  # reading a key takes an H100's SM about as long as multiplying it with this many rows
INVARIANT_SPLIT_KEYS, INVARIANT_SPLITS = 512, 32  # a rule that looks at the sequence's own length only


@dataclass(frozen=True)
class Share:
    """One attention kernel's part of a call, as that kernel's arguments."""

    batch: Batch
    work: Work
    scoring: Scoring
    results: Results


@dataclass(frozen=True)
class Kernel:
    """An attention kernel, as far as sharing out the work needs to know it."""

    rows: int
    keys: int
    resident: int  # programs that a processor runs at once
    launch: Callable[[Share], Launch]
    persistent: bool = False  # its programs each take many jobs


def plan(problem: Attention, target: Target, decode: Kernel, prefill: Kernel, idle: Kernel | None = None) -> Plan:
    """`idle` is a kernel that other lengths would take in place of `decode`: it is compiled now, and not run."""
    batch, scoring = _batch(problem), _scoring(problem)
    works, rules, attends, combines, scratch = [], [], [], [], []
    for name, kernel, rows in zip(("decode", "prefill"), (decode, prefill), _row_ranges(problem), strict=True):
        work, rule = _cut(problem, target, name, kernel, rows)
        results = _results(problem, name, work, kernel)
        works.append(work)
        rules.append(rule)
        attends.append(kernel.launch(Share(batch, work, scoring, results)))
        combines.append(_combine(problem, target, name, kernel, Share(batch, work, scoring, results), rows))
        scratch += [work.table, results.parts, results.part_lses]
        if idle and name == "decode":
            attends.append(idle.launch(Share(batch, work._replace(capacity=0), scoring, results)))
    grid = (problem.batch if any(work.planned for work in works) else 0, 3)
    arguments = (batch, tuple(works), tuple(rules), target.processors, target.overlaps_launches)
    first = Launch("schedule", schedule, grid, arguments, options(target, 4), "cuts the batch by its real lengths")
    return Plan([first, *reversed(attends), *combines], scratch)


def _row_ranges(problem: Attention) -> tuple[range, range]:
    """The sizes of sequence, in rows, that go to the decode kernel and to the prefill kernel."""
    nothing, everything = range(0), range(1, MAX_ROWS + 1)
    tokens = problem.q.shape[1]
    if problem.batch == 0 or tokens == 0:
        return nothing, nothing
    both = everything[:DECODE_ROWS], everything[DECODE_ROWS:]
    # A guess at the longest sequence is enough, since each kernel gives right results for any length.
    longest = tokens
    if problem.packed_queries and problem.batch_invariant:
        return both
    if problem.packed_queries and problem.batch > 1:
        longest = problem.max_q_len or (1 if tokens <= problem.batch else tokens)
        if problem.group <= DECODE_ROWS < longest * problem.group and longest * problem.batch != tokens:
            return both
    return (everything, nothing) if max(longest, 1) * problem.group <= DECODE_ROWS else (nothing, everything)


def _cut(problem: Attention, target: Target, name: str, kernel: Kernel, rows: range) -> tuple[Work, Rule]:
    """Choose how to split the keys, and whether that must wait for the lengths on the device."""
    tiles = ceil_div(problem.q.shape[1] * problem.group, kernel.rows)  # of the longest sequence there could be
    ragged_queries = problem.packed_queries and problem.batch > 1
    least_tiles = tiles if ragged_queries else tiles * problem.batch
    most_tiles = least_tiles
    if ragged_queries:
        most_tiles = min(tiles + problem.batch, problem.batch * ceil_div(rows.stop - 1, kernel.rows))
    steps = ceil_div(min(problem.max_keys, problem.left + problem.right + kernel.rows), kernel.keys)
    min_steps = ceil_div(MIN_SPLIT_KEYS * (1 if name == "decode" else 4), kernel.keys)
    even_items = max(1, target.processors * kernel.resident // problem.kv_heads)
    ragged_items = even_items * RAGGED_WAVES

    min_splits, max_splits = 1, max(1, min(steps // min_steps, MAX_SPLITS))
    if problem.num_splits:
        min_splits = max_splits = problem.num_splits
    elif problem.batch_invariant:
        min_steps, even_items, ragged_items = ceil_div(INVARIANT_SPLIT_KEYS, kernel.keys), 0, 0
        max_splits = max(1, min(steps // min_steps, INVARIANT_SPLITS)) if name == "decode" else 1
    elif name == "prefill" and least_tiles >= 2 * even_items:
        max_splits = 1

    ragged_keys = problem.batch > 1 and max_splits > 1 and ("seq_lens" in problem.given or problem.layout == "varlen")
    # A fixed order balances two rounds of jobs. More are drawn from a counter, which `schedule` must zero.
    many_rounds = kernel.persistent and least_tiles > 2 * even_items
    planned = bool(rows) and (ragged_queries or ragged_keys or many_rounds or problem.batch_invariant)
    if not planned and not problem.num_splits:
        max_splits = max(1, min(even_items // max(least_tiles, 1), max_splits))
    capacity = most_tiles * max_splits if rows else 0
    if planned and ragged_items and not problem.num_splits:
        capacity = min(capacity, most_tiles + ragged_items)
    table = Buffer.new(f"{name} table", [HEADER.value + 2 * problem.batch + capacity if planned else 0], torch.int32)
    step_cost = float(kernel.keys * (DECODE_COST_ROWS if name == "decode" else kernel.rows))
    sizes = map(tl.constexpr, (kernel.rows, kernel.keys, min_steps))
    rule = Rule(rows.start, rows.stop - 1, min_splits, even_items, ragged_items, step_cost, *sizes)
    beside = name == "decode" and all(_row_ranges(problem))
    return Work(int(planned), table, capacity, tiles, max_splits, int(beside)), rule


def _batch(problem: Attention) -> Batch:
    vectors = [device.entries(problem.given.get(name)) for name in Batch._fields[-5:]]
    sizes = problem.batch, problem.kv_heads, problem.group, problem.q.shape[1], problem.max_keys
    return Batch(*sizes, problem.left, problem.right, *vectors)


def _scoring(problem: Attention) -> Scoring:
    k_scale, slopes, mask = (problem.given.get(name) for name in ("k_scale", "alibi_slopes", "mask"))
    plain = problem.scale > 1e-30 and not (k_scale or slopes or mask or problem.softcap)
    # A mask's rows are as long as the keys, so their alignment would change with the length: assume none.
    mask_rows: Any = mask and device.rows(mask, vector=1)
    return Scoring(
        problem.scale, k_scale, problem.softcap or None, device.entries(slopes), mask_rows, tl.constexpr(plain)
    )


def _results(problem: Attention, name: str, work: Work, kernel: Kernel) -> Results:
    part_rows = work.capacity * problem.kv_heads * kernel.rows if work.max_splits > 1 else 0
    return Results(
        out=device.rows(problem.out),
        lse=device.entries(problem.lse),
        sinks=device.entries(problem.given.get("sinks")),
        v_scale_pointer=problem.given.get("v_scale"),
        v_scale=problem.v_scale,
        parts=Buffer.new(f"{name} parts", [part_rows, problem.value_size], torch.float32),
        part_lses=Buffer.new(f"{name} part lses", [part_rows], torch.float32),
        channels=tl.constexpr(problem.value_size),
    )


def _combine(problem: Attention, target: Target, name: str, kernel: Kernel, share: Share, rows: range) -> Launch:
    work, channels = share.work, power_of_two(problem.value_size)
    heads = problem.batch * problem.kv_heads if work.capacity and work.max_splits > 1 else 0
    typical_rows = min(problem.q.shape[0] * problem.q.shape[1] * problem.group // max(problem.batch, 1), len(rows))
    grid = (heads, max(1, min(typical_rows, 8 * target.processors // max(heads, 1))))
    block = min(32, 4096 // channels)
    arguments = (share.results, share.batch, work, kernel.rows, block, channels, target.overlaps_launches)
    detail = f"{'up to ' if work.planned else ''}{work.max_splits} splits"
    return Launch(f"combine_{name}", combine, grid, arguments, options(target, 4, resident=4), detail)
