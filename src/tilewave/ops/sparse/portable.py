"""The `triton` back end of `sparse_attention`.

No two queries share their keys, so a tile's rows are the heads of one query and one KV head. Where queries are few,
each one's keys are split among programs, and `combine` merges them in a fixed order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, entries, load_floats, load_rows, row_start, rows, store_rows, unravel
from tilewave.kernels.blocks import load_blocks
from tilewave.kernels.dequantize import Planes, stored
from tilewave.kernels.numbers import LOG2_E, NEG_INF, operand, stored_operand
from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.sparse.problem import SparseAttention
from tilewave.runtime.launch import Launch, Plan, ceil_div, options, power_of_two
from tilewave.runtime.tensor_spec import QTensorSpec, TensorSpec
from tilewave.target import Target

HEADS = tl.constexpr(16)  # of a tile
MAX_SPLITS = tl.constexpr(32)
_COMBINED = tl.constexpr(64)  # channels
_SCANNED = tl.constexpr(512)  # slots


class Cache(NamedTuple):
    data: Planes  # or Rows
    quantized: tl.constexpr
    size: tl.constexpr
    width: tl.constexpr  # the channels that are read at once


class Counts(NamedTuple):
    page_size: tl.tensor
    slots: tl.tensor  # of the KV cache
    keys: tl.tensor  # of a query
    split_keys: tl.tensor
    kv_heads: tl.tensor
    group: tl.tensor


def plan(problem: SparseAttention, target: Target) -> Plan:
    (tokens, heads, value_size), keys = problem.out.shape, problem.slots.shape[1]
    (step, warps, stages), key_width, value_width = _tile(problem, target)
    k, v = _cache(problem.k, key_width), _cache(problem.v, value_width)
    tiles = tokens * problem.kv_heads * ceil_div(problem.group, HEADS.value) * ceil_div(value_size, v.width.value)
    splits = max(min(2 * target.processors // max(tiles, 1), ceil_div(keys, step), MAX_SPLITS.value), 1)
    split_keys = ceil_div(keys, splits * step) * step
    counts = Counts(problem.k.shape[1], problem.slot_count, keys, split_keys, problem.kv_heads, problem.group)

    # Each split leaves its own result, and the logarithm of its weights' sum.
    parts = TensorSpec.new("parts", (tokens, heads, splits * (splits > 1), value_size), torch.float32)
    sums = TensorSpec.new("sums", parts.shape[:3], torch.float32)
    operands = rows(problem.q), k, v, entries(problem.slots), rows(problem.out), rows(parts), entries(sums)
    arguments = *operands, counts, problem.scale * LOG2_E.value, step, target.has_pdl
    settings, detail = (
        options(target, warps, stages, resident=max(8 // warps, 1)),
        f"{HEADS.value} heads x {step} keys, in {splits} splits",
    )
    merging = tokens * heads * (splits > 1), ceil_div(value_size, _COMBINED.value)
    merged = *operands[4:], heads, splits, value_size, target.has_pdl
    launches = [
        Launch("sparse", sparse, (tiles, splits), arguments, settings, detail, problem.q.dtype.itemsize == 2),
        Launch("combine", combine, merging, merged, options(target, 4)),
    ]
    return Plan(launches, [parts, sums])


def _tile(problem: SparseAttention, target: Target) -> tuple[tuple[int, int, int], int, int]:
    """The keys of a step, the warps and the stages; and the channels of K and of V that are read at once."""
    if target.is_amd or problem.q.dtype.itemsize > 2:
        return (32, 4, 1), 64, 128
    if problem.k.shape[3] > 256 or any(isinstance(cache, QTensorSpec) for cache in (problem.k, problem.v)):
        return (64, 4, 1), 128, 256
    is_few = problem.q.shape[0] * problem.kv_heads <= 2 * target.processors
    return (64, 8, 3) if is_few and target.family == "hopper" else (64, 4, 2), 256, 256


def _cache(spec: TensorSpec, most: int) -> Cache:
    size = spec.shape[3]
    constants = isinstance(spec, QTensorSpec), size, min(max(power_of_two(size), 32), most)
    return Cache(stored(spec), *map(tl.constexpr, constants))


@triton.jit
def _gather(cache: Cache, place: tl.tuple, valid: tl.tensor, first: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """[keys, channels from `first`]."""
    if cache.quantized:
        return load_blocks(cache.data, place, valid, first, cache.width, cache.size, dtype)
    else:
        channels = first + tl.arange(0, cache.width)
        return stored_operand(load_rows(cache.data, row_start(cache.data, place), valid, channels, cache.size), dtype)


@triton.jit
def _end_of_list(slots: Rows, token: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Early in a sequence, most of a query's list is -1."""
    ends = tl.zeros([_SCANNED], tl.int32)
    for start in range(0, length, _SCANNED):
        listed = start + tl.arange(0, _SCANNED)
        ends = tl.where(tl.load(row_start(slots, (token, listed)), listed < length, -1) < 0, ends, listed + 1)
    return tl.max(ends)


