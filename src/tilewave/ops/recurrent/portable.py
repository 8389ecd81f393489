"""The `triton` back end of the recurrences, token by token: one kernel, which takes the rule as a constant.

A value channel's part of the state depends on no other's. So a program keeps all keys of a few channels in registers,
from the first token to the last.
"""

import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, row_start, unravel
from tilewave.kernels.numbers import INTERPRETED, decode, encode
from tilewave.kernels.overlap import pdl_wait
from tilewave.kernels.sequences import find_kept, find_state, find_tokens
from tilewave.ops.recurrent import chunked
from tilewave.ops.recurrent.operands import (
    Operands,
    decode_gates,
    key_head,
    load_gates,
    load_skip,
    load_state,
    operands,
    store_state,
)
from tilewave.ops.recurrent.problem import Recurrence
from tilewave.runtime.launch import Launch, Plan, ceil_div, options, power_of_two
from tilewave.target import Target


def plan(problem: Recurrence, target: Target) -> Plan:
    if chunked.serves(problem, target):
        return chunked.plan(problem, target)
    given = operands(problem)
    heads, size = problem.results[0].shape[2:]
    keys = given.keys.value
    # One warp needs no barrier. Some rules sum each channel across it twice a token, and are quicker with fewer.
    most = 64 if INTERPRETED else 8 if problem.rule.removes or problem.rule.corrects or keys > 128 else 16
    values = min(power_of_two(size), most)
    grid = (problem.sequences.count * heads * ceil_div(size, values),)
    settings, detail = options(target, warps=1, resident=8), f"{keys} keys x {values} values, 1 warp"
    return Plan(
        [Launch("recur", recur, grid, (given, values, problem.is_state_ready, target.has_pdl), settings, detail)]
    )


@triton.jit
def _step(given: Operands, state: tl.tensor, stored: tl.tuple, head: tl.tensor, u: tl.tensor) -> tl.tuple:
    """The state [key, value] after a token, and the token's output."""
    token = [decode(operand, tl.float32) for operand in stored]
    q, k, v = token[0][:, None], token[1][:, None], token[2][None, :]
    if given.decays_by_head:
        log_decay, beta = decode_gates(given, (token[3], token[4]), head)
        new = state * tl.exp(log_decay)
        if given.corrects:
            v -= tl.sum(k * new, 0)[None, :]
        new += k * (beta * v)
        return new, tl.sum(q * new, 0) + u * token[2] if given.skips else tl.sum(q * new, 0)
    elif given.has_bonus:
        return token[3][:, None] * state + k * v, tl.sum(q * (state + u[:, None] * k * v), 0)
    else:
        new = token[3][:, None] * state + k * v
        if given.removes:
            new += token[5][:, None] * tl.sum(token[4][:, None] * state, 0)[None, :]
        return new, tl.sum(q * new, 0)


@triton.jit
def _pointers(tensor: Rows, place: tl.tuple, channels: tl.tensor) -> tl.tensor:
    return row_start(tensor, place) + channels.to(tl.int64) * tensor.channel_stride


@triton.jit
def _load_token(given: Operands, token: tl.tuple, head: tl.tensor, exists: tl.tensor, values: tl.tensor) -> tl.tuple:
    keys, stored = tl.arange(0, given.keys), ()
    for index in tl.static_range(3 if given.decays_by_head else len(given.inputs)):
        if index == 2:
            pointers, inside = _pointers(given.inputs[2], token + (head,), values), values < given.value_size
        else:
            pointers = _pointers(given.inputs[index], token + (key_head(given, head),), keys)
            inside = keys < given.key_size
        stored = stored + (tl.load(pointers, inside & exists, 0.0),)  # type: ignore[assignment]
    if given.decays_by_head:
        stored = stored + load_gates(given, token + (head,), exists)
    return stored


@triton.jit
def recur(given: Operands, VALUES: tl.constexpr, IS_STATE_READY: tl.constexpr, USE_PDL: tl.constexpr) -> None:
    """A sequence with no state reads only zeros, and so writes zeros."""
    pdl_wait(USE_PDL and not IS_STATE_READY)
    sequence, head, part = unravel(tl.program_id(0), (0, given.heads, (given.value_size + VALUES - 1) // VALUES))
    outer, first, length = find_tokens(given.batch, sequence)
    slot, exists = find_state(given.batch, sequence)
    keys, values = tl.arange(0, given.keys), part * VALUES + tl.arange(0, VALUES)
    state = load_state(given, slot, exists, head, values)
    pdl_wait(USE_PDL and IS_STATE_READY)  # the state is on its way while the inputs are still being made
    bonus = 0.0
    if given.has_bonus:
        bonus = decode(tl.load(_pointers(given.u, (head,), keys), keys < given.key_size, 0.0), tl.float32)
    if given.skips:
        bonus = load_skip(given, head)

    kept = find_kept(given.batch, sequence, length)
    ahead = _load_token(given, (outer, first), head, exists & (length > 0), values)
    for index in range(length):
        token = ahead
        ahead = _load_token(given, (outer, first + index + 1), head, exists & (index + 1 < length), values)
        state, result = _step(given, state, token, head, bonus)
        rounded = encode(result * given.scale, given.out.base.dtype.element_ty)
        tl.store(_pointers(given.out, (outer, first + index, head), values), rounded, values < given.value_size)
        if given.batch.keeps_part:  # noqa: SIM102 (this test is made when compiling)
            if exists & (index + 1 == kept):
                store_state(given, slot, head, values, state)
    if not given.batch.keeps_part:  # noqa: SIM102
        if exists:
            store_state(given, slot, head, values, state)
