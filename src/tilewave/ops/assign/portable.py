"""The `triton` back end of `assign`. One program holds the whole table."""

import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, clamp, entries, row_start
from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.assign import problem as assign_problem
from tilewave.ops.assign.problem import Assign, Assignment
from tilewave.runtime.launch import Launch, Plan, options, power_of_two
from tilewave.target import Target

PAIRS = tl.constexpr(16)  # at once
SHARE_UNIT, REFRESH = tl.constexpr(assign_problem.SHARE_UNIT), tl.constexpr(assign_problem.REFRESH)
NEVER = tl.constexpr(2**31 - 1)


def plan(problem: Assign, target: Target) -> Plan:
    count, (tokens, chosen) = problem.table.shape[1], problem.experts.shape
    tensors = entries(problem.experts), entries(problem.table), entries(problem.counts)
    sizes = tokens * chosen, chosen, count, problem.share, problem.results.fetched.numel
    arguments = (
        *tensors,
        Assignment(*map(entries, problem.results)),
        *sizes,
        max(power_of_two(count), 32),
        target.has_pdl,
    )
    return Plan([Launch("assign", assign, (1,), arguments, options(target, 4))])


@triton.jit
def _at(matrix: Rows, pairs: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return row_start(matrix, (pairs // chosen, pairs % chosen))


@triton.jit
def _first_with(values: tl.tensor, wanted: tl.tensor, indices: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(values == wanted, indices, NEVER), 0)


@triton.jit
def assign(
    experts: Rows,
    table: Rows,
    counts: Rows,
    out: Assignment,
    pairs: tl.tensor,
    chosen: tl.tensor,
    count: tl.tensor,
    share: tl.tensor,
    most: tl.tensor,
    EXPERTS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    every = tl.arange(0, EXPERTS)
    exists, wanted = every < count, tl.zeros([EXPERTS], tl.int32)
    for first in range(0, pairs, PAIRS):
        some = first + tl.arange(0, PAIRS)
        named = tl.load(_at(experts, some, chosen), some < pairs, -1)
        wanted += tl.sum((named[:, None] == every[None, :]).to(tl.int32), 0)
    slot_places, step_places = row_start(table, (every * 0, every)), row_start(table, (every * 0 + 1, every))
    slots, last_used = tl.load(slot_places, exists, -1), tl.load(step_places, exists, 0)

    missing = tl.where(exists & (slots < 0), wanted, 0)
    idle = tl.where((slots >= 0) & (wanted == 0), last_used, NEVER)
    now = tl.max(last_used, 0) + 1
    misses = tl.sum((missing > 0).to(tl.int32), 0)
    fetches = tl.maximum((misses + 1) * share // SHARE_UNIT, (now % REFRESH == 0).to(tl.int32))
    fetches = tl.minimum(tl.minimum(fetches, tl.minimum(misses, most)), tl.sum((idle < NEVER).to(tl.int32), 0))
    both = tl.arange(0, 2)
    totals = row_start(counts, (both,))
    added = tl.load(totals) + tl.where(both == 0, pairs - tl.sum(missing, 0), pairs)
    for index in range(fetches):
        expert, evicted = _first_with(missing, tl.max(missing, 0), every), _first_with(idle, tl.min(idle, 0), every)
        slot = tl.max(tl.where(every == evicted, slots, -1), 0)
        slots = tl.where(every == expert, slot, tl.where(every == evicted, -1, slots))
        missing, idle = tl.where(every == expert, 0, missing), tl.where(every == evicted, NEVER, idle)
        tl.store(row_start(out.fetched, (index,)), expert)
        tl.store(row_start(out.fetched_slots, (index,)), slot)
    for first in range(fetches, most, PAIRS):
        rest = first + tl.arange(0, PAIRS)
        tl.store(row_start(out.fetched, (rest,)), tl.full([PAIRS], -1, tl.int32), rest < most)
        tl.store(row_start(out.fetched_slots, (rest,)), tl.full([PAIRS], -1, tl.int32), rest < most)

    tl.debug_barrier()  # every thread has read what is now overwritten
    tl.store(totals, added)
    tl.store(slot_places, slots, exists)
    tl.store(step_places, tl.where(wanted > 0, now, last_used), exists)
    tl.debug_barrier()
    for first in range(0, pairs, EXPERTS):
        block = first + every
        asked = clamp(tl.load(_at(experts, block, chosen), block < pairs, 0), 0, count - 1)
        found = tl.load(row_start(table, (asked * 0, asked)))
        tl.store(_at(out.slots, block, chosen), found, block < pairs)
        tl.store(_at(out.on_host, block, chosen), tl.where(found < 0, asked, -1), block < pairs)
