"""What the engine needs of a network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from tilewave.engine.request import Chunk
from tilewave.layers.rotary import Rotary

Pool = Literal["pages", "window", "states"]


@dataclass(frozen=True)
class Limits:
    context: int  # tokens in a sequence
    step_tokens: int = 2048  # which bounds the activations
    sequences: int = 256  # that run at once
    cache_tokens: int | None = None  # None: the cache grows while there is memory


class Layout(NamedTuple):
    """What a network's caches hold of a sequence, beside pages of all its tokens."""

    window: int = 0  # the longest of the layers that keep only a window
    has_states: bool = False
    varying_rotary: Rotary | None = None  # if keys depend on the sequence's length
    is_shareable: bool = True


class Logits(NamedTuple):
    last: Tensor  # float32 [chunks, vocabulary], after each chunk; the next step overwrites it
    kept: dict[int, Tensor]  # of all the tokens of each chunk, by its row, whose request has `keep_logits`


class Runner(Protocol):
    device: torch.device
    dtype: torch.dtype
    vocabulary: int
    backend: str | None  # as it was asked for
    limits: Limits
    layout: Layout
    runs_ahead: bool  # whether a step should be queued before the last one's tokens are read
    sampled: Tensor  # int32 [sequences]: where the engine leaves a step's tokens, for the next step to take
    warm_up_seconds: float  # spent so far on allocating, compiling and capturing

    def attention_backend(self) -> str: ...

    def grow(self, pool: Pool, count: int) -> int:
        """Make a pool hold that many pages or states if it can, and return how many it holds."""

    def copy_state(self, source: int | None, target: int) -> None:
        """Queue a copy of one slot of the states, or of zeros, to another."""

    def run(self, chunks: Sequence[Chunk]) -> Logits:
        """Queue a step on the device."""
