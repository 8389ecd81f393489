"""The kernels for many tokens: `group` sorts the pairs into tiles of one expert each, and `grouped_gemm` multiplies.

An expert's tiles begin at (the pairs of earlier experts) // ROWS + (its number). That leaves each one room, and needs
only one count, so the experts are sorted side by side. A popular expert has more tiles, and so more programs.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, load_columns, load_rows, row_start, store_rows
from tilewave.kernels.blocks import load_blocks
from tilewave.kernels.dequantize import Planes
from tilewave.kernels.numbers import decode, operand, stored_operand
from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.linear.gemm import apply_gate

EMPTY = tl.constexpr(-1)  # a place of no pair, or a tile of no expert


class Choices(NamedTuple):
    experts: Rows  # [T, A]
    pairs: tl.tensor
    chosen: tl.tensor  # A
    count: tl.tensor  # E, which also stands for any expert that does not exist


class Groups(NamedTuple):
    order: tl.tensor  # [tiles, rows]: the pair in each place
    tile_experts: tl.tensor  # [tiles]
    rows: tl.constexpr


@triton.jit
def load_experts(choices: Choices, pairs: tl.tensor) -> tl.tensor:
    """Each pair's expert; past the last pair, one more than any."""
    inside = pairs < choices.pairs
    experts = tl.load(row_start(choices.experts, (pairs // choices.chosen, pairs % choices.chosen)), inside, 0)
    known = tl.where((experts >= 0) & (experts < choices.count), experts, choices.count).to(tl.int32)
    return tl.where(inside, known, choices.count + 1)


@triton.jit
def group(choices: Choices, groups: Groups, BLOCK: tl.constexpr, USE_PDL: tl.constexpr) -> None:
    """A program places one expert's pairs, in their own order."""
    pdl_wait(USE_PDL)
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.zeros([BLOCK], tl.int32)
    for first in range(0, choices.pairs, BLOCK):
        earlier += (load_experts(choices, first + lanes) < expert).to(tl.int32)
    before = tl.sum(earlier)
    start = (before // groups.rows + expert) * groups.rows

    count = 0
    for first in range(0, choices.pairs, BLOCK):
        is_chosen = load_experts(choices, first + lanes) == expert
        tl.store(groups.order + start + count + tl.cumsum(is_chosen.to(tl.int32)) - 1, first + lanes, is_chosen)
        count += tl.sum(is_chosen.to(tl.int32))

    end = ((before + count) // groups.rows + expert + 1) * groups.rows
    for first in range(start, end, BLOCK):
        places = first + lanes
        unused = places >= start + count
        tl.store(groups.order + places, EMPTY, unused & (places < end))
        leads = (places % groups.rows == 0) & (places < end)
        tl.store(groups.tile_experts + places // groups.rows, tl.where(unused, EMPTY, expert), leads)


@triton.jit
def grouped_gemm(
    x: Rows,
    weight: Planes,  # or Rows
    bias: Rows,
    out: Rows,
    choices: Choices,
    groups: Groups,
    inputs: tl.tensor,  # this and the next count the units below, which shows the compiler that rows are whole vectors
    outputs: tl.tensor,
    INPUT_UNIT: tl.constexpr,
    OUTPUT_UNIT: tl.constexpr,
    QUANTIZED: tl.constexpr,
    GATE: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """With a gate, the first half of a tile's lines are gate rows, and the second half their up rows."""
    pdl_wait(USE_PDL)
    dtype: tl.constexpr = x.base.dtype.element_ty
    WIDTH: tl.constexpr = COLUMNS if GATE is None else COLUMNS // 2
    size, end = inputs * INPUT_UNIT, outputs * OUTPUT_UNIT
    across = tl.cdiv(end, WIDTH)
    tile, first = tl.program_id(0) // across, tl.program_id(0) % across * WIDTH
    expert = tl.load(groups.tile_experts + tile)
    if expert != EMPTY:
        pairs = tl.load(groups.order + tile * groups.rows + tl.arange(0, groups.rows))
        starts = row_start(x, (pairs // choices.chosen, pairs % choices.chosen))
        lines = tl.arange(0, COLUMNS)
        weight_rows = tl.minimum(first + lines % WIDTH, end - 1) + lines // WIDTH * end
        exists = expert < choices.count
        sums = tl.zeros([COLUMNS, groups.rows], tl.float32)
        for step in range(tl.where(exists, tl.cdiv(size, STEP), 0)):
            channels = tl.arange(0, STEP) + step * STEP
            part = load_columns(x, starts, pairs != EMPTY, channels, size)
            if QUANTIZED:
                weights = load_blocks(weight, (expert, weight_rows), lines >= 0, step * STEP, STEP, size, dtype)
            else:
                weights = stored_operand(
                    load_rows(weight, row_start(weight, (expert, weight_rows)), None, channels, size), dtype
                )
            sums = tl.dot(weights, operand(part, dtype), sums, input_precision="ieee")

        if bias is not None:
            biases = tl.load(row_start(bias, (expert, weight_rows)), exists & (lines >= 0), 0.0)
            sums += decode(biases, tl.float32)[:, None]
        values = sums if GATE is None else apply_gate(sums, GATE)
        store_rows(out, row_start(out, (pairs,)), pairs != EMPTY, first + tl.arange(0, WIDTH), end, tl.trans(values))
