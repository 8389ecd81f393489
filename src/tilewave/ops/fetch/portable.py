"""The `triton` back end of `fetch`. A few programs keep the bus full, and leave the other processors to the step."""

import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, entries, row_start
from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.fetch.problem import Fetch
from tilewave.runtime.launch import Launch, Plan, options
from tilewave.target import Target

BLOCK = tl.constexpr(2**14)  # bytes
_PROGRAMS = (8, 4)  # along a row, and among the rows


def plan(problem: Fetch, target: Target) -> Plan:
    lists = entries(problem.planes), entries(problem.rows), entries(problem.target_rows)
    sizes = problem.planes.shape[0], problem.rows.numel
    arguments = (problem.source, problem.target, *lists, *sizes, problem.alignment, target.has_pdl)
    return Plan([Launch("fetch", fetch, _PROGRAMS, arguments, options(target, 8))])


@triton.jit
def fetch(
    source: tl.tensor,
    target: tl.tensor,
    planes: Rows,
    rows: Rows,
    target_rows: Rows,
    plane_count: tl.tensor,
    row_count: tl.tensor,
    ALIGNMENT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    for index in range(tl.program_id(1), row_count, tl.num_programs(1)):
        row, target_row = tl.load(row_start(rows, (index,))), tl.load(row_start(target_rows, (index,)))
        for plane in range(tl.where(row < 0, 0, plane_count)):
            fields = row_start(planes, (plane, plane * 0))  # which are contiguous
            read = source + (tl.load(fields) + row * tl.load(fields + 1)) * ALIGNMENT
            written = target + (tl.load(fields + 2) + target_row * tl.load(fields + 3)) * ALIGNMENT
            size = tl.load(fields + 4).to(tl.int32) * ALIGNMENT
            for block in range(tl.program_id(0), tl.cdiv(size, BLOCK), tl.num_programs(0)):
                places = block * BLOCK + tl.arange(0, BLOCK)
                tl.store(written + places, tl.load(read + places, places < size), places < size)
