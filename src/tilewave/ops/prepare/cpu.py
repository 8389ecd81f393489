"""The `cpu` back end of `prepare`."""

from typing import Any

from tilewave.ops.prepare import PageLists, Scheduled, SequenceTable
from tilewave.ops.prepare.problem import Preparation, Prepared
from tilewave.runtime.cpu import ir
from tilewave.runtime.cpu.ir import Value, each, when, where
from tilewave.runtime.cpu.tasks import CpuPlan, Task


def plan(problem: Preparation) -> CpuPlan:
    groups = (kind(*map(problem.inputs.get, kind._fields)) for kind in (SequenceTable, Scheduled, PageLists))  # type: ignore[arg-type]
    return CpuPlan([Task(prepare, 1, (*groups, problem.inputs["shifts"], problem.page_size, problem.results))])


def prepare(item: Value, table: Any, step: Any, lists: Any, shifts: Any, page_size: Value, out: Prepared) -> None:
    sequences, width = out.block_table.shape
    for sequence in each(0, sequences):
        for column in each(0, width):
            out.block_table[sequence, column] = 0
        first_listed, first_column = lists.cu_pages[sequence], lists.first_pages[sequence]
        end_column = ir.minimum(first_column + lists.cu_pages[sequence + 1] - first_listed, width)
        for column in each(first_column, end_column):
            out.block_table[sequence, column] = lists.pages[first_listed + column - first_column]

        row, is_in_table = ir.maximum(step.rows[sequence], 0), step.starts[sequence] < 0
        start = where(is_in_table, table.computed[row], step.starts[sequence])
        first, end = step.cu_seqlens[sequence], step.cu_seqlens[sequence + 1]
        out.seq_lens[sequence] = start + end - first
        for index in each(first, end):
            out.tokens[index] = step.known_tokens[index]
            with when(is_in_table):
                out.tokens[index] = table.next_tokens[row, ir.minimum(index - first, table.next_tokens.shape[1] - 1)]
            out.positions[index] = position = start + index - first
            out.rope_positions[index] = position + shifts[sequence]
            page = out.block_table[sequence, ir.minimum(position // page_size, width - 1)]
            out.slots[index] = page * page_size + position % page_size
    for index in each(step.cu_seqlens[sequences], out.tokens.shape[0]):
        out.tokens[index], out.positions[index], out.rope_positions[index], out.slots[index] = 0, 0, 0, -1
