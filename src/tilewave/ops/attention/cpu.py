"""The `cpu` back end of paged attention.

An item is a tile of one sequence's queries with the query heads of one KV head, against one split of the keys. A row
is one query of one head. Keys come a block at a time, and are decoded once for all the rows.
"""

import math
from typing import Any, NamedTuple

import torch

from tilewave.kernels.cpu import cache_rows, maths
from tilewave.ops.attention.problem import MAX_TOKENS, Attention
from tilewave.runtime.cpu import ir
from tilewave.runtime.cpu.arrays import Array, Lanes, local, unravel, vectors
from tilewave.runtime.cpu.ir import Value, Variable, each, fma, when, where
from tilewave.runtime.cpu.tasks import CpuPlan, Fixed, Share, Task, over_rows
from tilewave.runtime.launch import ceil_div
from tilewave.runtime.tensor_spec import TensorSpec

_MOST_ROWS = 64  # of an item
_ITEMS = 64  # that keys are split for
_FEWEST_ITEMS = 16
_LEAST_SPLIT = 128  # keys


class Sequences(NamedTuple):
    count: Any
    block_table: Any
    seq_lens: Any
    cu_seqlens: Any
    q_start: Any
    kv_start: Any
    max_keys: Any


class Tiling(NamedTuple):
    queries: Any  # of a tile
    heads: Any  # of a tile, mostly the whole group
    splits: Any


class Scores(NamedTuple):
    left: Any
    right: Any
    scale: Any
    k_scales: Any
    softcap: Any


class Results(NamedTuple):
    out: Any
    lse: Any
    sinks: Any
    v_scale: Any
    v_scales: Any


def declines(problem: Attention) -> str:
    if problem.layout != "paged":
        return "it serves only a paged KV cache, and PyTorch's own kernel serves the rest"
    return "it takes no tree mask and no ALiBi" if problem.tree_mask or problem.alibi_slopes else ""


