"""The `triton` back end of the recurrences: one kernel, which takes the rule for a token as a constant.

A value channel's part of the state depends on no other's. So a program keeps all keys of a few channels in registers,
from the first token to the last.
"""

import triton
import triton.language as tl

from tilewave.ops.recurrent.problem import Recurrence
from tilewave.runtime.device import (
    Rows,
    decode,
    encode,
    follow_previous_kernel,
    load_rows,
    row_start,
    rows,
    store_rows,
    unravel,
)
from tilewave.runtime.launch import Launch, Plan, ceil_div, options, power_of_two
from tilewave.target import Target


def plan(problem: Recurrence, target: Target) -> Plan:
    out, state_out = problem.results
    batch, tokens, heads, size = out.shape
    keys = power_of_two(size)
    # One warp needs no barrier. rwkv7 sums each channel across it twice a token, and is quicker with fewer channels.
    values = min(keys, 8 if problem.rule == "rwkv7" or keys > 128 else 16)
    inputs = tuple(map(rows, problem.inputs)), problem.u and rows(problem.u), problem.state and rows(problem.state)
    sizes = (heads, tokens, problem.scale, problem.rule, size, keys, values, target.overlaps_launches)
    grid, arguments = (batch * heads * ceil_div(size, values),), (*inputs, rows(out), rows(state_out), *sizes)
    detail = f"{keys} keys x {values} values, 1 warp"
    return Plan([Launch("recur", recur, grid, arguments, options(target, warps=1, resident=8), detail)])


@triton.jit
def _step(RULE: tl.constexpr, state: tl.tensor, token: tl.tuple, u: tl.tensor) -> tl.tuple:
    """The state [key, value] after a token, and the token's output."""
    q, k, v, decay = token[0][:, None], token[1][:, None], token[2][None, :], token[3][:, None]
    if RULE == "rwkv6":
        return decay * state + k * v, tl.sum(q * (state + u[:, None] * k * v), 0)
    else:
        new = decay * state + k * v
        if RULE == "rwkv7":
            new += token[5][:, None] * tl.sum(token[4][:, None] * state, 0)[None, :]
        return new, tl.sum(q * new, 0)


@triton.jit
def _pointers(tensor: Rows, place: tl.tuple, channels: tl.tensor) -> tl.tensor:
    return row_start(tensor, place) + channels.to(tl.int64) * tensor.channel_stride


@triton.jit
def _load_token(
    inputs: tl.tuple, place: tl.tuple, exists: tl.tensor, keys: tl.tensor, values: tl.tensor, SIZE: tl.constexpr
) -> tl.tuple:
    token, end = (), tl.where(exists, SIZE, 0)
    for index in tl.static_range(len(inputs)):
        channels = values if index == 2 else keys
        token = token + (tl.load(_pointers(inputs[index], place, channels), channels < end, 0.0),)  # type: ignore[assignment]
    return token


@triton.jit
def recur(
    inputs: tl.tuple,
    u: Rows,
    state_in: Rows,
    out: Rows,
    state_out: Rows,
    heads: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    RULE: tl.constexpr,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    sequence, head, part = unravel(tl.program_id(0), (0, heads, (SIZE + VALUES - 1) // VALUES))
    keys, values = tl.arange(0, KEYS), part * VALUES + tl.arange(0, VALUES)
    TURNED: tl.constexpr = RULE == "rwkv7"  # its state is stored as [value, key]
    down, across = (values, keys) if TURNED else (keys, values)
    state = tl.zeros([KEYS, VALUES], tl.float32)
    if state_in is not None:
        stored = load_rows(state_in, row_start(state_in, (sequence, head, down)), down < SIZE, across, SIZE)
        state = tl.trans(stored) if TURNED else stored
    bonus = 0.0
    if u is not None:
        bonus = decode(tl.load(_pointers(u, (head,), keys), keys < SIZE, 0.0), tl.float32)

    ahead = _load_token(inputs, (sequence, 0, head), tokens > 0, keys, values, SIZE)
    for index in range(tokens):
        token = [decode(stored_input, tl.float32) for stored_input in ahead]
        ahead = _load_token(inputs, (sequence, index + 1, head), index + 1 < tokens, keys, values, SIZE)
        state, result = _step(RULE, state, token, bonus)
        rounded = encode(result * scale, out.base.dtype.element_ty)
        tl.store(_pointers(out, (sequence, index, head), values), rounded, values < SIZE)

    starts = row_start(state_out, (sequence, head, down))
    store_rows(state_out, starts, down < SIZE, across, SIZE, tl.trans(state) if TURNED else state)
