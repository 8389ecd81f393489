"""The `cpu` back end of the recurrences.

A state's value channels do not affect each other. So an item takes a few registers' worth of them through all of one
sequence's tokens, and its part of the state stays in the L1 cache.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from tilewave.kernels.cpu import maths
from tilewave.kernels.cpu.sequences import Sequences
from tilewave.ops.recurrent.problem import MAX_HEAD_SIZE, RULES, Recurrence, Rule
from tilewave.runtime.cpu import ir
from tilewave.runtime.cpu.arrays import Array, Lanes, local, unravel, vectors
from tilewave.runtime.cpu.ir import Value, Variable, each, fma, when
from tilewave.runtime.cpu.tasks import CpuPlan, Task
from tilewave.runtime.launch import ceil_div
from tilewave.runtime.tensor_spec import TensorSpec

_CHANNELS = 64  # of an item


class Extras(NamedTuple):
    u: Any
    decay_rate: Any
    decay_bias: Any
    cycles_heads: bool
    scale: Any


def plan(problem: Recurrence) -> CpuPlan:
    out, state_out = problem.results
    states = [problem.state, state_out]
    if problem.rule.removes:
        states = [state and _transposed(state) for state in states]
    sequences, (heads, size) = Sequences.of(problem.sequences), out.shape[2:]
    extras = Extras(problem.u, problem.decay_rate, problem.decay_bias, problem.cycles_heads, float(problem.scale))
    arguments = problem.name, sequences, tuple(problem.inputs), extras, *states, out, size % _CHANNELS == 0
    return CpuPlan([Task(recur, sequences.visited * heads * ceil_div(size, _CHANNELS), arguments)])


def _transposed(state: TensorSpec) -> TensorSpec:
    return replace(state, strides=(*state.strides[:2], state.strides[3], state.strides[2]))


def recur(
    item: Value,
    name: str,
    sequences: Sequences,
    inputs: tuple[Array, ...],
    extras: Extras,
    state_in: Array | None,
    state_out: Array,
    out: Array,
    is_whole: bool,
) -> None:
    heads, keys, size = state_out.shape[1:]
    index, head, part = unravel(item, (0, heads, (size + _CHANNELS - 1) // _CHANNELS))
    sequence, start = sequences.find(index), part * _CHANNELS
    count = _CHANNELS if is_whole else ir.minimum(size - start, _CHANNELS)
    with when(sequence.is_skipped):
        for token in each(sequence.first, sequence.end):
            for lanes in vectors(count):
                out[sequence.row, token, head, lanes + start] = 0.0
    ir.return_if(sequence.is_skipped)

    for lanes in vectors(count, 4 * ir.isa().lanes):
        channels, state = lanes + start, local(MAX_HEAD_SIZE, lanes.width)
        whole = Lanes(0, lanes.width)
        for key in each(0, keys):
            state[key, whole] = state_in[sequence.slot, head, key, channels] if state_in else 0.0
        for token in each(sequence.first, sequence.end + 1):
            with when(token.equals(sequence.kept_end)):
                for key in each(0, keys):
                    state_out[sequence.slot, head, key, channels] = state[key, whole]
            with when(token < sequence.end):
                result = _step(
                    RULES[name], [one[sequence.row, token] for one in inputs], extras, head, channels, state, keys
                )
                out[sequence.row, token, head, channels] = result * extras.scale


def _step(
    rule: Rule, token: list[Array], extras: Extras, head: Value, channels: Lanes, state: Array, keys: Value
) -> Value:
    """Change the state [key, value] by a token's inputs, each [heads, ...], and return its output."""
    queries, all_keys, values, decays, *others = token
    key_head, whole = head, Lanes(0, channels.width)
    if rule.decays_by_head:
        key_heads = queries.shape[0]
        key_head = head % key_heads if extras.cycles_heads else head // (values.shape[0] // key_heads)
    q, k, v = queries[key_head], all_keys[key_head], values[head, channels]

    def recalled(by: Array) -> Value:
        total = Variable(maths.zeros(channels.width))
        for key in each(0, keys):
            total.value = fma(state[key, whole], by[key], total.value)
        return total.value

    if rule.decays_by_head:
        log_decay, beta = decays[head], token[-1][head]
        if extras.decay_bias:
            log_decay = maths.softplus(log_decay + extras.decay_bias[head])
        if extras.decay_rate:
            beta = maths.sigmoid(beta) if rule.corrects else log_decay
            log_decay = log_decay * extras.decay_rate[head]
        decay = maths.exp(log_decay)
        v = beta * (v - decay * recalled(k) if rule.corrects else v)
    elif rule.removes:
        removed = recalled(others[0][head])
    result = Variable(maths.zeros(channels.width))
    for key in each(0, keys):
        old, change = state[key, whole], v * k[key]
        if rule.removes:
            change = fma(removed, others[1][head, key], change)
        state[key, whole] = new = fma(old, decay if rule.decays_by_head else decays[head, key], change)
        read = fma(change, extras.u[head, key], old) if rule.has_bonus else new
        result.value = fma(read, q[key], result.value)
    return fma(values[head, channels], extras.u[head], result.value) if rule.skips and extras.u else result.value
