"""The `cpu` back end of `embed`."""

from tilewave.kernels.cpu.layouts import Blocks, Layout
from tilewave.kernels.cpu.matmul import plain_values, spans
from tilewave.kernels.cpu.weights import SPAN, Span
from tilewave.ops.embed.problem import Lookup
from tilewave.ops.linear.cpu import declines_weight, layout_of, planes_as_bytes
from tilewave.runtime.cpu import ir
from tilewave.runtime.cpu.arrays import Array, vectors
from tilewave.runtime.cpu.ir import Value
from tilewave.runtime.cpu.tasks import CpuPlan, Fixed, Share, over_rows


def declines(problem: Lookup) -> str:
    return declines_weight(problem.table) if layout_of(problem.table).is_raw else "the table is packed for a GPU"


def plan(problem: Lookup) -> CpuPlan:
    layout, (tokens, size) = layout_of(problem.table), problem.out.shape
    table = *planes_as_bytes(problem.table), layout, Fixed(size % SPAN * layout.format.fused)
    return CpuPlan([over_rows(embed, tokens, size, *table, problem.tokens, problem.out)])


def embed(item: Value, share: Share, table: Array, layout: Layout, tail: int, tokens: Array, out: Array) -> None:
    for index in share.of(item):
        row = Blocks(layout, [table.at(ir.clamp(tokens[index], 0, table.shape[0] - 1))])
        if layout.format.fused:
            for number, count in spans(out.shape[1], tail):
                Span(row.after(number * SPAN), count).store_floats(out[index], number * SPAN)
        else:
            for lanes in vectors(out.shape[1]):
                out[index, lanes] = plain_values(row)[lanes]
