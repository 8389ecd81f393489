"""The `triton` back end of `embed`."""

import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, clamp, entries, load_rows, row_start, rows, store_rows
from tilewave.kernels.blocks import load_blocks
from tilewave.kernels.dequantize import Planes, stored
from tilewave.kernels.numbers import decode
from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.embed.problem import Lookup
from tilewave.runtime.launch import Launch, Plan, ceil_div, options
from tilewave.runtime.tensor_spec import QTensorSpec
from tilewave.target import Target

WIDTH = tl.constexpr(1024)


def plan(problem: Lookup, target: Target) -> Plan:
    table = problem.table
    vocabulary, size = table.shape
    grid = (problem.tokens.numel, ceil_div(size, WIDTH.value))
    operands = (stored(table), entries(problem.tokens), rows(problem.out), vocabulary)
    arguments = (*operands, size, isinstance(table, QTensorSpec), target.has_pdl)
    return Plan([Launch("embed", embed, grid, arguments, options(target, 4))])


@triton.jit
def embed(
    table: Planes,  # or Rows
    tokens: Rows,
    out: Rows,
    vocabulary: tl.tensor,
    SIZE: tl.constexpr,
    QUANTIZED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    row, first = tl.program_id(0) + tl.arange(0, 1), tl.program_id(1) * WIDTH
    token = clamp(tl.load(row_start(tokens, (row,))), 0, vocabulary - 1)
    channels, valid = first + tl.arange(0, WIDTH), row >= 0
    if QUANTIZED:
        values = load_blocks(table, (token,), valid, first, WIDTH, SIZE, tl.float32)
    else:
        values = decode(load_rows(table, row_start(table, (token,)), valid, channels, SIZE), tl.float32)
    store_rows(out, row_start(out, (row,)), valid, channels, SIZE, values)
