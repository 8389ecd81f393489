"""The `cpu` back end of `advance`."""

from tilewave.ops.advance.problem import Advance
from tilewave.runtime.cpu import ir
from tilewave.runtime.cpu.arrays import Array
from tilewave.runtime.cpu.ir import Value, Variable, each, when
from tilewave.runtime.cpu.tasks import CpuPlan, Task


def plan(problem: Advance) -> CpuPlan:
    return CpuPlan([Task(advance, 1, tuple(problem.tensors.values()))])


def advance(
    item: Value,
    computed: Array,
    next_tokens: Array,
    rows: Array,
    starts: Array,
    cu_seqlens: Array,
    sampled: Array,
    cu_sampled: Array,
    counts: Array,
) -> None:
    for sequence in each(0, rows.shape[0]):
        first, row = cu_sampled[sequence], rows[sequence]
        given = cu_sampled[sequence + 1] - first
        count = Variable(ir.minimum(given, 1))
        for depth in each(1, given):
            is_right = count.value.equals(depth) & sampled[first + depth - 1].equals(next_tokens[row, depth])
            count.value += is_right.to("i64", signed=False)
        counts[sequence] = count.value
        with when(count.value > 0):
            start = ir.where(starts[sequence] < 0, computed[row], starts[sequence])
            computed[row] = start + cu_seqlens[sequence + 1] - cu_seqlens[sequence] - (given - count.value)
            next_tokens[row, 0] = sampled[first + count.value - 1]
