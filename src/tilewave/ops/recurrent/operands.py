"""What the recurrences' kernels are given, and the device functions that both forms use to read it."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, entries, load_floats, row_start, rows, store_rows
from tilewave.kernels.numbers import decode
from tilewave.kernels.sequences import Sequences, sequences
from tilewave.ops.recurrent.problem import Recurrence
from tilewave.runtime.launch import power_of_two


class Operands(NamedTuple):
    inputs: tl.tuple  # in the rule's order
    u: Rows  # this and the next three repeat `out` where they are absent
    decay_rate: Rows
    decay_bias: Rows
    state_in: Rows
    state_out: Rows
    out: Rows
    batch: Sequences
    heads: tl.tensor  # of the values
    key_heads: tl.tensor
    ratio: tl.tensor  # value head h reads key head h // ratio % key_heads
    scale: tl.tensor
    decays_by_head: tl.constexpr  # this and the next four are the rule's
    corrects: tl.constexpr
    has_bonus: tl.constexpr
    removes: tl.constexpr
    skips: tl.constexpr
    has_rate: tl.constexpr
    has_bias: tl.constexpr
    has_state: tl.constexpr
    key_size: tl.constexpr
    value_size: tl.constexpr
    keys: tl.constexpr  # a power of two that covers the keys' channels


def operands(problem: Recurrence) -> Operands:
    out, state_out = problem.results
    key_heads, key_size = problem.inputs[1].shape[2:]
    heads, value_size = out.shape[2:]
    absent, rule = rows(out), problem.rule
    return Operands(
        inputs=tuple(rows(spec) if spec.ndim == 4 else entries(spec) for spec in problem.inputs),
        u=(entries(problem.u) or absent) if rule.skips else rows(problem.u or out),
        decay_rate=entries(problem.decay_rate) or absent,
        decay_bias=entries(problem.decay_bias) or absent,
        state_in=rows(problem.state or out),
        state_out=rows(state_out),
        out=rows(out),
        batch=sequences(problem.sequences, absent),
        heads=heads,
        key_heads=key_heads,
        ratio=1 if problem.cycles_heads else heads // max(key_heads, 1),
        scale=problem.scale,
        decays_by_head=tl.constexpr(rule.decays_by_head),
        corrects=tl.constexpr(rule.corrects),
        has_bonus=tl.constexpr(rule.has_bonus),
        removes=tl.constexpr(rule.removes),
        skips=tl.constexpr(rule.skips and problem.u is not None),
        has_rate=tl.constexpr(problem.decay_rate is not None),
        has_bias=tl.constexpr(problem.decay_bias is not None),
        has_state=tl.constexpr(problem.state is not None),
        key_size=tl.constexpr(key_size),
        value_size=tl.constexpr(value_size),
        keys=tl.constexpr(max(power_of_two(key_size), 2)),
    )


@triton.jit
def key_head(given: Operands, head: tl.tensor) -> tl.tensor:
    return head // given.ratio % given.key_heads


@triton.jit
def load_gates(given: Operands, place: tl.tuple, valid: tl.tensor) -> tl.tuple:
    """What gives a head's log_decay and beta, as stored."""
    decay = tl.load(row_start(given.inputs[3], place), valid, 0.0)
    if given.corrects:
        return decay, tl.load(row_start(given.inputs[4], place), valid, 0.0)
    else:
        return decay, decay


@triton.jit
def decode_gates(given: Operands, stored: tl.tuple, head: tl.tensor) -> tl.tuple:
    log_decay, beta = decode(stored[0], tl.float32), decode(stored[1], tl.float32)
    if given.has_bias:
        x = log_decay + tl.load(row_start(given.decay_bias, (head,)))
        small = tl.exp(-tl.abs(x))  # added to 1, it would lose its digits
        logarithm = tl.where(small < 0.01, small * (1 - small * (1 / 2 - small / 3)), tl.log(1 + small))
        log_decay = tl.maximum(x, 0.0) + logarithm
    if given.has_rate:
        beta = 1 / (1 + tl.exp(-beta)) if given.corrects else log_decay
        log_decay *= tl.load(row_start(given.decay_rate, (head,)))
    return log_decay, beta


@triton.jit
def load_skip(given: Operands, head: tl.tensor) -> tl.tensor:
    return decode(tl.load(row_start(given.u, (head,))), tl.float32)


@triton.jit
def load_state(given: Operands, slot: tl.tensor, exists: tl.tensor, head: tl.tensor, values: tl.tensor) -> tl.tensor:
    """[keys, values], whichever way round it is stored."""
    keys = tl.arange(0, given.keys)
    if not given.has_state:
        return tl.zeros([given.keys, values.shape[0]], tl.float32)
    elif given.removes:
        valid = exists & (values < given.value_size)
        return tl.trans(load_floats(given.state_in, (slot, head, values), valid, keys, given.key_size))
    else:
        return load_floats(
            given.state_in, (slot, head, keys), exists & (keys < given.key_size), values, given.value_size
        )


@triton.jit
def store_state(given: Operands, slot: tl.tensor, head: tl.tensor, values: tl.tensor, state: tl.tensor) -> None:
    keys = tl.arange(0, given.keys)
    if given.removes:
        starts = row_start(given.state_out, (slot, head, values))
        store_rows(given.state_out, starts, values < given.value_size, keys, given.key_size, tl.trans(state))
    else:
        starts = row_start(given.state_out, (slot, head, keys))
        store_rows(given.state_out, starts, keys < given.key_size, values, given.value_size, state)
