"""The kernel for a few tokens: `linear`'s one-row kernel for each pair, aimed at that pair's expert."""

import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, row_start
from tilewave.kernels.dequantize import Planes
from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.experts.grouped import Choices, load_experts
from tilewave.ops.linear.epilogue import Matrix, Output
from tilewave.ops.linear.gemv import Mixing, multiply
from tilewave.ops.linear.row import Row


@triton.jit
def of_expert(stack: Rows, expert: tl.tensor) -> Rows:
    return Rows(row_start(stack, (expert,)), stack.strides, stack.vector, stack.channel_stride)


@triton.jit
def expert_gemv(
    stack: Matrix,
    x: Rows,
    choices: Choices,
    row: Row,
    output: Output,
    IS_ROUTED_EARLY: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Axis 1 of the grid takes the pairs, and axis 0 runs of the columns."""
    pdl_wait(USE_PDL and not IS_ROUTED_EARLY)
    pair = tl.program_id(1)
    expert = load_experts(choices, pair)
    out = output.out + pair.to(tl.int64) * output.columns
    if expert < choices.count:
        low, high = of_expert(stack.planes.low, expert), of_expert(stack.planes.high, expert)
        scales, subs = of_expert(stack.planes.scales, expert), of_expert(stack.planes.subs, expert)
        # These are built in the call, since a tuple's constants would not survive being given a name.
        multiply(
            Matrix(Planes(low, high, scales, subs, *stack.planes[4:]), *stack[1:]),
            Row(row_start(x, (pair // choices.chosen, pair % choices.chosen)), *row[1:]),
            Output(out, output.rows, output.columns, of_expert(output.bias, expert), *output[4:]),
            tl.program_id(0),
            tl.num_programs(0),
            USE_PDL and IS_ROUTED_EARLY,
        )
    else:
        pdl_wait(USE_PDL and IS_ROUTED_EARLY)
        for first in range(tl.program_id(0) * row.threads, output.columns, tl.num_programs(0) * row.threads):
            columns = first + tl.arange(0, row.threads)
            tl.store(out + columns, tl.zeros([row.threads], out.dtype.element_ty), columns < output.columns)


@triton.jit
def mixing_gemv(
    stack: Matrix,
    x: Rows,
    choices: Choices,
    terms: tl.tuple,
    row: Row,
    output: Output,
    CHOSEN: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Axis 1 of the grid takes the tokens. `terms` is their routing weights, and the shared expert's output or None."""
    token = tl.program_id(1)
    routing_weights = row_start(terms[0], (token,))
    shared = routing_weights if terms[1] is None else row_start(terms[1], (token,))
    multiply(
        stack,
        Row(row_start(x, (token,)), *row[1:]),
        Output(
            output.out + token.to(tl.int64) * output.columns,
            *output[1:4],
            of_expert(output.residual, token),
            *output[5:],
        ),
        tl.program_id(0),
        tl.num_programs(0),
        USE_PDL,
        Mixing(
            row_start(choices.experts, (token,)), routing_weights, shared, choices.count, CHOSEN, terms[1] is not None
        ),
    )
