"""The `triton` back end of `merge_attention`."""

import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, entries, load_rows, row_start, rows, store_rows, unravel
from tilewave.kernels.numbers import NEG_INF, decode
from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.attention.softmax import finite
from tilewave.ops.merge.problem import Merge
from tilewave.runtime.launch import Launch, Plan, ceil_div, options, power_of_two
from tilewave.target import Target


def plan(problem: Merge, target: Target) -> Plan:
    out, lse = problem.results
    channels = min(power_of_two(out.shape[-1]), 512)
    block = min(1024 // channels, 64)
    grid = (ceil_div(lse.numel, block), max(1, ceil_div(out.shape[-1], channels)))
    parts = tuple(map(rows, problem.outs)), tuple(map(entries, problem.lses)), entries(problem.sinks)
    arguments = (*parts, rows(out), lse, lse.shape, lse.numel, out.shape[-1], block, channels, target.has_pdl)
    return Plan([Launch("merge", merge, grid, arguments, options(target, 4), f"{block} rows x {channels} channels")])


@triton.jit
def merge(
    outs: tl.tuple,
    lses: tl.tuple,
    sinks: Rows,
    out: Rows,
    lse: tl.tensor,
    shape: tl.tuple,
    count: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    valid, place = row < count, unravel(row, shape)
    row_max, row_sum = tl.full([ROWS], NEG_INF, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        row_max = decode(tl.load(row_start(sinks, (place[len(shape) - 1],))), tl.float32)
        row_sum += 1.0
    summed = tl.zeros([ROWS, CHANNELS], tl.float32)
    for part in tl.static_range(len(outs)):
        part_lse = tl.load(row_start(lses[part], place), valid, NEG_INF)
        # A part that saw no key is not read, so it may hold anything.
        values = load_rows(outs[part], row_start(outs[part], place), part_lse != NEG_INF, channels, SIZE)
        new_max = tl.maximum(row_max, part_lse)
        weight, rescale = tl.exp(part_lse - finite(new_max)), tl.exp(row_max - finite(new_max))
        summed = summed * rescale[:, None] + decode(values, tl.float32) * weight[:, None]
        row_max, row_sum = new_max, row_sum * rescale + weight
    tl.store(lse + row, row_max + tl.log(row_sum), valid)
    store_rows(
        out, row_start(out, place), valid, channels, SIZE, summed / tl.where(row_sum == 0, 1.0, row_sum)[:, None]
    )
