"""The `cpu` back end of `sinkhorn`."""

from tilewave.kernels.cpu import maths
from tilewave.ops.sinkhorn.problem import Balancing
from tilewave.runtime.cpu.arrays import Array, vectors
from tilewave.runtime.cpu.ir import Value, Variable, each, when
from tilewave.runtime.cpu.tasks import CpuPlan, Share, over_rows


def plan(problem: Balancing) -> CpuPlan:
    tokens, size, _ = problem.out.shape
    arguments = problem.logits, problem.rounds, problem.epsilon, problem.out
    return CpuPlan([over_rows(sinkhorn, tokens, problem.rounds * size * size, *arguments)])


def sinkhorn(item: Value, share: Share, logits: Array, rounds: Value, epsilon: Value, out: Array) -> None:
    size = out.shape[1]
    for token in share.of(item):
        for row in each(0, size):
            peak = maths.argmax(logits[token, row], size)[1]
            for lanes in vectors(size):
                out[token, row, lanes] = maths.exp(logits[token, row, lanes] - peak)
            _divide(out[token, row], 0.0, epsilon)
        for done in each(0, rounds):
            with when(done > 0):
                for row in each(0, size):
                    _divide(out[token, row], epsilon, 0.0)
            for lanes in vectors(size):
                sums = Variable(maths.zeros() + epsilon)
                for row in each(0, size):
                    sums.value += out[token, row, lanes]
                for row in each(0, size):
                    out[token, row, lanes] /= sums.value


def _divide(row: Array, added_to_sum: Value | float, added: Value | float) -> None:
    total = maths.total(row.shape[0], lambda lanes: row[lanes]) + added_to_sum
    for lanes in vectors(row.shape[0]):
        row[lanes] = row[lanes] / total + added