def plan(problem: Attention) -> CpuPlan:
    if not problem.out.numel or not problem.batch:
        return CpuPlan([])
    heads = min(problem.group, _MOST_ROWS)
    if not problem.varlen_queries and problem.max_keys <= 2 * _LEAST_SPLIT:  # too few keys to share out
        heads = min(heads, ceil_div(problem.batch * problem.q.shape[2], _FEWEST_ITEMS))
    queries = _MOST_ROWS // heads
    tiles = problem.batch + (problem.q.shape[1] - 1) // queries if problem.varlen_queries else problem.batch
    items = tiles * problem.kv_heads * ceil_div(problem.group, heads)
    splits = problem.num_splits or max(min(_ITEMS // items, problem.max_keys // _LEAST_SPLIT), 1)
    splits = 1 if problem.batch_invariant else splits
    lengths = problem.seq_lens, problem.cu_seqlens_q, problem.q_start, problem.kv_start, problem.max_keys
    sequences = Sequences(problem.batch, problem.block_table, *lengths)
    scores = Scores(
        problem.left, problem.right, float(problem.scale), problem.k_scale_tensor, float(problem.softcap) or None
    )
    results = Results(problem.out, problem.lse, problem.sinks, float(problem.v_scale), problem.v_scale_tensor)
    # Each split leaves a row's weighted values, then its largest score and the sum of its weights.
    parts = TensorSpec.new("parts", (*problem.out.shape[:3], splits, problem.value_size + 2), torch.float32)
    sizes = Fixed(problem.head_size), Fixed(problem.value_size)
    arguments = sequences, Tiling(queries, heads, splits), scores, problem.q, problem.k, problem.v, *sizes
    detail = f"{min(queries, problem.q.shape[1])} queries x {heads} heads each"
    if splits == 1:
        return CpuPlan([Task(attend, items, (*arguments, results), detail)])
    rows, row_size = math.prod(parts.shape[:3]), splits * problem.value_size
    return CpuPlan(
        [
            Task(attend, items * splits, (*arguments, parts), f"{detail}, in {splits} splits"),
            over_rows(combine, rows, row_size, problem.cu_seqlens_q, parts, sizes[1], problem.group, results),
        ],
        [parts],
    )


class _Tile(NamedTuple):
    sequence: Value
    outer: Value  # with `first`, where its queries lie in q
    first: Value
    queries: Value
    position: Value  # of the first
    first_key: Value  # of the sequence
    end_key: Value


def _find_tile(number: Value, sequences: Sequences, size: Value, tokens: Value) -> _Tile:
    """One beyond the last has no queries."""
    zero = ir.constant(0, "i64")
    sequence, outer, begin, length, skipped = number, number, zero, zero + 1, zero
    if cu_seqlens := sequences.cu_seqlens:

        def bounds(index: Value) -> tuple[Value, Value]:
            first = ir.clamp(cu_seqlens[index], 0, tokens)
            return first, ir.clamp(cu_seqlens[index + 1], first, tokens) - first

        index, left = Variable(0), Variable(number)
        with ir.repeat(lambda: (index.value < sequences.count - 1) & (left.value * size >= bounds(index.value)[1])):
            left.value -= (bounds(index.value)[1] + size - 1) // size
            index.value += 1
        sequence, outer, skipped = index.value, zero, left.value * size
        begin, length = bounds(sequence)
    keys = ir.clamp(sequences.seq_lens[sequence], 0, sequences.max_keys)
    position = keys - length
    if sequences.q_start:
        position = ir.clamp(sequences.q_start[sequence], -2 * MAX_TOKENS, 2 * MAX_TOKENS)
    first_key = ir.clamp(sequences.kv_start[sequence], 0, keys) if sequences.kv_start else zero
    return _Tile(
        sequence, outer, begin + skipped, ir.minimum(length - skipped, size), position + skipped, first_key, keys
    )


def attend(
    item: Value,
    sequences: Sequences,
    tiling: Tiling,
    rule: Scores,
    q: Array,
    k: cache_rows.Cache,
    v: cache_rows.Cache,
    head_size: int,
    value_size: int,
    results: Results | Array,
) -> None:
    width, kv_heads = ir.isa().lanes, k.shape[2]
    group, block = q.shape[2] // kv_heads, 64 if max(head_size, value_size) <= 64 else 32
    number, split, kv_head, part = unravel(
        item, (0, tiling.splits, kv_heads, (group + tiling.heads - 1) // tiling.heads)
    )
    tile = _find_tile(number, sequences, tiling.queries, q.shape[1])
    ir.return_if(tile.queries <= 0)
    first_head, heads = kv_head * group + part * tiling.heads, ir.minimum(group - part * tiling.heads, tiling.heads)

    padded_head, padded_value = (size + -size % width for size in (head_size, value_size))
    queries, sums = local(_MOST_ROWS, padded_head), local(_MOST_ROWS, padded_value)
    peaks, totals, weights = local(_MOST_ROWS), local(_MOST_ROWS, width), local(_MOST_ROWS, block)
    rescales, decoded = local(_MOST_ROWS), local(block, max(padded_head, padded_value))
    scale = rule.scale * rule.k_scales[kv_head] if rule.k_scales else rule.scale
    for query in each(0, tile.queries):
        for head in each(0, heads):
            row = query * heads + head
            for lanes in vectors(head_size):
                queries[row, Lanes(lanes.start, width)] = (
                    q[tile.outer, tile.first + query, first_head + head, lanes] * scale
                )
            for lanes in vectors(padded_value):
                sums[row, lanes] = 0.0
            peaks[row], totals[row, Lanes(0, width)] = -math.inf, 0.0

    def seen(first_query: Value | int, last_query: Value) -> tuple[Value, Value]:
        low, high = tile.position + first_query - rule.left, tile.position + last_query + rule.right + 1
        return ir.maximum(low, tile.first_key), ir.minimum(high, tile.end_key)

    low, high = seen(0, tile.queries - 1)
    first_block = low // block
    blocks = where(high > low, (high + block - 1) // block - first_block, 0)
    for index in Share(blocks, tiling.splits).of(split):
        start = (first_block + index) * block
        stored = ir.maximum(low - start, 0), ir.minimum(high - start, block)
        _decode(k, head_size, sequences.block_table[tile.sequence], kv_head, start, stored, high, decoded)
        for query in each(0, tile.queries):
            first, end = (ir.clamp(edge - start, 0, block) for edge in seen(query, query))
            for row in each(query * heads, (query + 1) * heads):
                score(queries[row], decoded, first, end, rule.softcap, weights[row])
                rescales[row] = soften(weights[row], peaks, row, totals[row])
        _decode(v, value_size, sequences.block_table[tile.sequence], kv_head, start, stored, high, decoded)
        for query in each(0, tile.queries):
            first, end = (ir.clamp(edge - start, 0, block) for edge in seen(query, query))
            for row in each(query * heads, (query + 1) * heads):
                add_values(weights[row], decoded, first, end, rescales[row], sums[row])

    for query in each(0, tile.queries):
        for head in each(0, heads):
            row, place = query * heads + head, (tile.outer, tile.first + query, first_head + head)
            total = maths.across(totals[row, Lanes(0, width)])
            if isinstance(results, Results):
                _finish(sums[row], peaks[row], total, value_size, place, kv_head, results)
            else:
                part_of_row = results[(*place, split)]
                for lanes in vectors(value_size):
                    part_of_row[lanes] = sums[row, lanes]
                part_of_row[value_size], part_of_row[value_size + 1] = peaks[row], total


def _decode(
    cache: cache_rows.Cache,
    size: int,
    pages: Array,
    head: Value,
    start: Value,
    stored: tuple[Value, Value],
    end: Value,
    out: Array,
) -> None:
    """The `stored` keys or values of a block, while those of the next block are asked for."""
    block, page_size, key = out.shape[0], cache.shape[1], Variable(stored[0])

    def page_of(position: Value) -> Value:
        return ir.clamp(pages[position // page_size], 0, cache.shape[0] - 1)

    with ir.repeat(lambda: key.value < stored[1]):
        first = key.value
        page, offset = page_of(start + first), (start + first) % page_size
        later, count = (
            page_of(ir.minimum(start + first + block, end - 1)),
            ir.minimum(stored[1] - first, page_size - offset),
        )
        for step in each(0, count):
            cache_rows.prefetch(cache, (later, offset + step, head), size)
            cache_rows.read(cache, (page, offset + step, head), size, out[first + step])
        key.value += count


def score(query: Array, keys: Array, first: Value, end: Value, softcap: Value | None, out: Array) -> None:
    """A row's scores with a block's keys. Those outside [first, end) get minus infinity, whatever their keys hold."""
    width = ir.isa().lanes
    for lanes in vectors(keys.shape[0]):
        out[lanes] = -math.inf
        with when((end > lanes.start) & (first < lanes.start + width)):
            products = [Variable(maths.zeros()) for _ in range(width)]
            for channels in vectors(query.shape[0]):
                for key, product in enumerate(products):
                    product.value = fma(query[channels], keys[lanes.start + key, channels], product.value)
            scores = maths.across_each([product.value for product in products])
            if softcap is not None:
                scores = maths.tanh(scores / softcap) * softcap
            out[lanes] = where((lanes.indices >= first.to("i32")) & (lanes.indices < end.to("i32")), scores, -math.inf)


def soften(scores: Array, peaks: Array, row: Value, total: Array) -> Value:
    """Turn a row's scores into weights, and return the factor for what it has summed so far."""
    width, before = ir.isa().lanes, peaks[row]
    registers = [Lanes(start, width) for start in range(0, scores.shape[0], width)]
    highest = before.spread(width)
    for lanes in registers:
        highest = ir.maximum(scores[lanes], highest)
    peaks[row] = peak = maths.across(highest, ir.maximum)
    offset = where(peak > -math.inf, peak, 0.0)
    rescale = maths.exp(before - offset)
    summed = total[registers[0]] * rescale
    for lanes in registers:
        scores[lanes] = weight = maths.exp(scores[lanes] - offset)
        summed += weight
    total[registers[0]] = summed
    return rescale


def add_values(weights: Array, values: Array, first: Value, end: Value, rescale: Value, sums: Array) -> None:
    """Even and odd keys are summed apart, so that enough sums are under way at once."""
    size, most = sums.shape[0], 4 * ir.isa().lanes
    width = next(width for width in range(most, 0, -ir.isa().lanes) if size % width == 0)
    for lanes in vectors(size, width):
        even, odd = Variable(sums[lanes] * rescale), Variable(maths.zeros(width))
        for key in each(first, end - 1, 2):
            even.value = fma(values[key, lanes], weights[key], even.value)
            odd.value = fma(values[key + 1, lanes], weights[key + 1], odd.value)
        with when((end > first) & (end - first & 1).differs(0)):
            even.value = fma(values[end - 1, lanes], weights[end - 1], even.value)
        sums[lanes] = even.value + odd.value


def _finish(
    sums: Array, peak: Value, total: Value, size: int, place: tuple[Value, ...], kv_head: Value, results: Results
) -> None:
    factor = results.v_scale * results.v_scales[kv_head] if results.v_scales else results.v_scale
    if results.sinks:
        sink, scores_peak = results.sinks[place[2]], peak
        peak = ir.maximum(sink, peak)
        offset = where(peak > -math.inf, peak, 0.0)
        rescale = maths.exp(scores_peak - offset)
        factor, total = factor * rescale, fma(total, rescale, maths.exp(sink - offset))
    factor /= where(total.equals(0.0), 1.0, total)
    for lanes in vectors(size):
        results.out[(*place, lanes)] = sums[lanes] * factor
    if results.lse:
        results.lse[place] = peak + ir.call("logf", "float", 0, total)


def combine(
    item: Value, share: Share, cu_seqlens: Array | None, parts: Array, size: int, group: Value, results: Results
) -> None:
    sums = local(size)
    for index in share.of(item):
        place = unravel(index, parts.shape[:3])
        splits, is_real = parts[place], ir.constant(1, "i1")
        if cu_seqlens:  # no split has written anything for padding
            is_real = (place[1] >= cu_seqlens[0]) & (place[1] < cu_seqlens[cu_seqlens.shape[0] - 1])
        with when(is_real):
            peak, total = Variable(ir.constant(-math.inf, "float")), Variable(ir.constant(0, "float"))
            for split in each(0, splits.shape[0]):
                peak.value = ir.maximum(splits[split, size], peak.value)
            for lanes in vectors(size):
                sums[lanes] = 0.0
            for split in each(0, splits.shape[0]):
                weight = maths.exp(splits[split, size] - where(peak.value > -math.inf, peak.value, 0.0))
                total.value = fma(splits[split, size + 1], weight, total.value)
                for lanes in vectors(size):
                    sums[lanes] = fma(splits[split, lanes], weight, sums[lanes])
            _finish(sums, peak.value, total.value, size, place, place[2] // group, results)
