"""What every layer is told about a step."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict

from torch import Tensor

from tilewave.runtime.tensor_spec import Tensors


class Pages(NamedTuple):
    slots: Tensor  # [T]: where the cache keeps each token
    block_table: Tensor  # [B, pages]


class Sequences(TypedDict):
    cu_seqlens: Tensor | None
    state_slots: Tensor


@dataclass(frozen=True)
class Batch:
    """T new tokens of B sequences, end to end. Padding has slot -1, and belongs to no sequence."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    seq_lens: Tensor  # [B], the new tokens included
    cu_seqlens: Tensor | None  # [B + 1]; None if each sequence has one token
    pages: Pages
    window_pages: Pages  # of sliding layers. Those before a sequence's window may now be another's.
    state_slots: Tensor  # [B], of recurrent layers
    logit_rows: Tensor | None  # [B]: each sequence's last token; None if each has one
    rope_table: Tensor | None  # [T, 2, pairs], where frequencies vary with a sequence's length
    schedules: dict[Hashable, Tensors] = field(default_factory=dict)  # what layers of one kind work out once a step
    carried: dict[str, Tensor] = field(default_factory=dict)  # what a layer leaves for later ones

    @property
    def sequences(self) -> Sequences:
        """The keywords that tell a recurrence whose tokens and states it has."""
        return Sequences(cu_seqlens=self.cu_seqlens, state_slots=self.state_slots)

    def by_sequence(self, x: Tensor) -> Tensor:
        """[T, ...] as the recurrences take it."""
        return x.unsqueeze(1 if self.cu_seqlens is None else 0)
