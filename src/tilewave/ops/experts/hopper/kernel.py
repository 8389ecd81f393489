"""The kernels. A tile's unused rows hold anything, and reach only sums that are not stored."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from tilewave.kernels.addressing import Rows, elements, load_rows, row_start
from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.experts.gemv import of_expert
from tilewave.ops.experts.grouped import EMPTY, Choices, Groups
from tilewave.ops.linear.epilogue import Matrix, Output
from tilewave.ops.linear.gemm import Work
from tilewave.ops.linear.hopper.kernel import Sources, multiply_tile
from tilewave.ops.linear.tile_epilogue import Place


@triton.jit
def gather(
    x: Rows, out: Rows, choices: Choices, groups: Groups, units: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """Copy each pair's row of x to its place, since TMA reads only rows that follow one another."""
    pdl_wait(True)
    places, channels = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    pairs = tl.load(groups.order + places)
    starts = row_start(x, (pairs // choices.chosen, pairs % choices.chosen))
    values = load_rows(x, starts, pairs != EMPTY, channels, units * 32)
    inside = (pairs != EMPTY)[:, None] & (channels < units * 32)[None, :]
    tl.store(elements(out, row_start(out, (places,)), channels), values, inside)


@gluon.jit
def expert_gemm_hopper(
    x_0: tma.tensor_descriptor,
    x_1: tma.tensor_descriptor,
    x_2: tma.tensor_descriptor,
    low: tma.tensor_descriptor,
    high: tma.tensor_descriptor,
    matrix: Matrix,
    choices: Choices,
    groups: Groups,
    work: Work,
    output: Output,
    STAGES: gl.constexpr,
) -> None:
    """`matrix` has every expert's rows, and one's columns. An expert that does not exist takes no step and no bias."""
    pdl_wait(True)
    across = gl.cdiv(matrix.columns, work.columns)
    down, tile = gl.program_id(0) // across, gl.program_id(0) % across
    expert = gl.load(groups.tile_experts + down)
    if expert != EMPTY:
        exists = gl.minimum(choices.count - expert, 1)  # 0 or 1; with a comparison, the smallest tile spills
        bias = of_expert(output.bias, expert * exists)
        multiply_tile(
            matrix,
            Sources(x_0, x_1, x_2, low, high),
            Work(work.units, work.split_steps * exists, *work[2:]),
            Output(*output[:3], bias, output.residual, output.has_bias * exists, *output[6:]),
            Place(down * work.rows, tile, expert * exists * matrix.columns, groups.order, None),
            STAGES,
        )
