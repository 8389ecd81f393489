"""Prompts a chunk of tokens at a time, on matrix instructions, for the rules with one decay for a head.

In a chunk, let D[i, j] be the decay from token j to token i, and d[i] that from the chunk's start. In Mamba-2 the
tokens write U = beta * V. In the delta rule, (I + beta * strictly lower(D * K Kᵀ)) U = beta * (V - d * K S). That
matrix does not depend on the state S, so `prepare_chunks` solves it for all chunks at once. Only `recur_chunks` goes
from one chunk to the next.
"""

import torch
import triton
import triton.language as tl

from tilewave.kernels.addressing import Rows, load_floats, load_rows, row_start, rows, store_rows, unravel
from tilewave.kernels.numbers import operand
from tilewave.kernels.overlap import pdl_wait
from tilewave.kernels.sequences import find_chunk, find_state, find_tokens, most_chunks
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
from tilewave.runtime.launch import Launch, Plan, ceil_div, options
from tilewave.runtime.tensor_spec import TensorSpec
from tilewave.target import Target

LEVELS = tl.constexpr(5)
CHUNK = tl.constexpr(2**LEVELS.value)
LEAST_LOG_DECAY = tl.constexpr(-100.0)  # which forgets all; a lower one would drown the others in a running sum


def serves(problem: Recurrence, target: Target) -> bool:
    q, k = problem.inputs[:2]
    is_half = q.dtype.itemsize == 2 and q.dtype == k.dtype
    is_long = problem.sequences.tokens >= 16 + (problem.sequences.count if problem.sequences.cu_seqlens else 0)
    is_whole = problem.sequences.kept is None
    return (
        problem.rule.decays_by_head
        and is_half
        and is_long
        and is_whole
        and 16 <= k.shape[3] <= _registers_for(target) * 2
    )


def _registers_for(target: Target) -> int:
    """The head size that four warps can hold. RDNA3 keeps each matrix operand twice."""
    return 64 if target.family.startswith("rdna3") else 128


def plan(problem: Recurrence, target: Target) -> Plan:
    given, out = operands(problem), problem.results[0]
    heads, size = out.shape[2:]
    # The delta rule's keys have length 1, so these are small, and float16 serves with more digits than bfloat16.
    shape, dtype = (*out.shape[:3], CHUNK.value), torch.float16 if problem.rule.corrects else out.dtype
    scores = TensorSpec.new("scores", shape, dtype)
    inverse = TensorSpec.new("inverse", shape, dtype) if problem.rule.corrects else None
    warps = 4 if given.keys.value <= _registers_for(target) else 8
    values = 32 if given.keys.value <= 128 else 16  # channels of one program; its state must fit in registers
    settings, detail = options(target, warps, resident=1), f"{CHUNK.value} tokens a chunk"
    chunks = most_chunks(problem.sequences, CHUNK.value) * heads
    parts = problem.sequences.count * heads * ceil_div(size, values)
    arguments = (given, inverse and rows(inverse), rows(scores), target.has_pdl)
    launches = [
        Launch("prepare_chunks", prepare_chunks, (chunks,), arguments, settings, detail, True),
        Launch("recur_chunks", recur_chunks, (parts,), (*arguments, values), settings, detail, True),
    ]
    return Plan(launches, [scores, inverse] if inverse else [scores])


