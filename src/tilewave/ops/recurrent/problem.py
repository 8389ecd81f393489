"""A recurrence's call, checked."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tilewave.errors import InvalidValueError
from tilewave.runtime.arguments import number
from tilewave.runtime.dispatch import TensorSpecs
from tilewave.runtime.sequences import SequencesSpec
from tilewave.runtime.tensor_spec import FLOATS, Tensors, TensorSpec

DELTA = "gated_delta_rule"
# Each rule's inputs that change from token to token.
RULES = {
    "gated_linear_attention": ("q", "k", "v", "decay"),
    "rwkv6": ("r", "k", "v", "decay"),
    "rwkv7": ("r", "k", "v", "decay", "a", "b"),
    DELTA: ("q", "k", "v", "log_decay", "beta"),
}
MAX_HEAD_SIZE = 256
MAX_HEADS = 2**24  # in the whole batch
MAX_TOKENS = 2**30


class Settings(NamedTuple):
    rule: str
    scale: Any
    cycles_heads: bool = False
    is_state_ready: bool = False


@dataclass(frozen=True)
class Recurrence:
    rule: str
    inputs: list[TensorSpec]  # in the order of RULES
    u: TensorSpec | None
    # With these, the delta rule's gates come raw: log_decay is rate * softplus(input + bias), and beta a sigmoid.
    decay_rate: TensorSpec | None
    decay_bias: TensorSpec | None
    cycles_heads: bool  # value head h reads key head h % Hk, and not h // (Hv // Hk)
    is_state_ready: bool  # the op just before has written neither the state nor its slots
    state: TensorSpec | None
    sequences: SequencesSpec
    scale: float
    results: tuple[TensorSpec, TensorSpec]  # out and state_out


def check(buffers: TensorSpecs, settings: Settings) -> Recurrence:
    rule, names = settings.rule, RULES[settings.rule]
    first = buffers[names[0]].expect(FLOATS, "batch", "tokens", "heads", "head_size")
    batch, tokens, key_heads, key_size = first.shape
    shapes = dict.fromkeys(names, first.shape)
    if rule == DELTA:
        v = buffers["v"].expect(FLOATS, batch, tokens, "value_heads", "value_size")
        shapes |= {"v": v.shape, "log_decay": v.shape[:3], "beta": v.shape[:3]}
    heads, value_size = shapes["v"][2:]
    if heads and (not key_heads or heads % key_heads):
        raise InvalidValueError(f"v has {heads} heads; that must be a whole multiple of k's {key_heads}")
    state = buffers.get("state")
    sequences = SequencesSpec.check(first, buffers)
    for name in (names[0], "v"):
        spec = buffers[name].expect(FLOATS, *shapes[name])
        if not 1 <= spec.shape[3] <= MAX_HEAD_SIZE or sequences.count * heads > MAX_HEADS or tokens > MAX_TOKENS:
            raise InvalidValueError(
                f"{spec.name} has shape {list(spec.shape)}; the limits are a head size from 1 to {MAX_HEAD_SIZE}, "
                f"{MAX_HEADS} sequences x heads and {MAX_TOKENS} tokens"
            )
    u, rate, bias = map(buffers.get, ("u", "decay_rate", "decay_bias"))
    states = (sequences.states, heads, key_size, value_size)
    state_out = buffers.get("state_out") or TensorSpec.new("state_out", states, torch.float32)
    return Recurrence(
        rule=rule,
        inputs=[buffers[name].expect(FLOATS, *shapes[name]) for name in names],
        u=u and u.expect(FLOATS, heads, key_size),
        decay_rate=rate and rate.expect([torch.float32], heads),
        decay_bias=bias and bias.expect([torch.float32], heads),
        cycles_heads=settings.cycles_heads,
        is_state_ready=settings.is_state_ready,
        state=state and state.expect([torch.float32], *states),
        sequences=sequences,
        scale=key_size**-0.5 if settings.scale is None else number("scale", settings.scale),
        results=(
            TensorSpec.new("out", shapes["v"], first.dtype),
            state_out.expect([torch.float32], *states).writable(),
        ),
    )


def check_values(problem: Recurrence, tensors: Tensors) -> None:
    problem.sequences.check_values(tensors)
