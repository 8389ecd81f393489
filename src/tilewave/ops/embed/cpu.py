"""The `cpu` back end of `embed`."""

from tilewave.formats.codec import FLOAT_TYPES
from tilewave.formats.table import named
from tilewave.kernels.cpu.matmul import spans
from tilewave.kernels.cpu.weights import SPAN, Span
from tilewave.ops.embed.problem import Lookup
from tilewave.ops.linear.cpu import as_bytes, declines_weight, format_of
from tilewave.runtime.cpu import ir
from tilewave.runtime.cpu.arrays import Array, array_at, vectors
from tilewave.runtime.cpu.ir import Value
from tilewave.runtime.cpu.tasks import CpuPlan, Fixed, Share, over_rows


def declines(problem: Lookup) -> str:
    return declines_weight(problem.table)


def plan(problem: Lookup) -> CpuPlan:
    format, (tokens, size) = format_of(problem.table), problem.out.shape
    table = as_bytes(problem.table), format.name, Fixed(size % SPAN * format.fused)
    return CpuPlan([over_rows(embed, tokens, size, *table, problem.tokens, problem.out)])


def embed(item: Value, share: Share, table: Array, name: str, tail: int, tokens: Array, out: Array) -> None:
    format = named(name)
    for index in share.of(item):
        row = table.at(ir.clamp(tokens[index], 0, table.shape[0] - 1))
        if format.fused:
            for number, count in spans(out.shape[1], tail):
                Span(format, row + number * format.nbytes(SPAN), count).store_floats(out[index], number * SPAN)
        else:
            for lanes in vectors(out.shape[1]):
                out[index, lanes] = array_at(row, 0, dtype=FLOAT_TYPES[name])[lanes]