@triton.jit
def _load_heads(given: Operands, INDEX: tl.constexpr, token: tl.tuple, head: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """Q or K, [tokens, keys]."""
    tensor = given.inputs[INDEX]
    starts = row_start(tensor, token + (key_head(given, head),))
    stored = load_rows(tensor, starts, valid, tl.arange(0, given.keys), given.key_size)
    return operand(stored, tensor.base.dtype.element_ty)


@triton.jit
def _load_decays(given: Operands, token: tl.tuple, head: tl.tensor, valid: tl.tensor) -> tl.tuple:
    """The log of d, and beta. Past the sequence's end nothing decays or is written."""
    log_decay, beta = decode_gates(given, load_gates(given, token + (head,), valid), head)
    log_decay = tl.where(log_decay < LEAST_LOG_DECAY, LEAST_LOG_DECAY, log_decay)
    return tl.cumsum(tl.where(valid, log_decay, 0.0)), tl.where(valid, beta, 0.0)


@triton.jit
def prepare_chunks(given: Operands, inverse_out: Rows, scores_out: Rows, USE_PDL: tl.constexpr) -> None:
    """For one chunk and head: the scores lower(D * Q Kᵀ), and for the delta rule the inverse times beta."""
    pdl_wait(USE_PDL)
    sequence, start = find_chunk(given.batch, tl.program_id(0) // given.heads, CHUNK)
    outer, first, length = find_tokens(given.batch, sequence)
    if start < length:
        head, steps = tl.program_id(0) % given.heads, tl.arange(0, CHUNK)
        token, valid = (outer, first + start + steps), start + steps < length
        row, column = steps[:, None], steps[None, :]
        log_decay, beta = _load_decays(given, token, head, valid)
        decay = tl.where(row >= column, tl.exp(log_decay[:, None] - log_decay[None, :]), 0.0)
        k = _load_heads(given, 1, token, head, valid)
        scores = tl.dot(_load_heads(given, 0, token, head, valid), tl.trans(k)) * decay
        store_rows(scores_out, row_start(scores_out, token + (head,)), valid, steps, CHUNK, scores)

        if given.corrects:
            # Each level joins the inverses of two neighbouring blocks on the diagonal, through the one between them.
            lower = tl.where(row > column, tl.dot(k, tl.trans(k)) * decay * beta[:, None], 0.0)
            inverse = tl.where(row == column, 1.0, tl.where((row ^ column) == 1, -lower, 0.0))
            for level in range(1, LEVELS):
                between = tl.where((row ^ column) >> level == 1, lower, 0.0).to(tl.float16)
                blocks = inverse.to(tl.float16)
                inverse -= tl.dot(tl.dot(blocks, between).to(tl.float16), blocks)
            store_rows(
                inverse_out, row_start(inverse_out, token + (head,)), valid, steps, CHUNK, inverse * beta[None, :]
            )


@triton.jit
def recur_chunks(given: Operands, inverses: Rows, scores: Rows, USE_PDL: tl.constexpr, VALUES: tl.constexpr) -> None:
    pdl_wait(USE_PDL)
    dtype: tl.constexpr = given.out.base.dtype.element_ty
    sequence, head, part = unravel(tl.program_id(0), (0, given.heads, (given.value_size + VALUES - 1) // VALUES))
    outer, first, length = find_tokens(given.batch, sequence)
    slot, exists = find_state(given.batch, sequence)
    steps, values = tl.arange(0, CHUNK), part * VALUES + tl.arange(0, VALUES)
    state = load_state(given, slot, exists, head, values)
    for start in range(0, length, CHUNK):
        token, valid = (outer, first + start + steps), exists & (start + steps < length)
        place = token + (head,)
        log_decay, beta = _load_decays(given, token, head, valid)
        decay, rounded = tl.exp(log_decay)[:, None], operand(state, dtype)
        k = _load_heads(given, 1, token, head, valid)
        v = load_floats(given.inputs[2], place, valid, values, given.value_size)
        if given.corrects:
            missing = v - decay * tl.dot(k, rounded)
            written = tl.dot(operand(load_floats(inverses, place, valid, steps, CHUNK), dtype), operand(missing, dtype))
        else:
            written = v * beta[:, None]

        out = decay * tl.dot(_load_heads(given, 0, token, head, valid), rounded)
        if given.skips:
            out += load_skip(given, head) * v
        out = tl.dot(operand(load_floats(scores, place, valid, steps, CHUNK), dtype), operand(written, dtype), out)
        inside = start + steps < length
        store_rows(given.out, row_start(given.out, place), inside, values, given.value_size, out * given.scale)

        whole = tl.sum(tl.where(steps == CHUNK - 1, log_decay, 0.0))
        left = written * tl.exp(whole - log_decay)[:, None]
        state = tl.dot(tl.trans(k), operand(left, dtype), state * tl.exp(whole))
    if exists:
        store_state(given, slot, head, values, state)
