"""Shares a call between a decode kernel and a prefill kernel, from shapes alone. Both kernel back ends use it.

A plan is up to three stages: `schedule` cuts a ragged batch into items, the attention kernels work through them, and
`combine` merges the tiles whose keys were split.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl

from tilewave.kernels import addressing
from tilewave.kernels.numbers import INTERPRETED
from tilewave.ops.attention.jobs import HEADER, Batch, Work
from tilewave.ops.attention.problem import MAX_ROWS, MAX_SPLITS, MAX_TOKENS, Attention
from tilewave.ops.attention.results import MERGED_AT_ONCE, PIECE, Results, Splits, combine
from tilewave.ops.attention.schedule import Rule, schedule
from tilewave.ops.attention.softmax import Scoring
from tilewave.runtime.launch import Launch, Plan, ceil_div, options
from tilewave.runtime.tensor_spec import TensorSpec
from tilewave.runtime.tracing import untraced
from tilewave.target import Target

DECODE_ROWS = 32  # a sequence with up to this many query tokens x heads in a group counts as decode
MIN_SPLIT_KEYS = 128  # a shorter split spends more on starting and merging than it saves
RAGGED_WAVES = 2  # items for each resident program, when lengths differ
JOB_STEPS = 3.0  # starting and ending a job of prefill takes as long as this many steps
COMBINE_RESIDENT = 6  # programs of `combine` on a processor
MATRIX_SHARE = 0.51  # of its peak that prefill reaches, over the share of the bandwidth that decode does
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


def plan(
    problem: Attention,
    target: Target,
    decode: Kernel,
    prefill: Kernel,
    idle: Kernel | None = None,
    decode_rows: int = DECODE_ROWS,
) -> Plan:
    """`idle` is a kernel that other lengths would take in place of `decode`: it is compiled now, and not run."""
    batch, scoring = _batch(problem), _scoring(problem)
    works, rules, attends, scratch, splits = [], [], [], [], {}
    ranges = _row_ranges(problem, decode_rows)
    for name, kernel, rows in zip(("decode", "prefill"), (decode, prefill), ranges, strict=True):
        work, rule = _cut(problem, target, name, kernel, rows, mixed=all(ranges))
        results = _results(problem, name, _split_items(problem, work, rule), kernel)
        works.append(work)
        rules.append(rule)
        attends.append(kernel.launch(Share(batch, work, scoring, results)))
        splits[name] = Splits(work, results.parts, results.part_lses, kernel.rows)
        scratch += [results.parts, results.part_lses]
        if idle and name == "decode":
            attends.append(idle.launch(Share(batch, work._replace(capacity=0), scoring, results)))
    # A persistent kernel uses up the counter in its table, so it cannot take an earlier call's.
    counts_jobs = any(work.planned and kernel.persistent for work, kernel in zip(works, (decode, prefill), strict=True))
    schedules = any(work.planned for work in works) and (counts_jobs or not problem.scheduled)
    grid = (problem.batch if schedules else 0, 3)
    arguments = (batch, tuple(works), tuple(rules), target.processors, target.has_pdl)
    first = Launch("schedule", schedule, grid, arguments, options(target, 4), "cuts the batch by its real lengths")
    launches = [first, *reversed(attends), _combine(problem, target, batch, results, splits)]
    tables = [work.table for work in works]
    if problem.shares_schedule:  # a model compiles what its other steps need by itself
        return Plan([launch for launch in launches if launch.runs], scratch, kept=tables)
    return Plan(launches, scratch + tables)


def _row_ranges(problem: Attention, decode_rows: int) -> tuple[range, range]:
    """The sizes of sequence, in rows, that go to the decode kernel and to the prefill kernel."""
    nothing, everything = range(0), range(1, MAX_ROWS + 1)
    tokens = problem.q.shape[1]
    if problem.batch == 0 or tokens == 0:
        return nothing, nothing
    both = everything[:decode_rows], everything[decode_rows:]
    # A guess at the longest sequence is enough, since each kernel gives right results for any length.
    longest = tokens
    if problem.varlen_queries and problem.batch_invariant:
        return both
    if problem.varlen_queries and problem.batch > 1:
        longest = problem.max_q_len or (1 if tokens <= problem.batch else tokens)
        if problem.group <= decode_rows < longest * problem.group and longest * problem.batch != tokens:
            return both
    return (everything, nothing) if max(longest, 1) * problem.group <= decode_rows else (nothing, everything)


def _cut(problem: Attention, target: Target, name: str, kernel: Kernel, rows: range, mixed: bool) -> tuple[Work, Rule]:
    """Choose how to split the keys, and whether that must wait for the lengths on the device."""
    tiles = ceil_div(problem.q.shape[1] * problem.group, kernel.rows)  # of the longest sequence there could be
    ragged_queries = problem.varlen_queries and problem.batch > 1
    ragged_keys = problem.batch > 1 and (problem.seq_lens or problem.cu_seqlens_k) is not None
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
    elif (problem.shares_schedule and problem.max_keys <= 2 * MIN_SPLIT_KEYS) or (
        name == "prefill" and least_tiles >= 2 * even_items and not ragged_keys
    ):  # merging would cost a launch
        max_splits = 1

    # A fixed order balances two rounds of jobs. More are drawn from a counter, which `schedule` must zero.
    many_rounds = kernel.persistent and least_tiles > 2 * even_items
    ragged = ragged_queries or (ragged_keys and max_splits > 1)
    planned = bool(rows) and (ragged or many_rounds or problem.batch_invariant)
    if not planned and not problem.num_splits:
        max_splits = max(1, min(even_items // max(least_tiles, 1), max_splits))
    capacity = most_tiles * max_splits if rows else 0
    if planned and ragged_items and not problem.num_splits:
        capacity = min(capacity, most_tiles + ragged_items)
    table = TensorSpec.new(
        f"{name} table", [HEADER.value + 2 * problem.batch + capacity if planned else 0], torch.int32
    )
    # Reading a key takes as long as multiplying it with this many rows: 150 on an H100.
    reading = round(MATRIX_SHARE * target.rates.matrix / target.rates.bytes, -1)
    step_cost = float(kernel.keys * (reading if name == "decode" else kernel.rows))
    sizes = map(tl.constexpr, (kernel.rows, kernel.keys, min_steps))
    rule = Rule(rows.start, rows.stop - 1, min_splits, even_items, ragged_items, step_cost, JOB_STEPS, *sizes)
    beside = name == "decode" and mixed
    settled = problem.shares_schedule and not mixed and (problem.scheduled or not planned)
    return Work(int(planned), table, capacity, tiles, max_splits, int(beside), int(settled)), rule


def _split_items(problem: Attention, work: Work, rule: Rule) -> int:
    """How many items, counted from the first, may be splits and so need scratch."""
    if work.max_splits == 1:
        return 0
    if not work.planned or not rule.ragged_items or problem.num_splits:
        return work.capacity
    # No split is shorter than an even share of all steps, but for rounding, and items come longest first.
    return min(work.capacity, rule.ragged_items + ceil_div(rule.ragged_items, 100))


def _batch(problem: Attention) -> Batch:
    return Batch(
        size=problem.batch,
        kv_heads=problem.kv_heads,
        group=problem.group,
        max_queries=problem.q.shape[1],
        max_keys=problem.max_keys,
        left=problem.left,
        right=problem.right,
        cu_seqlens_q=addressing.entries(problem.cu_seqlens_q),
        cu_seqlens_k=addressing.entries(problem.cu_seqlens_k),
        seq_lens=addressing.entries(problem.seq_lens),
        q_start=addressing.entries(problem.q_start),
        kv_start=addressing.entries(problem.kv_start),
        tree=_mask_rows(problem.tree_mask),
        tree_width=problem.tree_mask and min(problem.tree_mask.shape[2], MAX_TOKENS),
    )


def _scoring(problem: Attention) -> Scoring:
    k_scale, slopes, mask = problem.k_scale_tensor, problem.alibi_slopes, problem.mask
    plain = problem.scale > 1e-30 and not (k_scale or slopes or mask or problem.softcap)
    entries = addressing.entries
    return Scoring(
        problem.scale, entries(k_scale), problem.softcap or None, entries(slopes), _mask_rows(mask), tl.constexpr(plain)
    )


def _mask_rows(mask: TensorSpec | None) -> Any:
    """The alignment of a mask's rows would change with their length, so none is assumed."""
    return mask and addressing.rows(mask, vector=1)


