"""How a call that carries states lays out its sequences: a row each or packed, with a state each or in slots."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from tilewave.errors import InvalidValueError
from tilewave.runtime.arguments import within
from tilewave.runtime.tensor_spec import INDICES, Tensors, TensorSpec


@dataclass(frozen=True)
class SequencesSpec:
    count: int
    tokens: int  # of each, or of all if they are packed
    states: int
    cu_seqlens: TensorSpec | None
    slots: TensorSpec | None
    # [count]: each state is left as it is after that many of its tokens. Those that follow may be a wrong draft.
    kept: TensorSpec | None = None

    @classmethod
    def check(cls, first: TensorSpec, buffers: Mapping[str, TensorSpec]) -> Self:
        """`first` is an input [batch, tokens, ...]."""
        state, cu_seqlens, slots, kept = map(buffers.get, ("state", "cu_seqlens", "state_slots", "kept"))
        count, tokens = first.shape[:2]
        if cu_seqlens:
            if count != 1:
                raise InvalidValueError(f"{first.name} has a batch of {count}; with cu_seqlens it must be 1")
            count = cu_seqlens.expect(INDICES, "sequences + 1").shape[0] - 1
            if count < 0:
                raise InvalidValueError("cu_seqlens is empty; it must hold sequences + 1 offsets, from 0")
        if not slots:
            return cls(count, tokens, count, cu_seqlens, None)
        if not state or not state.ndim:
            raise InvalidValueError("state_slots needs a state, with one entry for each slot")
        return cls(
            count,
            tokens,
            state.shape[0],
            cu_seqlens,
            slots.expect(INDICES, count),
            kept and kept.expect(INDICES, count),
        )

    def each(self, tensors: Tensors) -> Iterator[tuple[tuple[slice, slice], slice, int]]:
        """Of each sequence that is not skipped: its tokens, its state, and the most tokens that the state keeps.

        It reads these on the host.
        """
        if not self.cu_seqlens and not self.slots:
            yield (slice(None), slice(None)), slice(None), self.tokens
            return
        places = [(slice(row, row + 1), slice(None)) for row in range(self.count)]
        if self.cu_seqlens:
            offsets = tensors["cu_seqlens"].clamp(0, self.tokens).tolist()
            places = [(slice(None), slice(*ends)) for ends in pairwise(offsets)]
        slots = tensors["state_slots"].tolist() if self.slots else range(self.count)
        kept = tensors["kept"].clamp(min=0).tolist() if self.kept else [self.tokens] * self.count
        for place, slot, most in zip(places, slots, kept, strict=True):
            if 0 <= slot < self.states:
                yield place, slice(slot, slot + 1), most

    def check_values(self, tensors: Tensors) -> None:
        if self.cu_seqlens:
            offsets = tensors["cu_seqlens"]
            within("cu_seqlens", offsets, 0, self.tokens)
            if bool((offsets.diff() < 0).any()):
                raise InvalidValueError(f"cu_seqlens is {offsets.tolist()}; its offsets must not decrease")
        if self.slots:
            slots = tensors["state_slots"]
            within("state_slots", slots, -1, self.states - 1)
            if len(slots[slots >= 0].unique()) < len(slots[slots >= 0]):
                raise InvalidValueError("state_slots holds a slot more than once; each sequence needs its own")
