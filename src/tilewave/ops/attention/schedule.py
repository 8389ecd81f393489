"""The kernel that cuts a ragged batch into items of even size, from the lengths as they are on the device.

Nothing about the lengths is fixed at launch, so one captured graph stays fast for any mix of sequences.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewave.kernels.addressing import clamp
from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.attention.jobs import HEADER, ITEM_COUNT, PROGRAMS, TICKET, Batch, Work, entry_of, read_sequence

BLOCK = tl.constexpr(128)  # sequences looked at in one step
EVEN_STEPS = tl.constexpr(96)  # in longer items, processors drift apart by more than extra splits cost


class Rule(NamedTuple):
    """Which sequences a kernel takes, and how their keys are split."""

    min_rows: tl.tensor
    max_rows: tl.tensor
    min_splits: tl.tensor
    even_items: tl.tensor  # the items to aim for if one wave of equal ones can hold the batch; 0: split each alone
    ragged_items: tl.tensor  # and otherwise, which takes smaller items to finish together
    step_cost: tl.tensor  # a processor's time for one step, relative to the other kernel's
    job_steps: tl.tensor  # what starting and ending a job costs, in steps
    tile_rows: tl.constexpr
    step_keys: tl.constexpr
    min_steps: tl.constexpr  # in a split


@triton.jit
def _extent(batch: Batch, rule: Rule, number: tl.tensor) -> tl.tuple:
    """The tiles of the sequences that the rule takes, and about how many steps each tile has."""
    sequence = read_sequence(batch, tl.minimum(number, batch.size - 1))
    taken = (number < batch.size) & (sequence.rows >= rule.min_rows) & (sequence.rows <= rule.max_rows)
    window = batch.left.to(tl.int64) + batch.right + rule.tile_rows
    keys = clamp(window, 0, sequence.end_key - sequence.first_key)
    return tl.where(taken, tl.cdiv(sequence.rows, rule.tile_rows), 0), tl.where(taken, tl.cdiv(keys, rule.step_keys), 0)


@triton.jit
def _survey(batch: Batch, rule: Rule) -> tl.tuple:
    """The steps and the tiles of all sequences that the rule takes, and the steps of the longest tile."""
    all_steps, all_tiles = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    longest = tl.zeros([BLOCK], tl.int32)
    for first in range(0, batch.size, BLOCK):
        tiles, steps = _extent(batch, rule, first + tl.arange(0, BLOCK))
        all_steps += tiles.to(tl.float32) * steps
        all_tiles += tiles
        longest = tl.maximum(longest, steps)
    return tl.sum(all_steps), tl.sum(all_tiles), tl.max(longest)


@triton.jit
def _splits(work: Work, rule: Rule, steps: tl.tensor, items_per_step: tl.tensor) -> tl.tensor:
    splits = steps // rule.min_steps
    share = tl.minimum(steps * items_per_step + 0.001, splits).to(tl.int32)  # rounded down, unless it is all but whole
    return clamp(tl.where(items_per_step > 0, share, splits), rule.min_splits, work.max_splits)


@triton.jit
def _one_wave_will_do(
    batch: Batch, rule: Rule, all_steps: tl.tensor, all_tiles: tl.tensor, longest: tl.tensor
) -> tl.tensor:
    """Whether the tiles are all alike, or else one has most of the work, and the others are too short to split."""
    even = (all_tiles * longest <= 1.125 * all_steps) & (all_tiles <= rule.even_items)
    if ~even & (2 * longest > all_steps):
        longer = 0
        for first in range(0, batch.size, BLOCK):
            steps = _extent(batch, rule, first + tl.arange(0, BLOCK))[1]
            longer += tl.sum((steps.to(tl.float32) * rule.ragged_items > all_steps).to(tl.int32))
        even = longer == 1
    return even & (all_steps <= rule.even_items * EVEN_STEPS)


@triton.jit
def _place(batch: Batch, work: Work, rule: Rule, number: tl.tensor) -> None:
    """Write one sequence's items into the table, behind those of every sequence whose items are longer.

    Every attention kernel waits for this, so it divides no integers by run-time values, which is slow.
    """
    all_steps, all_tiles, longest = _survey(batch, rule)
    even = _one_wave_will_do(batch, rule, all_steps, all_tiles, longest)
    items_per_step = tl.where(even, rule.even_items, rule.ragged_items) / tl.maximum(all_steps, 1.0)

    own_tiles, own_steps = _extent(batch, rule, number)
    own_splits = _splits(work, rule, own_steps, items_per_step)
    before, count = tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    for first in range(0, batch.size, BLOCK):
        others = first + tl.arange(0, BLOCK)
        tiles, steps = _extent(batch, rule, others)
        splits = _splits(work, rule, steps, items_per_step)
        items, longer = tiles.to(tl.int64) * splits, steps.to(tl.int64) * own_splits - own_steps.to(tl.int64) * splits
        before += tl.sum(tl.where((longer > 0) | ((longer == 0) & (others < number)), items, 0))
        count += tl.sum(items)

    # Only overlapping offsets can ask for more than the capacity. Such a batch gets no work at all.
    fits = count <= work.capacity
    own_items = tl.where(fits, own_tiles * own_splits, 0)
    tl.store(entry_of(work, number), before.to(tl.int32))
    tl.store(entry_of(work, number) + 1, tl.where(own_items > 0, own_splits, 0))
    for first in range(0, own_items, BLOCK):
        offsets = first + tl.arange(0, BLOCK)
        tl.store(work.table + HEADER + before + offsets, number, offsets < own_items)
    if number == 0:
        tl.store(work.table + ITEM_COUNT, tl.where(fits, count, 0).to(tl.int32))
        tl.store(work.table + TICKET, 0)


@triton.jit
def _prefill_processors(batch: Batch, rules: tl.tuple, processors: tl.tensor) -> tl.tensor:
    """The processors that prefill needs to end when decode does on the others, its arithmetic hidden by the reads."""
    decode_steps = _survey(batch, rules[0])[0]
    steps, tiles, _ = _survey(batch, rules[1])
    time = tl.maximum(steps + rules[1].job_steps * tiles, 1.0) * rules[1].step_cost
    share = tl.ceil(processors * (time / (time + decode_steps * rules[0].step_cost)))
    rounds = tl.maximum(tl.floor(tiles * batch.kv_heads / share), 1.0)  # a part-filled last round would end late
    return clamp(tl.maximum(share, tl.ceil(tiles * batch.kv_heads / rounds)), 1, processors)


@triton.jit
def schedule(batch: Batch, works: tl.tuple, rules: tl.tuple, processors: tl.tensor, USE_PDL: tl.constexpr) -> None:
    """Axis 0 is the sequence. Axis 1 is the task: place its decode items, place its prefill items, or share the GPU."""
    pdl_wait(USE_PDL)
    for kernel in tl.static_range(2):
        if (tl.program_id(1) == kernel) & (works[kernel].planned != 0):
            _place(batch, works[kernel], rules[kernel], tl.program_id(0))
    if (tl.program_id(1) == 2) & (tl.program_id(0) == 0):
        if works[0].planned != 0:
            tl.store(works[0].table + PROGRAMS, processors)
        if works[1].planned != 0:
            tl.store(works[1].table + PROGRAMS, _prefill_processors(batch, rules, processors))