def _results(problem: Attention, name: str, split_items: int, kernel: Kernel) -> Results:
    part_rows = split_items * problem.kv_heads * kernel.rows
    return Results(
        out=addressing.rows(problem.out),
        lse=addressing.entries(problem.lse),
        sinks=addressing.entries(problem.sinks),
        v_scales=addressing.entries(problem.v_scale_tensor),
        v_scale=problem.v_scale,
        parts=TensorSpec.new(f"{name} parts", [part_rows, problem.value_size], torch.float32),
        part_lses=TensorSpec.new(f"{name} part lses", [part_rows], torch.float32),
        channels=tl.constexpr(problem.value_size),
    )


def _combine(problem: Attention, target: Target, batch: Batch, results: Results, splits: dict[str, Splits]) -> Launch:
    """It has programs enough to merge every tile in one round, or else all that can run at once."""
    merged = {name: split for name, split in splits.items() if split.work.max_splits > 1 and split.work.capacity}
    programs = 0
    for split in merged.values():
        pieces = min(problem.q.shape[1] * problem.group, split.tile_rows) * problem.value_size // PIECE.value
        helpers = ceil_div(4 * pieces, MERGED_AT_ONCE.value)  # at least a quarter of a block's splits are real
        programs += split.work.capacity * problem.kv_heads * helpers
    most = 3 if INTERPRETED else COMBINE_RESIDENT * target.processors  # the interpreter runs one after another
    grid = (min(programs, most // max(len(merged), 1)), len(merged))
    shown = merged or {"decode": splits["decode"]}
    both = list(shown.values())
    arguments = (results, batch, both[0], both[-1], target.has_pdl)
    counts = (f"{'up to ' * split.work.planned}{untraced(split.work.max_splits)}" for split in both)
    settings = options(target, 2, resident=COMBINE_RESIDENT)
    return Launch(
        f"combine_{'_and_'.join(shown)}", combine, grid, arguments, settings, f"{' and '.join(counts)} splits"
    )
