"""A recurrence's call, checked."""

from dataclasses import dataclass
from typing import Any

import torch

from tilewave.errors import InvalidValueError
from tilewave.runtime.arguments import number
from tilewave.runtime.buffer import FLOATS, Buffer
from tilewave.runtime.dispatch import Buffers

# Each rule's inputs that change from token to token.
RULES = {
    "gated_linear_attention": ("q", "k", "v", "decay"),
    "rwkv6": ("r", "k", "v", "decay"),
    "rwkv7": ("r", "k", "v", "decay", "a", "b"),
}
MAX_HEAD_SIZE = 256
MAX_HEADS = 2**24  # in the whole batch
MAX_TOKENS = 2**30


@dataclass(frozen=True)
class Recurrence:
    rule: str
    inputs: list[Buffer]  # in the order of RULES
    u: Buffer | None
    state: Buffer | None
    scale: float
    results: tuple[Buffer, Buffer]  # out and state_out


def check(buffers: Buffers, settings: tuple[str, Any]) -> Recurrence:
    rule, scale = settings
    first = buffers[RULES[rule][0]].expect(FLOATS, "batch", "tokens", "heads", "head_size")
    batch, tokens, heads, size = first.shape
    if not 1 <= size <= MAX_HEAD_SIZE or batch * heads > MAX_HEADS or tokens > MAX_TOKENS:
        raise InvalidValueError(
            f"{first.name} has shape {list(first.shape)}; the limits are a head size from 1 to {MAX_HEAD_SIZE}, "
            f"{MAX_HEADS} sequences x heads and {MAX_TOKENS} tokens"
        )
    u, state, square = buffers.get("u"), buffers.get("state"), (batch, heads, size, size)
    state_out = buffers.get("state_out") or Buffer.new("state_out", square, torch.float32)
    return Recurrence(
        rule=rule,
        inputs=[buffers[name].expect(FLOATS, *first.shape) for name in RULES[rule]],
        u=u and u.expect(FLOATS, heads, size),
        state=state and state.expect([torch.float32], *square),
        scale=size**-0.5 if scale is None else number("scale", scale),
        results=(Buffer.new("out", first.shape, first.dtype), state_out.expect([torch.float32], *square).writable()),
    )
