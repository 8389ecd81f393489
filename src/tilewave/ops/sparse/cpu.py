"""The `cpu` back end of `sparse_attention`. An item is one query with some of the heads of one KV head."""

import math

from tilewave.kernels.cpu import cache_rows, maths
from tilewave.ops.attention.cpu import add_values, score, soften
from tilewave.ops.sparse.problem import SparseAttention
from tilewave.runtime.cpu import ir
from tilewave.runtime.cpu.arrays import Array, Lanes, local, unravel, vectors
from tilewave.runtime.cpu.ir import Value, Variable, each, when, where
from tilewave.runtime.cpu.tasks import CpuPlan, Fixed, Task
from tilewave.runtime.launch import ceil_div

_MOST_HEADS = 64
_FEWEST_ITEMS = 8
_KEYS = 32  # that are decoded together


def plan(problem: SparseAttention) -> CpuPlan:
    if not problem.out.numel:
        return CpuPlan([])
    tokens, all_heads, size = problem.q.shape
    heads = min(problem.group, _MOST_HEADS, ceil_div(tokens * all_heads, _FEWEST_ITEMS))
    arrays = problem.q, problem.k, problem.v, problem.slots, problem.out
    arguments = *arrays, heads, float(problem.scale), Fixed(size), Fixed(problem.out.shape[2])
    return CpuPlan([Task(attend, tokens * problem.kv_heads * ceil_div(problem.group, heads), arguments)])


def attend(
    item: Value,
    q: Array,
    k: cache_rows.Cache,
    v: cache_rows.Cache,
    slots: Array,
    out: Array,
    most_heads: Value,
    scale: Value,
    head_size: int,
    value_size: int,
) -> None:
    (pages, page_size, kv_heads), width = k.shape[:3], ir.isa().lanes
    group, register, zero = q.shape[1] // kv_heads, Lanes(0, width), ir.constant(0, "i64")
    token, kv_head, part = unravel(item, (0, kv_heads, (group + most_heads - 1) // most_heads))
    first_head, heads = kv_head * group + part * most_heads, ir.minimum(group - part * most_heads, most_heads)

    padded_head, padded_value = (size + -size % width for size in (head_size, value_size))
    queries, sums = local(_MOST_HEADS, padded_head), local(_MOST_HEADS, padded_value)
    peaks, totals, weights = local(_MOST_HEADS), local(_MOST_HEADS, width), local(_KEYS)
    keys, values = local(_KEYS, padded_head), local(_KEYS, padded_value)
    for head in each(0, heads):
        for lanes in vectors(head_size):
            queries[head, Lanes(lanes.start, width)] = q[token, first_head + head, lanes] * scale
        for lanes in vectors(padded_value):
            sums[head, lanes] = 0.0
        peaks[head], totals[head, register] = -math.inf, 0.0

    for start in each(0, slots.shape[1], _KEYS):
        count = Variable(0)
        for index in each(start, ir.minimum(start + _KEYS, slots.shape[1])):
            slot = slots[token, index]
            with when((slot >= 0) & (slot < pages * page_size)):
                row = slot // page_size, slot % page_size, kv_head
                cache_rows.read(k, row, head_size, keys[count.value])
                cache_rows.read(v, row, value_size, values[count.value])
                count.value += 1
        with when(count.value > 0):
            for head in each(0, heads):
                score(queries[head], keys, zero, count.value, None, weights)
                add_values(weights, values, zero, count.value, soften(weights, peaks, head, totals[head]), sums[head])

    for head in each(0, heads):
        total = maths.across(totals[head, register])
        for lanes in vectors(value_size):
            out[token, first_head + head, lanes] = sums[head, lanes] / where(total.equals(0.0), 1.0, total)
