"""The `triton` back end of `sinkhorn`."""

import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, entries, row_start
from tilewave.kernels.numbers import NEG_INF
from tilewave.kernels.overlap import pdl_wait
from tilewave.ops.sinkhorn.problem import Balancing
from tilewave.runtime.launch import Launch, Plan, ceil_div, options, power_of_two
from tilewave.target import Target

TOKENS = tl.constexpr(8)


def plan(problem: Balancing, target: Target) -> Plan:
    tokens, size, _ = problem.out.shape
    sizes = tokens, problem.rounds, problem.epsilon, size, power_of_two(size), target.has_pdl
    arguments = entries(problem.logits), entries(problem.out), *sizes
    return Plan([Launch("sinkhorn", sinkhorn, (ceil_div(tokens, TOKENS.value),), arguments, options(target, 4))])


@triton.jit
def sinkhorn(
    logits: Rows,
    out: Rows,
    tokens: tl.tensor,
    rounds: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    token, every = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None, None], tl.arange(0, BLOCK)
    place = tl.minimum(token, tokens - 1), tl.minimum(every, SIZE - 1)[None, :, None], every[None, None, :]
    inside = (every < SIZE)[None, :, None] & (place[2] < SIZE)
    loaded = tl.load(row_start(logits, place), place[2] < SIZE, NEG_INF)
    powers = tl.exp(loaded - tl.max(loaded, 2, keep_dims=True))
    matrices = tl.where(inside, powers / tl.sum(powers, 2, keep_dims=True) + epsilon, 0.0)
    matrices /= tl.sum(matrices, 1, keep_dims=True) + epsilon
    for _ in range(rounds - 1):
        matrices /= tl.sum(matrices, 2, keep_dims=True) + epsilon
        matrices /= tl.sum(matrices, 1, keep_dims=True) + epsilon
    tl.store(row_start(out, place), matrices, inside & (token < tokens))
