"""A rotation, checked, and the table of frequencies that both back ends read.

A frequency is held as a 64-bit fraction of a turn. Its product with a position wraps at whole turns, so the angle is
exact at any position without float64.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from tilewave.errors import InvalidTypeError, InvalidValueError
from tilewave.ops.rope.spec import Rope, as_text, axis, frequency, from_text, gain, pair_count
from tilewave.runtime.compat.pytorch import assume_constant_result
from tilewave.runtime.dispatch import TensorSpecs
from tilewave.runtime.tensor_spec import FLOATS, INDICES, TensorSpec

MAX_CHANNELS = 2048


@dataclass(frozen=True)
class Rotation:
    positions: TensorSpec  # [axes, ..., T]
    table: TensorSpec  # [2, pairs], or [T, 2, pairs] where each token has frequencies of its own
    pairs: int
    neighbours: bool  # pair i is channels (2i, 2i + 1), not (i, i + pairs)
    gain: float
    inverse: bool


@dataclass(frozen=True)
class Rotate:
    x: TensorSpec
    out: TensorSpec
    rotation: Rotation

    @property
    def results(self) -> list[TensorSpec]:
        return [self.out]


def check(buffers: TensorSpecs, settings: tuple[Rope, bool]) -> Rotate:
    x = buffers["x"].expect(FLOATS)
    if x.ndim < 3:
        raise InvalidValueError(f"x has shape {list(x.shape)}; it must be [..., tokens, heads, head_size]")
    out = buffers.get("out") or TensorSpec.new("out", x.shape, x.dtype)
    return Rotate(x, out.expect([x.dtype], *x.shape).writable(), check_rotation(buffers, x, *settings))


def check_rotation(buffers: TensorSpecs, x: TensorSpec, spec: Rope, inverse: bool = False) -> Rotation:
    pairs, size, tokens = pair_count(spec), x.shape[-1], x.shape[:-2]
    if spec.mode == "vision" and size != 2 * pairs:
        raise InvalidValueError(
            f"{x.name} has head size {size}; in vision mode it must be twice spec.dims, {2 * pairs}"
        )
    if not 2 * pairs <= size <= MAX_CHANNELS:
        raise InvalidValueError(
            f"{x.name} has head size {size}; it must be from spec.dims, {spec.dims}, to {MAX_CHANNELS}"
        )
    positions = buffers["positions"].expect(INDICES)
    if positions.shape[-1:] != tokens[-1:]:
        raise InvalidValueError(
            f"positions has shape {list(positions.shape)}; it must end in {x.name}'s {tokens[-1]} tokens"
        )
    if spec.sections is None:
        positions = positions.broadcast_to(tokens).unsqueeze(0)
    else:
        used = max(axis(spec, pair) % 3 for pair in range(pairs)) + 1
        if positions.ndim < 2 or not used <= positions.shape[0] <= 4:
            raise InvalidValueError(
                f"positions has shape {list(positions.shape)}; with sections it must be [axes, ..., {tokens[-1]}], "
                f"with {used} to 4 axes"
            )
        one = replace(positions, shape=positions.shape[1:], strides=positions.strides[1:]).broadcast_to(tokens)
        positions = replace(one, shape=(positions.shape[0], *tokens), strides=(positions.strides[0], *one.strides))
    return Rotation(
        positions, buffers["table"], pairs, spec.mode == "normal", gain(spec) ** (-1 if inverse else 1), bool(inverse)
    )


_captured: list[Tensor] = []  # a graph keeps only addresses, so its tables must never be freed


def table_for(spec: Rope, x: Any) -> Tensor:
    """int64 [2, pairs] on x's device: each pair's frequency, and its axis."""
    if not isinstance(spec, Rope):
        raise InvalidTypeError(f"spec is {type(spec).__name__}; it must be a tw.Rope")
    device = x.device if isinstance(x, Tensor) else torch.device("cpu")
    homes = _tables(spec)
    capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    if (table := homes.get(device)) is None:
        host = host_table(spec)
        host = host.pin_memory() if device.type == "cuda" else host
        table = host.to(device, non_blocking=True)
        if capturing:  # that copy happens only when the graph is replayed
            _captured.append(host)
        else:
            homes[device] = table
    if capturing:
        _captured.append(table)
    return table


def place_table(spec: Rope, x: Tensor) -> None:
    """Make the table while `torch.compile` traces. In a run, it would be allocated from a CUDA graph's own pool."""
    _place_now(as_text(spec), x.device)


@assume_constant_result
def _place_now(text: str, device: torch.device) -> bool:
    return table_for(from_text(text), torch.empty(0, device=device)) is not None


def host_table(spec: Rope) -> Tensor:
    return _tables(spec)[torch.device("cpu")]


@lru_cache(maxsize=256)
def _tables(spec: Rope) -> dict[torch.device, Tensor]:
    pairs, host = range(pair_count(spec)), torch.device("cpu")
    turns = [(round(frequency(spec, pair) / (2 * math.pi) * 2**64) + 2**63) % 2**64 - 2**63 for pair in pairs]
    return {host: torch.tensor([turns, [axis(spec, pair) for pair in pairs]], dtype=torch.int64, device=host)}
