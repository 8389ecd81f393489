"""The `cpu` back end of `convolve`. An item is a run of one sequence's channels, which is a head if it is scaled."""

from tilewave.kernels.cpu import maths
from tilewave.kernels.cpu.sequences import Sequences
from tilewave.ops.convolve.problem import UNIT_EPSILON, Convolution
from tilewave.runtime.cpu import ir
from tilewave.runtime.cpu.arrays import Array, Lanes, local, vectors
from tilewave.runtime.cpu.ir import Value, Variable, each, when
from tilewave.runtime.cpu.tasks import CpuPlan, Fixed, Task
from tilewave.runtime.launch import ceil_div

_CHANNELS = 256


def plan(problem: Convolution) -> CpuPlan:
    settings, sequences = problem.settings, Sequences.of(problem.sequences)
    size = settings.head_size if settings.unit_heads else _CHANNELS
    runs = ceil_div(problem.x.shape[2], size)
    arrays = problem.x, problem.weight, problem.bias, problem.state, problem.out
    arguments = sequences, runs, Fixed(size), settings.unit_heads, bool(settings.silu), *arrays
    return CpuPlan([Task(convolve, sequences.visited * runs, arguments)])


def convolve(
    item: Value,
    sequences: Sequences,
    runs: Value,
    size: int,
    unit_heads: Value,
    silu: bool,
    x: Array,
    weight: Array,
    bias: Array | None,
    state: Array,
    out: Array,
) -> None:
    sequence, run = sequences.find(item // runs), item % runs
    start, remembered, values = run * size, state.shape[1], local(size)
    count = ir.minimum(x.shape[2] - start, size)
    with when(sequence.is_skipped):
        for token in each(sequence.first, sequence.end):
            for lanes in vectors(count):
                out[sequence.row, token, lanes + start] = 0.0
    ir.return_if(sequence.is_skipped)

    def history(token: Value, lanes: Lanes) -> Value:
        found = Variable(maths.zeros())
        with when(token >= sequence.first):
            found.value = x[sequence.row, token, lanes]
        with when(token < sequence.first):
            found.value = state[sequence.slot, token - sequence.first + remembered, lanes]
        return found.value

    for token in each(sequence.first, sequence.end):
        for lanes in vectors(count):
            total = Variable(bias[lanes + start] if bias else maths.zeros())
            for tap in each(0, remembered + 1):
                earlier = history(token - remembered + tap, lanes + start)
                total.value = ir.fma(earlier, weight[tap, lanes + start], total.value)
            values[lanes] = maths.silu(total.value) if silu else total.value
        length = ir.intrinsic("sqrt", maths.total(count, lambda lanes: values[lanes] * values[lanes]) + UNIT_EPSILON)
        factor = ir.where(run < unit_heads, 1.0 / length, 1.0)
        for lanes in vectors(count):
            out[sequence.row, token, lanes + start] = values[lanes] * factor
    for age in each(0, remembered):
        for lanes in vectors(count):
            state[sequence.slot, age, lanes + start] = history(sequence.kept_end - remembered + age, lanes + start)
