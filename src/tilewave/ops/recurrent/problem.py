"""A recurrence's call, checked."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tilewave.errors import InvalidValueError
from tilewave.runtime.arguments import number
from tilewave.runtime.dispatch import TensorSpecs
from tilewave.runtime.sequences import SequencesSpec
from tilewave.runtime.tensor_spec import FLOATS, Tensors, TensorSpec


class Rule(NamedTuple):
    """Every rule decays a state [key, value], adds the outer product of a key and a value, and reads it by a query."""

    inputs: tuple[str, ...]  # that change from token to token: the query, the key, the value, and then the others
    # One decay for a whole head, and not one for each key. Then heads may share keys, and prompts go in chunks.
    decays_by_head: bool = False
    corrects: bool = False  # it writes only what the state does not yet recall for the key
    has_bonus: bool = False  # it reads before it writes, and weighs the token itself by `u`
    removes: bool = False  # it adds outer(b, a @ S), and keeps the state as [value, key]
    skips: bool = False  # `u` times the value is added to the output


DELTA, MAMBA2 = "gated_delta_rule", "mamba2"
RULES = {
    "gated_linear_attention": Rule(("q", "k", "v", "decay")),
    "rwkv6": Rule(("r", "k", "v", "decay"), has_bonus=True),
    "rwkv7": Rule(("r", "k", "v", "decay", "a", "b"), removes=True),
    DELTA: Rule(("q", "k", "v", "log_decay", "beta"), decays_by_head=True, corrects=True),
    MAMBA2: Rule(("c", "b", "x", "dt"), decays_by_head=True, skips=True),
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
    name: str
    rule: Rule
    inputs: list[TensorSpec]  # in the rule's order
    u: TensorSpec | None
    # With a rate, log_decay is that times the fourth input, and with a bias too, times softplus(input + bias). Beta is
    # then a sigmoid of the fifth input, or where there is none, what the rate was multiplied by.
    decay_rate: TensorSpec | None
    decay_bias: TensorSpec | None
    cycles_heads: bool  # value head h reads key head h % Hk, and not h // (Hv // Hk)
    is_state_ready: bool  # the op just before has written neither the state nor its slots
    state: TensorSpec | None
    sequences: SequencesSpec
    scale: float
    results: tuple[TensorSpec, TensorSpec]  # out and state_out


def check(buffers: TensorSpecs, settings: Settings) -> Recurrence:
    rule = RULES[settings.rule]
    names, (_, key, value, *gates) = rule.inputs, rule.inputs
    first = buffers[names[0]].expect(FLOATS, "batch", "tokens", "heads", "head_size")
    batch, tokens, key_heads, key_size = first.shape
    shapes = dict.fromkeys(names, first.shape)
    if rule.decays_by_head:
        v = buffers[value].expect(FLOATS, batch, tokens, "value_heads", "value_size")
        shapes |= {value: v.shape} | dict.fromkeys(gates, v.shape[:3])
    heads, value_size = shapes[value][2:]
    if heads and (not key_heads or heads % key_heads):
        raise InvalidValueError(f"{value} has {heads} heads; that must be a whole multiple of {key}'s {key_heads}")
    state = buffers.get("state")
    sequences = SequencesSpec.check(first, buffers)
    for name in (names[0], value):
        spec = buffers[name].expect(FLOATS, *shapes[name])
        if not 1 <= spec.shape[3] <= MAX_HEAD_SIZE or sequences.count * heads > MAX_HEADS or tokens > MAX_TOKENS:
            raise InvalidValueError(
                f"{spec.name} has shape {list(spec.shape)}; the limits are a head size from 1 to {MAX_HEAD_SIZE}, "
                f"{MAX_HEADS} sequences x heads and {MAX_TOKENS} tokens"
            )
    u, rate, bias = map(buffers.get, ("d", "a", "dt_bias") if rule.skips else ("u", "decay_rate", "decay_bias"))
    states = (sequences.states, heads, key_size, value_size)
    state_out = buffers.get("state_out") or TensorSpec.new("state_out", states, torch.float32)
    return Recurrence(
        name=settings.rule,
        rule=rule,
        inputs=[buffers[name].expect(FLOATS, *shapes[name]) for name in names],
        u=u and u.expect(FLOATS, *((heads,) if rule.skips else (heads, key_size))),
        decay_rate=rate and rate.expect([torch.float32], heads),
        decay_bias=bias and bias.expect([torch.float32], heads),
        cycles_heads=settings.cycles_heads,
        is_state_ready=settings.is_state_ready,
        state=state and state.expect([torch.float32], *states),
        sequences=sequences,
        scale=key_size**-0.5 if settings.scale is None else number("scale", settings.scale),
        results=(
            TensorSpec.new("out", shapes[value], first.dtype),
            state_out.expect([torch.float32], *states).writable(),
        ),
    )


def check_values(problem: Recurrence, tensors: Tensors) -> None:
    problem.sequences.check_values(tensors)
