"""The kernel for many tokens on 8-bit matrix instructions: `linear`'s, aimed at each tile's expert."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.experts.gemv import of_expert
from tilewave.ops.experts.grouped import EMPTY, Choices, Groups
from tilewave.ops.linear.epilogue import Matrix, Output
from tilewave.ops.linear.gemm import Work
from tilewave.ops.linear.prologue import Rounded
from tilewave.ops.linear.rounded import multiply_tile, thread_lines
from tilewave.ops.linear.tile_epilogue import Place


@gluon.jit
def rounded_grouped_gemm(
    x: Rounded, matrix: Matrix, choices: Choices, groups: Groups, work: Work, output: Output, USE_PDL: gl.constexpr
) -> None:
    """x has a row for each token, or for each pair. An expert that does not exist takes no step and no bias."""
    pdl_wait(USE_PDL)
    across = gl.cdiv(matrix.columns, work.columns)
    down, tile = gl.program_id(0) // across, gl.program_id(0) % across
    expert = gl.load(groups.tile_experts + down)
    if expert != EMPTY:
        exists = (expert < choices.count).to(gl.int32)
        pairs = gl.maximum(gl.load(groups.order + down * work.rows + thread_lines()), 0)
        multiply_tile(
            matrix,
            matrix.planes,
            (expert * exists,),
            x,
            pairs // (choices.pairs // x.rows),
            Work(work.units, work.split_steps * exists, *work[2:]),
            Output(
                *output[:3],
                of_expert(output.bias, expert * exists),
                output.residual,
                output.has_bias * exists,
                *output[6:],
            ),
            Place(down * work.rows, tile, 0, groups.order, None),
        )