@triton.jit
def sparse(
    q: Rows,
    k: Cache,
    v: Cache,
    slots: Rows,
    out: Rows,
    parts: Rows,
    sums: Rows,
    counts: Counts,
    scale: tl.tensor,
    STEP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    dtype: tl.constexpr = q.base.dtype.element_ty
    tiles = (0, counts.kv_heads, tl.cdiv(counts.group, HEADS), (v.size + v.width - 1) // v.width)
    token, kv_head, tile, part = unravel(tl.program_id(0), tiles)
    in_group, split = tile * HEADS + tl.arange(0, HEADS), tl.program_id(1)
    heads, is_head = kv_head * counts.group + in_group, in_group < counts.group
    peak, total = tl.full([HEADS], NEG_INF, tl.float32), tl.zeros([HEADS], tl.float32)
    summed = tl.zeros([HEADS, v.width], tl.float32)
    first, end = split * counts.split_keys, tl.minimum((split + 1) * counts.split_keys, counts.keys)
    if tl.num_programs(1) == 1:
        end = _end_of_list(slots, token, end)
    CHUNKS: tl.constexpr = (k.size + k.width - 1) // k.width
    if CHUNKS == 1:
        queries = operand(load_rows(q, row_start(q, (token, heads)), is_head, tl.arange(0, k.width), k.size), dtype)
    for start in range(first, end, STEP):
        listed = start + tl.arange(0, STEP)
        slot = tl.load(row_start(slots, (token, listed)), listed < counts.keys, -1)
        valid = (slot >= 0) & (slot < counts.slots)
        slot = tl.where(valid, slot, 0).to(tl.int32)
        place = (slot // counts.page_size, slot % counts.page_size, kv_head)
        scores = tl.zeros([HEADS, STEP], tl.float32)
        if CHUNKS == 1:
            scores = tl.dot(queries, tl.trans(_gather(k, place, valid, 0, dtype)), scores, input_precision="ieee")
        else:
            for chunk in range(CHUNKS):
                channels = chunk * k.width + tl.arange(0, k.width)
                some = operand(load_rows(q, row_start(q, (token, heads)), is_head, channels, k.size), dtype)
                keys = _gather(k, place, valid, chunk * k.width, dtype)
                scores = tl.dot(some, tl.trans(keys), scores, input_precision="ieee")
        scores = tl.where(valid[None, :], scores * scale, NEG_INF)
        highest = tl.maximum(peak, tl.max(scores, 1))
        offset = tl.where(highest == NEG_INF, 0.0, highest)
        weights, rescale = tl.exp2(scores - offset[:, None]), tl.exp2(peak - offset)
        peak, total = highest, total * rescale + tl.sum(weights, 1)
        values = _gather(v, place, valid, part * v.width, dtype)
        summed = tl.dot(operand(weights, dtype), values, summed * rescale[:, None], input_precision="ieee")

    total, channels = tl.where(total == 0, 1.0, total), part * v.width + tl.arange(0, v.width)
    if tl.num_programs(1) == 1:
        store_rows(out, row_start(out, (token, heads)), is_head, channels, v.size, summed / total[:, None])
    else:
        store_rows(parts, row_start(parts, (token, heads, split)), is_head, channels, v.size, summed / total[:, None])
        tl.store(row_start(sums, (token, heads, split)), peak + tl.log2(total), is_head & (part == 0))


@triton.jit
def combine(
    out: Rows, parts: Rows, sums: Rows, heads: tl.tensor, splits: tl.tensor, SIZE: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    pdl_wait(USE_PDL)
    token, head, split = tl.program_id(0) // heads, tl.program_id(0) % heads, tl.arange(0, MAX_SPLITS)
    channels, one = tl.program_id(1) * _COMBINED + tl.arange(0, _COMBINED), tl.arange(0, 1)
    logarithms = tl.load(row_start(sums, (token, head, split)), split < splits, NEG_INF)
    peak = tl.max(logarithms)
    weights = tl.exp2(logarithms - tl.where(peak == NEG_INF, 0.0, peak))
    values = load_floats(parts, (token, head, split), split < splits, channels, SIZE) * weights[:, None]
    merged = tl.sum(values, 0, keep_dims=True) / tl.maximum(tl.sum(weights), 1.0)
    store_rows(out, row_start(out, (token, head + one)), one == 0, channels, SIZE, merged)
